"""Tokenizers as plain data: a `tokenizer.json` and the names of its special tokens, which can name no code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER
from hivetrain.errors import ConfigError

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class TokenizerSpec:
    # The text of `tokenizer.json`. None stands for bytes.
    description: str | None = None
    # By role. One that the vocabulary lacks is added at its end.
    special_tokens: Mapping[str, str] = field(default_factory=dict)

    def open(self) -> PreTrainedTokenizerFast:
        special = {role: self.special_tokens[role] for role in SPECIAL_TOKENS if role in self.special_tokens}
        try:
            backend = _byte_backend() if self.description is None else Tokenizer.from_str(self.description)
            backend.add_special_tokens([token for token in special.values() if backend.token_to_id(token) is None])
            return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(f"the run's tokenizer does not load: {quote(str(error))}; upgrade hivetrain") from error


def _byte_backend() -> Tokenizer:
    """256 tokens, each with the value of its UTF-8 byte as its id."""
    # The byte-level alphabet shows a printable byte as itself, and the others as the code points from 256 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def find_tokenizer(name: str, revision: str | None = None) -> TokenizerSpec:
    """`bytes`, or a tokenizer on the Hub or on disk."""
    if name == BYTE_TOKENIZER:
        return TokenizerSpec()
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
    return TokenizerSpec(backend.to_str(), special)
