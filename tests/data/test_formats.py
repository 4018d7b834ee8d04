"""Files as people save them give the tokens of clean ones, or a message with the place and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pytest

from hivetrain.config.data import DataSettings
from hivetrain.data.sharding import shard_corpus
from hivetrain.data.shards import Page, shard_path
from hivetrain.data.sources import local_sources
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.errors import ConfigError
from tests.support.dataset_hub import parquet

TEXTS = ["Bees dance, and the caf\xe9 sells their honey", 'A "waggle"; it means\nfar away', "Smoke calms them"] * 4
CLEAN = "".join(f"{text}\n" for text in TEXTS)


def as_csv(header=("id", "text"), **options):
    rows = [[number, text][-len(header) :] for number, text in enumerate(TEXTS)]
    csv.writer(file := io.StringIO(), lineterminator="\n", **options).writerows([header, *rows])
    return file.getvalue()


def as_jsonl(key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def read(tmp_path):
    def text_of(files, data=None, **settings):
        for name, content in files.items():
            (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        parsed = DataSettings.parse(
            {"data": tmp_path / "in" / (next(iter(files)) if data is None else data), **settings}
        )
        index = shard_corpus(local_sources(parsed.data), parsed, TokenizerSpec(), tmp_path / "out")
        pages = [Page(shard_path(tmp_path / "out", ref)) for ref in (*index.shards, index.held_out)]
        return b"".join(bytes(page.read(0, page.size).tolist()) for page in pages).decode()

    return text_of


FORMATS = {"a.txt": CLEAN, "a.jsonl": as_jsonl(), "a.csv": as_csv()}
SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "no last line break": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_however_it_was_saved(read, name, saving):
    assert read({name: SAVINGS[saving](FORMATS[name])}) == CLEAN


LAYOUTS = {
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "one-column.csv": as_csv(header=("text",)),
    "capital.CSV": as_csv(header=("Id", " Text ")),
    "titled.csv": "My corpus, exported\n\n" + as_csv(),
    "title-like-the-column.csv": "Text,\nText\n" + as_csv(),
    "hinted.csv": "sep=;\n" + as_csv(delimiter=";"),
    "blank-rows.csv": as_csv().replace("\n3,", "\n\n,\n3,") + ",\n\n",
    "capital.jsonl": as_jsonl("Text"),
    "blank-rows.jsonl.gz": gzip.compress(as_jsonl().replace("}\n", "}\n \n").encode()),
    "groups.parquet": parquet({"id": range(13), "Text": [*TEXTS, None]}, row_group_size=5),
    "no-suffix": parquet({"text": TEXTS}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_however_it_is_laid_out(read, name):
    assert read({name: LAYOUTS[name]}) == CLEAN


@pytest.mark.parametrize("data", ["", "**/*.txt"])
def test_a_folder_or_a_glob_is_read_in_the_order_of_its_names(read, data):
    files = {"b/c.txt": "third", "b/a.txt": "second\n", "a.txt": "first", ".git/x.txt": "no", "photo.png": b"\0"}
    assert read(files, data) == "first\nsecond\nthird\n"


def test_a_linked_folder_is_read_once(read, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "b.txt").write_text("second")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "in")
    (tmp_path / "in" / "more").symlink_to(tmp_path / "elsewhere")
    assert read({"a.txt": "first"}, "") == "first\nsecond\n"


def test_quotes_in_a_plain_tsv_are_text(read):
    texts = ['"Hello', 'a 5" disk', 'bye"', '"Hello," she said', '"last']
    assert read({"a.tsv": "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)}).splitlines() == texts


def test_a_quoted_cell_keeps_its_indentation(read):
    assert read({"a.csv": 'id,text\n1,"  if x:\n    y"\n2, bare \n'}) == "  if x:\n    y\nbare\n"


def test_windows_1252_that_is_utf8_here_and_there_by_chance(read):
    text = "Die Bienen f\xfchren T\xe4nze auf, \xfcber die man sagt, sie seien \u201egro\xdf\u201c oder klein.\n"
    assert read({"a.txt": text.encode("cp1252")}) == text


def test_a_long_text_loses_nothing_between_blocks_pieces_and_shards(read):
    text = "\u4e16\u754c \U0001f41d\n" * 120_000 + "x" * 140_000 + "\n"
    assert read({"a.txt": text.replace("\n", "\r\n")}, shard_tokens=300_000) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", as_jsonl() + '{"text": "cut', "line 13: not valid JSON"),
        ("a.jsonl", as_jsonl("body"), r"line 1: no key 'text' among \['id', 'body'\]; set --text_column"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2: 5 is not text"),
        ("a.json", '[{"text": "a"}]', "line 1: a JSON array"),
        ("a.csv", as_csv(header=("id", "body")), "line 1: no header with a column 'text'"),
        ("a.csv", "id,text\n1,fine\n2,a comma, unquoted\n", "line 3: 3 cells, where the header has 2"),
        ("a.csv", 'id,text\n1,fine\n2,"never closed\n3,lost\n', "line 3: a stray or unclosed quote"),
        ("a.txt", "caf\xe9\n".encode() + b"fine\n\xff\n", "line 3: not valid UTF-8"),
        ("a.txt.gz", gzip.compress(CLEAN.encode())[:-20], "damaged or cut short"),
        ("a.parquet", parquet({"text": TEXTS})[:-20], "not whole, plain Parquet"),
        ("a.parquet", parquet({"body": TEXTS}), "no column 'text'"),
        ("a.csv", b"PK\x03\x04 a spreadsheet", "an office document"),
        ("a.csv", "id,text\n", "has no text"),
        ("a.csv", "type,body\nimage,A bee\ntext,Hello\n", "line 1: no header with a column 'text'"),
        ("a.csv", "text,id\nwhole,1\nThis is cut o", "line 3: 1 cells.*cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_is_named(read, name, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read({name: content})
    assert name in str(caught.value) and str(caught.value).isprintable()
