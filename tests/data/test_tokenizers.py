import pytest
from transformers import AutoConfig, AutoTokenizer

from hivetrain.data.documents import Chunk
from hivetrain.data.tokenizers import TokenizerSpec, find_tokenizer
from hivetrain.data.tokens import Encoder, Tokens
from hivetrain.errors import ConfigError

TEXT = "".join(map(chr, range(0x800))) + " it 's  \u4e16\u754c \U0001f41d .\n"


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_saved_byte_tokenizer_gives_utf8_bytes(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    TokenizerSpec().open().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == 256
    assert tokenizer(TEXT).input_ids == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


def test_each_document_ends_with_the_tokenizers_end(pretrained):
    tokens = Tokens.join(
        Encoder(find_tokenizer(str(pretrained), {})).encode(
            [Chunk("Bees", False), *map(Chunk, [" dance", "", "honey"])]
        )
    )
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    assert tokenizer.decode(tokens.ids) == "Bees dance<end>honey<end>"
    assert [tokenizer.decode(tokens.ids[start:])[:4] for start in tokens.starts] == ["Bees", "hone"]


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="--tokenizer"):
        find_tokenizer(str(tmp_path), {})


def test_a_malformed_tokenizer_is_refused():
    with pytest.raises(ConfigError, match="does not load"):
        TokenizerSpec('{"model": 5}').open()
