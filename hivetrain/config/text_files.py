"""Reads a user's text file, however their editor saved it."""

import codecs
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_BLOCK_BYTES = 1 << 20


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


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with Unix line ends."""
    check_file(path)
    try:
        with path.open("rb") as file:
            text = "".join(text_blocks(file, str(path)))
    except OSError as error:
        raise unreadable(path, error) from None
    if not text.strip():
        raise ConfigError(f"{quote(path)} is empty but for white space; name a file that has content")
    return text


def text_blocks(stream: BinaryIO, name: str) -> Iterator[str]:
    """As `read_text`, a megabyte at a time."""
    raw = stream.read(_BLOCK_BYTES)
    if raw.startswith(_ARCHIVES):
        raise ConfigError(f"{quote(name)} is an archive or an office document; unpack it, or save it as plain text")
    is_pdf, decoder, held = raw.startswith(b"%PDF-"), _Decoder(raw, name), ""
    while raw:
        following = stream.read(_BLOCK_BYTES)
        # Joining files leaves marks in the middle.
        text = "\0" if is_pdf else held + decoder.decode(raw, final=not following).replace("\ufeff", "")
        if "\0" in text:
            raise ConfigError(f"{quote(name)} is binary, not text; save it as plain text in UTF-8")
        # A line's end may go on in the next block, and DOS tools end a file with Ctrl-Z.
        whole = text.rstrip("\r") if following else text.removesuffix("\x1a")
        held, raw = text[len(whole) :], following
        yield unix_lines(whole)


def unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


class _Decoder:
    def __init__(self, start: bytes, name: str) -> None:
        marked = next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
        self._name = name
        self._encoding = marked or _unmarked_encoding(start)
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        # Until some UTF-8 shows, the file may yet turn out to be Windows-1252.
        self._may_be_western = not marked and self._encoding == "utf-8"
        self._is_western = False
        self._lines = 1

    def decode(self, raw: bytes, final: bool) -> str:
        text = self._as_western(raw) if self._is_western else self._as_unicode(raw, final)
        self._lines += text.count("\n")
        return text

    def _as_unicode(self, raw: bytes, final: bool) -> str:
        try:
            text = self._decoder.decode(raw, final)
        except UnicodeDecodeError as error:
            if self._may_be_western and _looks_western(error.object):
                with suppress(UnicodeDecodeError):
                    text, self._is_western = error.object.decode("cp1252"), True
                    logger.warning("%s is not UTF-8, so it was read as Windows-1252", quote(self._name))
                    return text
            raise self._refusal(error.object[: error.start], f"not valid {self._encoding.upper()}") from None
        self._may_be_western &= text.isascii()
        return text

    def _as_western(self, raw: bytes) -> str:
        unicode = re.search(r"[^\0-\x7f]", readable := raw.decode("utf-8", "ignore"))
        if unicode and _has_utf8(raw):
            raise self._refusal(readable[: unicode.start()].encode(), "UTF-8 after Windows-1252")
        try:
            return raw.decode("cp1252")
        except UnicodeDecodeError as error:
            raise self._refusal(raw[: error.start], "not valid Windows-1252") from None

    def _refusal(self, before: bytes, cause: str) -> ConfigError:
        line = self._lines + before.decode(self._encoding, "replace").count("\n")
        return ConfigError(f"{quote(self._name)}, line {line}: {cause}; save the file as UTF-8")


def _unmarked_encoding(raw: bytes) -> str:
    """In UTF-16, each ASCII character has a zero byte, and always on the same side."""
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if abs(even - odd) > min(len(raw), 4096) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _looks_western(raw: bytes) -> bool:
    """Mostly ASCII, unlike other alphabets' encodings, and with no UTF-8 in it, unlike damaged UTF-8."""
    ascii_part = raw.decode("ascii", "ignore")
    return len(ascii_part) > 0.85 * len(raw) and not _has_utf8(raw) and "\0" not in ascii_part


def _has_utf8(raw: bytes) -> bool:
    """More of it than chance gives, as where a German quotation ends in a sharp s."""
    text = raw.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    return 3 * (len(text) - len(text.encode("ascii", "ignore")) - invalid) > invalid


def unreadable(path: Path | str, error: OSError) -> ConfigError:
    return ConfigError(f"cannot read {quote(path)}: {error.strerror}; check the path and its permissions")
