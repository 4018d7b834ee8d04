"""Reads through a file's compression, whatever the file is called."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

# Openers by magic bytes. Large dumps use Zstandard's longest window, and pzstd begins with a skippable frame.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda file: zstd.open(
        file, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}


@contextmanager
def unpacked(file: io.BufferedReader, name: str) -> Iterator[Any]:
    start = file.peek()
    try:
        yield next((opener(file) for magic, opener in _OPENERS.items() if re.match(magic, start)), file)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        # An error with an errno comes from the disk, and not from the decompressor.
        if getattr(error, "errno", None):
            raise
        raise ConfigError(f"{quote(name)} is damaged or cut short ({error}); fetch it again") from None
