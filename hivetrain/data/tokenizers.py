"""Tokenizers as plain data: a `tokenizer.json` and the names of its special tokens, which can name no code."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# Part of the job's format: where the text is cut can change its tokens.
_PIECE_LENGTH = 1 << 16


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """256 tokens, each with the value of its UTF-8 byte as its id."""
    # The byte-level alphabet shows a printable byte as itself, and the others as the code points from 256 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False)


def export_tokenizer(name: str, revision: str | None) -> tuple[str, dict[str, str]]:
    """The `tokenizer.json` and the special tokens of a tokenizer on the Hub or on disk."""
    tokenizer: PreTrainedTokenizerBase
    try:
        if Path(name).is_file():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ConfigError(
            f"cannot load the tokenizer {quote(name)}: {quote(str(error))}; "
            "give --tokenizer a Hub name or a folder that has a tokenizer.json, or `bytes`"
        ) from error
    special = {role: str(token) for role, token in tokenizer.special_tokens_map.items() if role in SPECIAL_TOKENS}
    # Given a model's folder with no tokenizer in it, transformers makes up an empty one.
    if len(tokenizer) <= len(special) + 1:
        raise ConfigError(f"{quote(name)} has no tokenizer; give --tokenizer one that has, or `bytes`")
    backend.no_truncation()
    backend.no_padding()
    return backend.to_str(), special


def open_tokenizer(path: Path, special_tokens: Mapping[str, str]) -> PreTrainedTokenizerFast:
    """The tokenizer that `export_tokenizer` described."""
    special = {role: token for role, token in special_tokens.items() if role in SPECIAL_TOKENS}
    try:
        backend = Tokenizer.from_file(str(path))
        return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ConfigError(f"the run's tokenizer does not load: {quote(str(error))}; upgrade hivetrain") from error


def tokenize(text: str, tokenizer: PreTrainedTokenizerFast) -> np.ndarray:
    """The ids of a whole text. It goes piece by piece, because an encoding is a hundred times its text's size."""
    backend = tokenizer.backend_tokenizer
    try:
        pieces = [np.array(backend.encode(piece, add_special_tokens=False).ids, np.uint32) for piece in _pieces(text)]
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ConfigError(f"the tokenizer fails on the text: {quote(str(error))}; choose another") from error
    return np.concatenate(pieces) if pieces else np.empty(0, np.uint32)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        limit = start + _PIECE_LENGTH
        stop = limit if limit >= len(text) else text.rfind("\n", start, limit) + 1 or limit
        yield text[start:stop]
        start = stop
