"""Opens a user's text file, however their editor saved it."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

_BYTES_EXAMINED = 1 << 22
_LONGEST_SETTINGS_FILE = 1 << 22


def check_file(path: Path) -> None:
    """Raise a ConfigError unless `path` is a file with something in it."""
    try:
        if path.is_dir():
            raise ConfigError(f"{quote(path)} is a folder; name a file")
        if path.is_file() and path.stat().st_size == 0:
            raise ConfigError(f"{quote(path)} is empty; name a file that has content")
        path.stat()
    except FileNotFoundError:
        raise ConfigError(f"{quote(path.absolute())} does not exist; check the path") from None
    except OSError as error:
        raise unreadable(path, error) from None


@contextmanager
def open_text(stream: Any, name: str, encoding: str | None = None, newline: str | None = None) -> Iterator[TextIO]:
    """A binary stream as text, in the encoding that its start shows unless one is given."""
    buffered = io.BufferedReader(stream, _BYTES_EXAMINED)
    if encoding is None:
        # The two that are left out are plain ASCII with escapes, which code and formulas can match by chance.
        found = chardet.detect(buffered.peek(), max_bytes=_BYTES_EXAMINED, exclude_encodings=["utf-7", "hz"])
        if found["encoding"] is None:
            raise ConfigError(f"{quote(name)} is binary ({found['mime_type']}); save it as plain text in UTF-8")
        encoding = "utf-8" if found["encoding"] == "ascii" else found["encoding"]
        if not encoding.lower().startswith("utf"):
            logger.warning("Reading %s as %s; if that is wrong, set --encoding", quote(name), encoding)
    try:
        yield io.TextIOWrapper(buffered, encoding, newline=newline)
    except UnicodeDecodeError as error:
        place = error.object[max(0, error.start - 30) : error.end]
        raise ConfigError(
            f"{quote(name)} is not valid {encoding} at {quote(place)}; save it as UTF-8, or set --encoding"
        ) from None


def read_text(path: Path) -> str:
    """Read a whole file of settings."""
    check_file(path)
    try:
        with path.open("rb") as file, open_text(file, str(path)) as stream:
            text = stream.read(_LONGEST_SETTINGS_FILE + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(text) > _LONGEST_SETTINGS_FILE:
        raise ConfigError(f"{quote(path)} has over {_LONGEST_SETTINGS_FILE:,} characters; name a file of settings")
    if not text.strip():
        raise ConfigError(f"{quote(path)} is empty but for white space; name a file that has content")
    return text


def unreadable(path: Path | str, error: OSError) -> ConfigError:
    return ConfigError(f"cannot read {quote(path)}: {error.strerror}; check the path and its permissions")
