"""Where the organiser's data is, and how it becomes tokens."""

import glob
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from hivetrain.config.base import Settings, quote
from hivetrain.config.text_files import check_file

BYTE_TOKENIZER = "bytes"
HUB_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"

_ON_THE_HUB = re.compile(
    rf"(?P<scheme>hf://datasets/|https://(?:huggingface|hf)\.co/datasets/)?(?P<name>{HUB_REPOSITORY})"
    r"(?:@(?P<revision>[\w./-]+))?/?",
    re.ASCII,
)
_FILE_NAME = re.compile(r"\.(te?xt|md|[ct]sv|(nd)?jsonl?|parquet|gz|bz2|xz|zstd?)$", re.IGNORECASE)


class HubName(NamedTuple):
    name: str
    revision: str | None


def hub_name(source: str) -> HubName | None:
    """`corpus/prat` is a slip if there is a folder `corpus`, and must not fetch a stranger's data of that name."""
    found = _ON_THE_HUB.fullmatch(source)
    if found and (found["scheme"] or not (os.path.exists(source.partition("/")[0]) or _FILE_NAME.search(source))):
        return HubName(found["name"], found["revision"])
    return None


def check_source(value: Any) -> Any:
    """Of a model or a tokenizer. Catches a mistyped path now, and not after the imports and a question to the Hub."""
    if not isinstance(value, str):
        return value
    if "://" in value:
        raise ValueError(f"{quote(value)} is a URL; download it and give its path, or give a Hub name (owner/name)")
    path = Path(value).expanduser()
    is_path = value.startswith(("/", ".", "~")) or value.endswith((".json", "/")) or value.count("/") > 1
    if is_path and not path.is_dir():
        check_file(path)
    return str(path) if is_path else value


class DataSettings(Settings):
    data: str | None = Field(
        default=None,
        description="A file, a folder, a glob, a prepared folder or a Hub data set; by default, Python's own manual.",
    )
    data_revision: str | None = Field(default=None, description="The branch, tag or commit of a data set on the Hub.")
    data_config: str | None = Field(default=None, description="Which of a Hub data set's configurations to read.")
    data_split: str = Field(default="train", description="Which of a Hub data set's splits to train on.")
    text_column: str = Field(default="text", description="The column or key that holds the text, in any case.")
    split_text: Literal["files", "paragraphs", "lines"] = Field(
        default="files", description="What makes one document of plain text."
    )
    tokenizer: str | None = Field(
        default=None,
        description="`bytes`, a Hub name or a folder. By default a pretrained model's own, and otherwise `bytes`.",
    )
    shard_tokens: int = Field(default=2**21, ge=256, le=2**28, description="Tokens in each file that trainers fetch.")

    @field_validator("data", mode="before")
    @classmethod
    def _read_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("data")
    @classmethod
    def _check_data(cls, value: str | None) -> str | None:
        if value is None or hub_name(value):
            return value
        if "://" in value:
            # Not quoted, since a URL may hold a token.
            raise ValueError("that URL is not a data set on the Hub; download it, or write hf://datasets/OWNER/NAME")
        value = os.path.expanduser(value)
        if glob.has_magic(value) and not os.path.exists(value):
            if next(glob.iglob(value, recursive=True), None) is None:
                raise ValueError(f"no file matches {quote(value)}; check the pattern")
        elif not os.path.isdir(value):
            check_file(Path(value))
        return value

    @field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, value: str | None) -> str | None:
        return check_source(value)
