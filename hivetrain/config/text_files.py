"""Reads a user's text file, however their editor saved it."""

import codecs
import logging
import re
from contextlib import suppress
from pathlib import Path

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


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
        raise _unreadable(path, error) from None


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with Unix line ends."""
    check_file(path)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None
    if raw.startswith(_ARCHIVES):
        raise ConfigError(f"{quote(path)} is an archive or an office document; unpack it, or save it as plain text")
    # Joining files leaves marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = _decode(raw, path).replace("\ufeff", "").removesuffix("\x1a")
    if "\0" in text or text.startswith("%PDF-"):
        raise ConfigError(f"{quote(path)} is binary, not text; save it as plain text in UTF-8")
    if not text.strip():
        raise ConfigError(f"{quote(path)} is empty but for white space; name a file that has content")
    return re.sub(r"\r+\n|\r", "\n", text)


def _decode(raw: bytes, path: Path) -> str:
    marked = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
    encoding = marked or _unmarked_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        if not marked and encoding == "utf-8" and _looks_western(raw):
            with suppress(UnicodeDecodeError):
                text = raw.decode("cp1252")
                logger.warning("%s is not UTF-8, so it was read as Windows-1252", quote(path))
                return text
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(f"{quote(path)}, line {line}: not valid {encoding.upper()}; save the file as UTF-8") from None


def _unmarked_encoding(raw: bytes) -> str:
    """In UTF-16, each ASCII character has a zero byte, and always on the same side."""
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if abs(even - odd) > min(len(raw), 4096) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _looks_western(raw: bytes) -> bool:
    """Mostly ASCII, unlike other alphabets' encodings, and with no UTF-8 in it, unlike damaged UTF-8."""
    ascii_part = raw.decode("ascii", "ignore")
    return len(ascii_part) > 0.85 * len(raw) and raw.decode("utf-8", "ignore").isascii() and "\0" not in ascii_part


def _unreadable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot read {quote(path)}: {error.strerror}; check the path and its permissions")
