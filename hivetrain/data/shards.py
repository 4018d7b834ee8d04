"""Tokens on disk: files that are named by their hashes, and the index that lists them. See docs/formats.md."""

import json
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import safetensors.numpy
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, model_validator
from safetensors import SafetensorError, safe_open

from hivetrain.config.base import quote
from hivetrain.config.data import HUB_REPOSITORY
from hivetrain.data.tokens import Tokens
from hivetrain.durable import replace_bytes
from hivetrain.errors import ConfigError
from hivetrain.protocol.manifest import FileRef

DATA_VERSION = 1
SHARD_SUFFIX = ".shard"

Size = Annotated[int, Field(ge=0, lt=2**48)]


class HubPages(BaseModel):
    """A page is a row group of a Parquet file, or the whole of any other file."""

    model_config = ConfigDict(frozen=True)

    repository: str = Field(pattern=rf"^{HUB_REPOSITORY}$")
    revision: str = Field(pattern=r"^[0-9a-f]{40}$")
    files: list[str] = Field(min_length=1)
    pages_a_file: int = Field(gt=0, lt=2**24)
    text_column: str
    split_text: str
    # The tokens at the start of the first page that are held out, and after how many pages that one comes again.
    held_out_tokens: Size = 0
    first_file_pages: int = Field(default=1, gt=0)

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if any(part in ("", ".", "..") for path in self.files for part in path.split("/")):
            raise ValueError("a path leads out of the data set")
        return self


class Index(BaseModel):
    """A corpus as pages of about equal size: shards, or else pages on the Hub."""

    model_config = ConfigDict(frozen=True)

    version: int = DATA_VERSION
    page_tokens: Size
    last_page_tokens: Size
    document_tokens: float = Field(ge=1, allow_inf_nan=False)  # on average
    held_out: FileRef
    held_out_tokens: Size
    shards: list[FileRef] = []
    hub: HubPages | None = None

    @model_validator(mode="after")
    def _check_pages(self) -> Self:
        if bool(self.shards) == (self.hub is not None):
            raise ValueError("it needs either shards or pages on the Hub")
        return self

    @property
    def pages(self) -> int:
        return len(self.shards) if self.hub is None else len(self.hub.files) * self.hub.pages_a_file

    @property
    def training_tokens(self) -> int:
        return (self.pages - 1) * self.page_tokens + self.last_page_tokens

    @classmethod
    def read(cls, path: Path) -> "Index":
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["version"]) <= DATA_VERSION:
                return cls.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise ConfigError(f"the data's index {quote(path)} is damaged; prepare the data again") from None
        raise ConfigError(f"{quote(path)} has data format {quote(version)}, which is too new; upgrade hivetrain")


def shard_bytes(tokens: Tokens) -> bytes:
    # A document that began in an earlier shard counts as one here too.
    starts = np.union1d(tokens.starts[tokens.starts < len(tokens.ids)], [0]).astype(np.int64)
    return safetensors.numpy.save({"ids": tokens.ids, "starts": starts}, {"hivetrain_data": str(DATA_VERSION)})


def shard_path(folder: Path, ref: FileRef) -> Path:
    return folder / f"{ref.hash}{SHARD_SUFFIX}"


def write_shard(tokens: Tokens, folder: Path) -> FileRef:
    content = shard_bytes(tokens)
    ref = FileRef(hash=blake3(content).hexdigest(), size=len(content))
    replace_bytes(shard_path(folder, ref), content)
    return ref


class Page:
    """A shard, read in place. Its bytes are not trusted."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = safe_open(path, "np")
            self._ids, self.starts = self._file.get_slice("ids"), self._file.get_tensor("starts")
            (self.size,) = self._ids.get_shape()
            is_sound = self._ids.get_dtype() in ("U8", "U16", "U32") and self.starts.dtype == np.int64
            is_sound = is_sound and self.starts.ndim == 1 and self.starts[0] == 0
            if not (is_sound and (np.diff(self.starts, append=self.size + 1) > 0).all()):
                raise ValueError("its tokens or documents are malformed")
        except (OSError, SafetensorError, ValueError, IndexError, TypeError) as error:
            raise ConfigError(
                f"the shard {quote(path)} cannot be read ({quote(str(error))}); prepare it again"
            ) from None

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.size)
        return self._ids[start:stop].astype(np.int64) if start < stop else np.empty(0, np.int64)

    def document(self, number: int, limit: int) -> np.ndarray:
        start, stop = map(int, (*self.starts[number : number + 2], self.size)[:2])
        return self.read(start, min(stop, start + limit))

    def longest_passage(self, start: int, stop: int) -> np.ndarray:
        """Of the tokens between them, the longest run that is in one document."""
        first, last = np.searchsorted(self.starts, [start + 1, stop])
        edges = np.concatenate([[start], self.starts[first:last], [min(stop, self.size)]])
        longest = int(np.diff(edges).argmax())
        return self.read(int(edges[longest]), int(edges[longest + 1]))
