"""Where the organiser's data is, and how it becomes tokens."""

import codecs
import glob
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from hivetrain.config.base import Settings, quote, read_json
from hivetrain.config.text_files import check_file

BYTE_TOKENIZER = "bytes"
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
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
    """Parse a Hub data set's name. `corpus/prat` is not one if a folder `corpus` exists, since it is likely a typo."""
    found = _ON_THE_HUB.fullmatch(source)
    if found and (found["scheme"] or not (os.path.exists(source.partition("/")[0]) or _FILE_NAME.search(source))):
        return HubName(found["name"], found["revision"])
    return None


def check_source(value: Any) -> Any:
    """Check a model's or tokenizer's source, to catch a mistyped path before the slow imports and a call to the Hub."""
    if not isinstance(value, str):
        return value
    if "://" in value:
        raise ValueError(f"{quote(value)} is a URL; download it and give its path, or give a Hub name (owner/name)")
    path = Path(value).expanduser()
    is_path = value.startswith(("/", ".", "~")) or value.endswith((".json", "/")) or value.count("/") > 1
    if is_path and not path.is_dir():
        check_file(path)
    return str(path) if is_path else value


def _checked_data(value: str) -> str:
    if hub_name(value):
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


class DataSettings(Settings):
    data: list[str] | None = Field(
        default=None,
        description="Files, folders, globs or Hub data sets, or a prepared folder; by default, Python's own manual.",
    )
    eval_data: list[str] | None = Field(
        default=None, description="What to evaluate on; by default the data's validation split, or else its end."
    )
    data_revision: str | None = Field(default=None, description="The branch, tag or commit of a data set on the Hub.")
    data_config: str | None = Field(default=None, description="Which of a Hub data set's configurations to read.")
    data_split: str = Field(default="train", description="The split of a Hub data set or a folder to train on.")
    text_column: str = Field(default="text", description="The column or key that holds the text, in any case.")
    split_text: Literal["files", "paragraphs", "lines"] = Field(
        default="files", description="What makes one document of plain text."
    )
    encoding: str | None = Field(default=None, description="The text files' encoding; by default, it is detected.")
    tokenizer: str | None = Field(
        default=None,
        description="`bytes`, a Hub name or a folder. By default a pretrained model's own, and otherwise `bytes`.",
    )
    special_tokens: dict[str, str] = Field(
        default={}, description="Tokens by role, such as bos_token and eos_token, if the tokenizer does not name them."
    )
    shard_tokens: int = Field(default=2**21, ge=256, le=2**28, description="Tokens in each file that trainers fetch.")

    @field_validator("data", "eval_data", mode="before")
    @classmethod
    def _read_paths(cls, value: Any) -> Any:
        paths = [value] if isinstance(value, str | os.PathLike) else value
        return [os.fspath(p) if isinstance(p, os.PathLike) else p for p in paths] if isinstance(paths, list) else value

    @field_validator("data", "eval_data")
    @classmethod
    def _check_data(cls, value: list[str] | None) -> list[str] | None:
        if value is not None and not (value and all(map(str.strip, value))):
            raise ValueError("the value is empty (an unset shell variable?); give one, or leave the setting out")
        return value and [_checked_data(each) for each in value]

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str | None) -> str | None:
        try:
            "".encode(value or "utf-8")
        except LookupError:
            raise ValueError(f"{quote(value)} is not an encoding; name one such as utf-8 or cp1250") from None
        return value and codecs.lookup(value).name

    @field_validator("special_tokens", mode="before")
    @classmethod
    def _read_special_tokens(cls, value: Any) -> Any:
        if isinstance(value := read_json(value), dict) and (odd := value.keys() - SPECIAL_TOKENS):
            raise ValueError(f"{quote(odd.pop())} is not a role; choose from {', '.join(SPECIAL_TOKENS)}")
        return value

    @field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, value: str | None) -> str | None:
        return check_source(value)
