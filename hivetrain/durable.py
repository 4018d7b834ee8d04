"""Writes that survive a kill or a power cut."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hivetrain.errors import ConfigError


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Makes the folder, and turns a failure to write there into a message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}; {cure_for(error)}") from None


def cure_for(error: OSError) -> str:
    """A full disk is no reason for another folder, which would lack the run's state and this peer's identity."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return "free some space, and run the same command again" if is_full else "name a folder that you can write in"


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, content: bytes) -> None:
    """Give `path` this content. On failure it keeps its old one."""
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `path` if the block ends without an error.

    Without `flush` it does not wait for the disk, so the new file survives a kill but may not survive a power cut.
    """
    partial = path.with_name(f".{path.name}.partial")
    # A process that was killed may have left one behind.
    partial.unlink(missing_ok=True)
    try:
        yield partial
        if flush:
            sync(partial)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    if flush:
        sync(path.parent)


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to `name`, numbered if that is taken, so that nothing is overwritten."""
    target, number = path.with_name(name), 1
    while os.path.lexists(target):
        number += 1
        target = path.with_name(f"{name}.{number}")
    return path.rename(target)
