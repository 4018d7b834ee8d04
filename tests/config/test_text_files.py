import pytest

from hivetrain.config.text_files import read_text
from hivetrain.errors import ConfigError

TEXT = "The caf\xe9 opens at nine, and it closes when the last guest leaves.\n\u201cCome in,\u201d she said.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, line_end):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


def test_a_guessed_encoding_is_announced(tmp_path, caplog):
    (tmp_path / "text.txt").write_bytes(TEXT.encode("cp1252"))
    read_text(tmp_path / "text.txt")
    assert "as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"PK\x03\x04 a document", "binary"),
        (b"abc\0\0def", "binary"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_what_cannot_be_read_safely_is_named(tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=f"text.txt.*{message}"):
        read_text(tmp_path / "text.txt")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(ConfigError, match="does not exist"):
        read_text(tmp_path / "missing.txt")
    with pytest.raises(ConfigError, match="is a folder"):
        read_text(tmp_path)
