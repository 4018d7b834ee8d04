"""The commits' headers, in an append-only file."""

import logging
import os
import shutil
import tempfile
import threading
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hivetrain.errors import CheckpointError, ProtocolError
from hivetrain.protocol.commit import Commit, Entry, Head, Outcome
from hivetrain.protocol.ledger import Accounts, Ledger
from hivetrain.protocol.signing import Signed
from hivetrain.storage.commit_log_format import MAGIC, Origin, frame_at, framed, read_entries, read_origin, size_of

logger = logging.getLogger(__name__)

# A temporary log is trimmed to between this many bytes and twice as many.
TEMPORARY_BYTES_KEPT = 8 << 20


class CommitLog:
    """Safe to use from any thread. Without a path it lives in a nameless temporary file.

    A file that exists is read up to its first damaged commit. Otherwise the log starts at `base`, with `accounts`.
    """

    def __init__(self, base: Head, accounts: Accounts, path: Path | None = None) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._file: BinaryIO = (
            tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if path is None
            else open(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0)  # noqa: SIM115
        )
        self.base = self.head = base
        # The point at which the log will start after the next `trim`.
        self._mark: Origin | None = None
        # Where each commit's frame starts, and then the file's end.
        self._offsets = array("Q")
        if path is None or not path.stat().st_size:
            self.restart(base, accounts)
        else:
            self._scan()

    def _start_at(self, origin: Origin) -> None:
        self.base = self.head = origin.head
        self.base_accounts = origin.accounts
        self.ledger = Ledger(origin.accounts)
        self._base_samples = self.ledger.samples

    def _scan(self) -> None:
        try:
            origin, offset = read_origin(self._file)
        except ProtocolError:
            self.close()
            raise CheckpointError(
                f"{self._path} is not a commit log that this hivetrain can read; upgrade, or move the file away"
            ) from None
        self._start_at(origin)
        self._offsets.append(offset)
        try:
            for entry, end in read_entries(self._file, origin.head, offset):
                self._offsets.append(end)
                self.head = entry.head
                self.ledger.add(entry.commit)
        except ProtocolError:
            logger.warning("%s is damaged after step %d", self._path, self.head.step)
            self.cut(self.head.step)

    def _write(self, offset: int, body: bytes, prefix: bytes = b"") -> int:
        data = prefix + framed(body)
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
            self.ledger.add(entry.commit)

    def trim(self, keep_from: int) -> None:
        """Keep a temporary log small by dropping its oldest commits, but none after step `keep_from`."""
        with self._lock:
            mark = self._mark if self._mark is not None and self._mark.head in self else None
            start = 0 if mark is None else mark.head.step - self.base.step
            if self._offsets[-1] - self._offsets[start] < TEMPORARY_BYTES_KEPT or (mark and mark.head.step > keep_from):
                return
            if mark is not None:
                first, descriptor = self._offsets[start], self._file.fileno()
                kept = os.pread(descriptor, self._offsets[-1] - first, first)
                begins = self._write(0, mark.to_bytes(), MAGIC)
                self._truncate(begins + os.pwrite(descriptor, kept, begins), set_aside=False)
                self._offsets = array("Q", (offset - first + begins for offset in self._offsets[start:]))
                self.base, self.base_accounts = mark.head, mark.accounts
                self._base_samples = Ledger(mark.accounts).samples
            self._mark = Origin(head=self.head, accounts=dict(self.ledger.accounts))

    def signed_at(self, step: int) -> Signed:
        with self._lock:
            if not self.base.step < step <= self.head.step:
                raise CheckpointError(f"the commit log has steps {self.base.step + 1} to {self.head.step}, not {step}")
            return Signed.from_bytes(frame_at(self._file, self._offsets[step - self.base.step - 1]))

    def entry_at(self, step: int) -> Entry:
        signed = self.signed_at(step)
        return Entry(Commit.from_bytes(signed.body), signed)

    def entries_after(self, step: int) -> Iterator[Entry]:
        return map(self.entry_at, range(step + 1, self.head.step + 1))

    def outcome_at(self, step: int) -> Outcome:
        if self.base.step < step <= self.head.step:
            return self.entry_at(step).commit.outcome
        return Outcome(None, self._base_samples if step <= self.base.step else self.ledger.samples)

    def rollbacks_at(self, step: int) -> int:
        return self.entry_at(step).commit.term.rollbacks if self.base.step < step <= self.head.step else 0

    def head_at(self, step: int) -> Head:
        return self.base if step == self.base.step else Head(step=step, hash=self.signed_at(step).hash)

    def accounts_at(self, step: int) -> Accounts:
        with self._lock:
            ledger = Ledger(self.ledger.accounts)
            self._take_back(step, ledger)
        return ledger.accounts

    def accounts_if_known(self, head: Head) -> Accounts | None:
        """Return the accounts as of `head`, or None if the log does not contain it or is closed."""
        with self._lock:
            return self.accounts_at(head.step) if not self._file.closed and head in self else None

    def samples_at(self, peer: str, step: int) -> int:
        with self._lock:
            later = (share for entry in self.entries_after(step) for share in entry.commit.shares)
            return max(0, self.ledger.account(peer).samples - sum(each.samples for each in later if each.peer == peer))

    def _take_back(self, step: int, ledger: Ledger) -> None:
        for later in range(self.head.step, step, -1):
            ledger.remove(self.entry_at(later).commit)

    def sample_heads(self, also: int) -> tuple[Head, ...]:
        """Return exponentially spaced heads, newest first, from which a peer can find where two logs diverge."""
        with self._lock:
            length = self.head.step - self.base.step
            steps = {also, self.base.step, *(self.head.step + 1 - 2**n for n in range(length.bit_length()))}
            return tuple(self.head_at(s) for s in sorted(steps, reverse=True) if self.base.step <= s <= self.head.step)

    def __contains__(self, head: Head) -> bool:
        with self._lock:
            if head in (self.base, self.head):
                return True
            return self.base.step < head.step < self.head.step and self.head_at(head.step) == head

    def cut(self, step: int, set_aside: bool = True) -> None:
        """Drop the commits after `step`. With `set_aside`, a log that has a path keeps them in a file beside it."""
        with self._lock:
            self._take_back(step, self.ledger)
            self.head = self.head_at(step)
            del self._offsets[step - self.base.step + 1 :]
            self._truncate(self._offsets[-1], set_aside)

    def restart(self, base: Head, accounts: Accounts) -> None:
        with self._lock:
            self._truncate(0, set_aside=self.head != self.base)
            self._start_at(origin := Origin(head=base, accounts=accounts))
            self._offsets = array("Q", [self._write(0, origin.to_bytes(), MAGIC)])

    def go_to(self, head: Head, accounts: Accounts, set_aside: bool = True) -> None:
        """Make the log end at `head`: cut it there if it contains `head`, and otherwise restart it from there."""
        with self._lock:
            if head in self:
                self.cut(head.step, set_aside)
            else:
                self.restart(head, accounts)

    def _truncate(self, offset: int, set_aside: bool) -> None:
        try:
            if set_aside and self._path is not None and offset < size_of(self._file):
                descriptor, _ = tempfile.mkstemp(dir=self._path.parent, prefix=f"{self._path.name}.", suffix=".dropped")
                with open(descriptor, "wb") as aside:
                    self._file.seek(offset)
                    shutil.copyfileobj(self._file, aside)
            self._file.truncate(offset)
        except OSError as error:
            raise CheckpointError(f"cannot cut the commit log ({error}); free some space and restart") from None

    def close(self) -> None:
        with self._lock:
            self._file.close()
