"""Finds the files that `--data` names."""

import functools
import glob
import io
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hivetrain.config.base import quote
from hivetrain.data.documents import format_of
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    name: str
    size: int
    open: Callable[[], BinaryIO]


def local_sources(data: str | None) -> list[Source]:
    """In the order of their names. Without `data`, the language reference that comes with Python."""
    if data is None:
        text = _python_manual().encode()
        return [Source("Python's manual", len(text), functools.partial(io.BytesIO, text))]
    if os.path.exists(data) and not os.path.isdir(data):
        return [_source(Path(data))]
    found = [Path(data)] if os.path.isdir(data) else [Path(each) for each in glob.glob(data, recursive=True)]
    # A file that the pattern itself names is wanted, whatever it is called.
    named = {path for path in found if not path.is_dir()}
    inside = {path for folder in found if folder.is_dir() for path in _files_in(folder)} - named
    if skipped := sorted(path for path in inside if format_of(path.name) is None):
        logger.warning(
            "Left out %d of the folder's files, such as %s, whose names do not show text; name them with a glob",
            *(len(skipped), quote(skipped[0])),
        )
    if not (paths := sorted(named | inside - set(skipped))):
        raise ConfigError(f"{quote(data)} holds no text, JSON Lines, CSV or Parquet file; check --data")
    return [_source(path) for path in paths]


def _files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"cannot read {quote(error.filename)}: {error.strerror}; check its permissions")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in sorted(folders) if not name.startswith(".") and name != "__MACOSX"]
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))


def _source(path: Path) -> Source:
    return Source(str(path), path.stat().st_size if path.exists() else 0, lambda: path.open("rb"))


def _python_manual() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("this Python has no pydoc_data, the default text; pass --data with a text file") from None
    return "\n".join(topics[name] for name in sorted(topics))
