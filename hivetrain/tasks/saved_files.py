"""The files that a checkpoint needs beside its weights: the tokenizer's, and the generation config."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgpack

from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.errors import ConfigError

GENERATION_CONFIG = "generation_config.json"
# A run's organiser may be a stranger, and must not write code or a checkpoint's own files.
_NAME = re.compile(r"(additional_chat_templates/)?\w[\w.-]*\.(json|jinja|txt|model|tiktoken)", re.ASCII)
_RESERVED = re.compile(r"(config|checkpoint|adapter_config|training_state|model\.safetensors\.index)\.json", re.I)


def pack_files(files: Mapping[str, bytes]) -> bytes:
    return bytes(msgpack.packb({name: files[name] for name in sorted(files) if is_saved_file(name)}))


def unpack_files(path: Path) -> dict[str, bytes]:
    try:
        files = msgpack.unpackb(path.read_bytes())
        if all(is_saved_file(name) and isinstance(content, bytes) for name, content in files.items()):
            return dict(files)
    except (ValueError, TypeError, AttributeError):
        pass
    raise ConfigError("the run's list of files for its checkpoints is not sound; tell its organiser")


def is_saved_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _RESERVED.fullmatch(name)


class SavedFiles:
    """Writes these files as the organiser's own libraries saved them, replacing any that the model has saved."""

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._tokenizer = tokenizer

    def save_pretrained(self, folder: str | os.PathLike[str], /) -> None:
        self._tokenizer.open().save_pretrained(folder)
        for name, content in self._tokenizer.files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
