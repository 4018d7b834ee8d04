"""The commit log's file.

It is `MAGIC`, then frames of a big-endian 32-bit length and that many bytes: first the `Origin` that the log starts
from, then one `Signed` commit a step.
"""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Entry, Head
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Record

MAGIC = b"hivetrain commit log 1\n"
_LENGTH = struct.Struct(">I")


class Origin(Record):
    head: Head
    accounts: Accounts


def framed(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def frame_at(file: BinaryIO, offset: int) -> bytes:
    prefix = os.pread(file.fileno(), _LENGTH.size, offset)
    if len(prefix) < _LENGTH.size or offset + _LENGTH.size + (length := _LENGTH.unpack(prefix)[0]) > size_of(file):
        raise ProtocolError("its frame is cut short")
    return os.pread(file.fileno(), length, offset + _LENGTH.size)


def read_origin(file: BinaryIO) -> tuple[Origin, int]:
    """Return the log's origin, and the offset of its first commit."""
    if os.pread(file.fileno(), len(MAGIC), 0) != MAGIC:
        raise ProtocolError("it does not begin as a commit log of this format does")
    frame = frame_at(file, len(MAGIC))
    return Origin.from_bytes(frame), len(MAGIC) + _LENGTH.size + len(frame)


def read_entries(file: BinaryIO, head: Head, offset: int) -> Iterator[tuple[Entry, int]]:
    """Yield each entry with its end offset. Raises ProtocolError at the first that is damaged or out of sequence."""
    while offset < size_of(file):
        signed = Signed.from_bytes(frame := frame_at(file, offset))
        if signed.to_bytes() != frame:
            raise ProtocolError("its frame holds more than a signed commit")
        entry = Entry.open(signed)
        entry.require_child_of(head)
        head, offset = entry.head, offset + _LENGTH.size + len(frame)
        yield entry, offset
