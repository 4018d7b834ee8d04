import pytest
from transformers import AutoConfig, AutoTokenizer

from hivetrain.data.tokenizers import byte_tokenizer, export_tokenizer, open_tokenizer, tokenize
from hivetrain.errors import ConfigError

TEXT = "".join(map(chr, range(0x800))) + " it 's  \u4e16\u754c \U0001f41d .\n"


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_saved_byte_tokenizer_gives_utf8_bytes(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == 256
    assert tokenizer(TEXT).input_ids == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


@pytest.mark.parametrize("text", [TEXT * 70, "x" * 140_000], ids=["lines", "one line"])
def test_a_long_text_loses_nothing_between_pieces(text):
    assert tokenize(text, byte_tokenizer()).tolist() == list(text.encode())


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="--tokenizer"):
        export_tokenizer(str(tmp_path), None)


def test_a_malformed_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": 5}')
    with pytest.raises(ConfigError, match="does not load"):
        open_tokenizer(tmp_path / "tokenizer.json", {})
