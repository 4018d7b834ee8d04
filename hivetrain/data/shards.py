"""Tokens on disk: files that are named by their hashes, and the index that lists them. See docs/formats.md."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open

from hivetrain.config.base import quote
from hivetrain.data.tokens import Tokens
from hivetrain.durable import replace_bytes
from hivetrain.errors import ConfigError
from hivetrain.protocol.dataset import Dataset
from hivetrain.protocol.manifest import FileRef

DATA_VERSION = 2
SHARD_SUFFIX = ".shard"


class Index(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = DATA_VERSION
    shards: list[FileRef] = Field(min_length=1)
    held_out: FileRef
    # A description of the data that the shards were made from.
    dataset: Dataset = Dataset(id="")
    # Whether the run needed only the start of a data set on the Hub.
    is_partial: bool = False
    # The number of samples that the task cuts from each shard. Only a run's index has it.
    samples: list[Annotated[int, Field(ge=0, lt=2**40)]] = []

    @classmethod
    def read(cls, path: Path) -> "Index":
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["version"]) <= DATA_VERSION:
                return cls.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise ConfigError(f"the data's index {quote(path)} is damaged; prepare the data again") from None
        raise ConfigError(f"{quote(path)} has data format {quote(version)}, which is too new; upgrade hivetrain")


def shard_path(folder: Path, ref: FileRef) -> Path:
    return folder / f"{ref.hash}{SHARD_SUFFIX}"


def write_shard(tokens: Tokens, folder: Path) -> FileRef:
    content = safetensors.numpy.save(
        {"ids": tokens.ids, "starts": tokens.starts}, {"hivetrain_data": str(DATA_VERSION)}
    )
    ref = FileRef(hash=blake3(content).hexdigest(), size=len(content))
    replace_bytes(shard_path(folder, ref), content)
    return ref


class Shard:
    """An untrusted shard file, read in place. Tokens before its first start continue the previous shard's document."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = safe_open(path, "np")
            self._ids, self.starts = self._file.get_slice("ids"), self._file.get_tensor("starts")
            (self.size,) = self._ids.get_shape()
            is_sound = self._ids.get_dtype() in ("U8", "U16", "U32") and self.starts.dtype == np.int64
            if not (is_sound and self.starts.ndim == 1 and (np.diff(np.r_[-1, self.starts, self.size + 1]) > 0).all()):
                raise ValueError("its tokens or documents are malformed")
        except (OSError, SafetensorError, ValueError, IndexError, TypeError) as error:
            raise ConfigError(
                f"the shard {quote(path)} cannot be read ({quote(str(error))}); prepare it again"
            ) from None

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.size)
        return self._ids[int(start) : int(stop)].astype(np.int64) if start < stop else np.empty(0, np.int64)
