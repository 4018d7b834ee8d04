"""The commits' headers, in an append-only file.

The file is `MAGIC`, then frames of a big-endian 32-bit length and that many bytes: first the `Head` that the log
starts from, then one `Signed` commit a step.
"""

import logging
import os
import struct
import tempfile
import threading
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hivetrain.errors import CheckpointError, ProtocolError
from hivetrain.protocol.commit import Commit, Entry, Head
from hivetrain.protocol.signing import PublicKey, Signed

logger = logging.getLogger(__name__)

MAGIC = b"hivetrain commit log 1\n"
_LENGTH = struct.Struct(">I")


class CommitLog:
    """Safe to use from any thread. Without a path it lives in a nameless temporary file."""

    def __init__(self, base: Head, path: Path | None = None) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._file: BinaryIO = (
            tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if path is None
            else open(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0)  # noqa: SIM115
        )
        self.base = self.head = base
        # Where each commit's frame starts, and then the file's end.
        self._offsets = array("Q")
        if path is None or not path.stat().st_size:
            self.restart(base)

    @classmethod
    def open(cls, path: Path, base: Head, founder: PublicKey) -> "CommitLog":
        """Read the log up to its first damaged commit, or start one at `base`."""
        log = cls(base, path)
        if not log._offsets:
            log._scan(founder)
        return log

    def _scan(self, founder: PublicKey) -> None:
        try:
            if os.pread(self._file.fileno(), len(MAGIC), 0) != MAGIC:
                raise ProtocolError("wrong magic")
            frame = self._frame_at(len(MAGIC))
            self.base = self.head = Head.from_bytes(frame)
        except ProtocolError:
            self.close()
            raise CheckpointError(
                f"{self._path} is not a commit log that this hivetrain can read; upgrade, or move the file away"
            ) from None
        self._offsets.append(len(MAGIC) + _LENGTH.size + len(frame))
        try:
            while self._offsets[-1] < self._size():
                frame = self._frame_at(self._offsets[-1])
                signed = Signed.from_bytes(frame)
                entry = Entry(founder.open(Commit, signed), signed)
                entry.require_child_of(self.head)
                self._offsets.append(self._offsets[-1] + _LENGTH.size + len(frame))
                self.head = entry.head
        except ProtocolError:
            logger.warning("%s is damaged after step %d", self._path, self.head.step)
            self.cut(self.head.step)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _frame_at(self, offset: int) -> bytes:
        prefix = os.pread(self._file.fileno(), _LENGTH.size, offset)
        if len(prefix) < _LENGTH.size or offset + _LENGTH.size + (length := _LENGTH.unpack(prefix)[0]) > self._size():
            raise ProtocolError("the frame is cut short")
        return os.pread(self._file.fileno(), length, offset + _LENGTH.size)

    def _write(self, offset: int, body: bytes, prefix: bytes = b"") -> int:
        data = prefix + _LENGTH.pack(len(body)) + body
        try:
            if os.pwrite(self._file.fileno(), data, offset) < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            raise CheckpointError(f"cannot write the commit log ({error}); free some space and restart") from None
        return offset + len(data)

    def append(self, entry: Entry) -> None:
        with self._lock:
            entry.require_child_of(self.head)
            self._offsets.append(self._write(self._offsets[-1], entry.signed.to_bytes()))
            self.head = entry.head

    def entry_at(self, step: int) -> Entry:
        with self._lock:
            if not self.base.step < step <= self.head.step:
                raise CheckpointError(f"the commit log has steps {self.base.step + 1} to {self.head.step}, not {step}")
            signed = Signed.from_bytes(self._frame_at(self._offsets[step - self.base.step - 1]))
        return Entry(Commit.from_bytes(signed.body), signed)

    def entries_after(self, step: int) -> Iterator[Entry]:
        return map(self.entry_at, range(step + 1, self.head.step + 1))

    def loss_at(self, step: int) -> float | None:
        return self.entry_at(step).commit.loss if self.base.step < step <= self.head.step else None

    def __contains__(self, head: Head) -> bool:
        with self._lock:
            if head in (self.base, self.head):
                return True
            return self.base.step < head.step < self.head.step and self.entry_at(head.step).head == head

    def cut(self, step: int) -> None:
        """Forget what follows `step`. A log with a path keeps those bytes in a file beside it."""
        with self._lock:
            self.head = self.entry_at(step).head if step > self.base.step else self.base
            del self._offsets[step - self.base.step + 1 :]
            self._set_aside(self._offsets[-1])

    def restart(self, base: Head) -> None:
        with self._lock:
            self._set_aside(0)
            self.base = self.head = base
            self._offsets = array("Q", [self._write(0, base.to_bytes(), MAGIC)])

    def _set_aside(self, offset: int) -> None:
        if self._path is not None and offset < self._size():
            descriptor, _ = tempfile.mkstemp(dir=self._path.parent, prefix=f"{self._path.name}.", suffix=".dropped")
            with open(descriptor, "wb") as aside:
                self._file.seek(offset)
                aside.write(self._file.read())
        self._file.truncate(offset)

    def close(self) -> None:
        with self._lock:
            self._file.close()
