"""Tokenizers as plain data: a `tokenizer.json` and the names of its special tokens, which can name no code."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER, SPECIAL_TOKENS
from hivetrain.errors import ConfigError

TOKENIZER_JSON, _CONFIG_JSON = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
# A bare tokenizer.json does not say what its special tokens are for, so they are known by their usual spellings.
_USUAL_TOKENS = {
    "bos_token": "<|begin_of_text|> <|startoftext|> <bos> <|bos|> [BOS] <s>",
    "eos_token": "<|end_of_text|> <|endoftext|> <eos> <|eos|> [EOS] </s>",
    **{f"{role}_token": f"[{role.upper()}] <{role}> <|{role}|>" for role in ("unk", "sep", "pad", "cls", "mask")},
}


@dataclass(frozen=True)
class TokenizerSpec:
    # The text of `tokenizer.json`, or None for the byte tokenizer.
    description: str | None = None
    # The special tokens by role. One that the vocabulary lacks is added at its end.
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    # The other files that its `save_pretrained` writes, such as a chat template. They are copied and never loaded.
    files: Mapping[str, bytes] = field(default_factory=dict)

    def open(self) -> PreTrainedTokenizerFast:
        special = {role: self.special_tokens[role] for role in SPECIAL_TOKENS if role in self.special_tokens}
        try:
            backend = _byte_backend() if self.description is None else Tokenizer.from_str(self.description)
            backend.add_special_tokens([token for token in special.values() if backend.token_to_id(token) is None])
            if {"cls_token", "sep_token"} <= special.keys() and not backend.num_special_tokens_to_add(False):
                sep, cls = ((special[role], backend.get_vocab()[special[role]]) for role in ("sep_token", "cls_token"))
                backend.post_processor = processors.BertProcessing(sep, cls)
            return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(f"the run's tokenizer does not load: {quote(str(error))}; upgrade hivetrain") from error

    def with_special_tokens(self, tokens: Mapping[str, str]) -> "TokenizerSpec":
        if tokens.items() <= self.special_tokens.items():
            return self
        files = dict(self.files)
        if _CONFIG_JSON in files:
            # A model's own tokenizer class would set its special tokens up again in its own way.
            generic = {"tokenizer_class": PreTrainedTokenizerFast.__name__}
            files[_CONFIG_JSON] = json.dumps(
                {**json.loads(files[_CONFIG_JSON]), **tokens, **generic}, indent=2
            ).encode()
        return TokenizerSpec(self.description, {**self.special_tokens, **tokens}, files)


class Template:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, is_pair: bool = False) -> None:
        probe = Tokenizer(models.WordLevel({"a": 0}, "a"))
        if (processor := tokenizer.backend_tokenizer.post_processor) is not None:
            probe.post_processor = processor
        found = probe.encode("a", "a" if is_pair else None)
        # For each place: its token, or else the number of the text that goes there; and its segment.
        self._places = list(zip(found.ids, found.sequence_ids, found.type_ids, strict=True))
        first = found.sequence_ids.index(0)
        self.prefix: list[int] = found.ids[:first]
        self.suffix: list[int] = found.ids[first + 1 :]
        self.tokens: list[int] = [token for token, text, _ in self._places if text is None]

    def fill(self, *texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Put the texts into the template, and return the tokens and each token's segment."""
        parts = [np.array([token]) if text is None else texts[text] for token, text, _ in self._places]
        return np.concatenate(parts), np.repeat([segment for *_, segment in self._places], [len(p) for p in parts])


def document_end(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Return the tokens that end a document: the template's suffix, or else the end or separator token, if any."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return Template(tokenizer).suffix or ([] if end is None else [end])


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


def find_tokenizer(name: str, named_tokens: Mapping[str, str], revision: str | None = None) -> TokenizerSpec:
    """Load `bytes`, or a tokenizer from the Hub or the disk. A start token that the user names begins every text."""
    spec = (TokenizerSpec() if name == BYTE_TOKENIZER else _load(name, revision)).with_special_tokens(named_tokens)
    if not named_tokens:
        return spec
    tokenizer = spec.open()
    if "bos_token" in named_tokens and not Template(tokenizer).prefix:
        has_end = bool(Template(tokenizer).suffix)
        tokenizer.add_eos_token, tokenizer.add_bos_token = has_end, True  # type: ignore[misc]
    return dataclasses.replace(spec, description=tokenizer.backend_tokenizer.to_str())


def _load(name: str, revision: str | None) -> TokenizerSpec:
    path = Path(name)
    if path.name == TOKENIZER_JSON and path.with_name(_CONFIG_JSON).is_file():
        path = path.parent
    elif (path / TOKENIZER_JSON).is_file() and not any(
        (path / each).exists() for each in (_CONFIG_JSON, "config.json")
    ):
        path = path / TOKENIZER_JSON
    tokenizer: PreTrainedTokenizerBase
    try:
        if path.is_file():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            tokenizer = AutoTokenizer.from_pretrained(str(path), revision=revision, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        with tempfile.TemporaryDirectory(prefix="hivetrain-") as folder:
            tokenizer.save_pretrained(folder)
            files = read_saved_files(Path(folder))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ConfigError(
            f"cannot load the tokenizer {quote(name)}: {quote(str(error))}; "
            "give --tokenizer a Hub name or a folder that has a tokenizer.json, or `bytes`"
        ) from error
    special = {role: str(token) for role, token in tokenizer.special_tokens_map.items() if role in SPECIAL_TOKENS}
    # Given a model's folder with no tokenizer in it, transformers makes up an empty one.
    if len(tokenizer) <= len(special) + 1:
        raise ConfigError(f"{quote(name)} has no tokenizer; give --tokenizer one that has, or `bytes`")
    spec = TokenizerSpec(backend.to_str(), special, files)
    if special.keys() - {"pad_token", "unk_token"}:
        return spec
    usual = ((role, token) for role, tokens in _USUAL_TOKENS.items() for token in reversed(tokens.split()))
    return spec.with_special_tokens({r: t for r, t in usual if backend.token_to_id(t) is not None} | special)


def read_saved_files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != TOKENIZER_JSON)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
