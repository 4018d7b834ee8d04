"""Reads through a file's compression, whatever the file is called."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def first_bytes(file: Any) -> bytes:
    """Without using them up."""
    if not file.seekable():
        return file.peek(10)[:10]
    start = file.read(10)
    file.seek(0)
    return start


@contextmanager
def unpacked(file: BinaryIO, name: str) -> Iterator[BinaryIO]:
    stream = _open(file, name)
    try:
        yield stream
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        # An error of the disk has a number, and one of the network a class of its own.
        is_foreign = isinstance(error, OSError) and (error.errno or type(error) not in (OSError, gzip.BadGzipFile))
        if stream is file or is_foreign:
            raise
        raise ConfigError(f"{quote(name)} is damaged or cut short ({error}); fetch it again") from None


def _open(file: BinaryIO, name: str) -> Any:
    start = first_bytes(file)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        extras.require("pyarrow", f"the Zstandard file {quote(name)}")
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return file
