"""Committed updates that wait to be applied, and applied ones that are kept for peers that lag."""

import threading
from collections import deque
from concurrent.futures import Executor
from pathlib import Path

from hivetrain.protocol.commit import Update
from hivetrain.storage.scratch import Spool

# Once more than this is waiting, in two updates or more, later ones wait on the disk.
_MEMORY_BYTES = 512 << 20
# Each file takes a descriptor, and frees its space only when all of its updates have been applied.
_FILES_PER_BACKLOG = 16


class UpdateQueue:
    """Any thread may use it. The budgets are in bytes."""

    def __init__(
        self, lock: threading.Condition, backlog_budget: int, history_budget: int, disk: Executor, folder: Path | None
    ) -> None:
        self.backlog_budget, self.history_budget = backlog_budget, history_budget
        self.pending: deque[Update] = deque()
        self.history: deque[Update] = deque()
        self._lock, self._disk = lock, disk
        # Only the disk's thread uses the spool.
        self._spool, self._is_spooling = Spool(folder, backlog_budget // _FILES_PER_BACKLOG), False
        self._pending_bytes = self._history_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.exceeds(1)

    @property
    def last_step(self) -> int:
        """The step of the newest update that waits, or 0 if none does."""
        with self._lock:
            return self.pending[-1].entry.commit.step if self.pending else 0

    def exceeds(self, budgets: float) -> bool:
        """Whether the waiting updates take more than that many times the backlog's budget."""
        with self._lock:
            return bool(self.pending) and self._pending_bytes > budgets * self.backlog_budget

    def add(self, update: Update) -> None:
        with self._lock:
            must_wait = len(self.pending) > 1 and self._pending_bytes > _MEMORY_BYTES
            self.pending.append(update)
            self._pending_bytes += update.size
            if must_wait:
                self._is_spooling = True
                self._disk.submit(self._move_to_disk, update)

    def _move_to_disk(self, update: Update) -> None:
        try:
            stored = Update(update.entry, self._spool.store(update.payloads))
        except OSError:
            # It stays in memory, where the backlog's budget still bounds it.
            return
        with self._lock:
            place = next((i for i, each in enumerate(self.pending) if each is update), None)
            if place is not None:
                self.pending[place] = stored

    def _release_spool_if_idle(self) -> None:
        if self._is_spooling and not self.pending:
            self._is_spooling = False
            self._disk.submit(self._spool.release)

    def retire(self, update: Update) -> None:
        """Move an update to the history, once it has been applied or a snapshot has passed it."""
        with self._lock:
            if self.pending and self.pending[0].entry is update.entry:
                self.history.append(self.pending.popleft())
                self._pending_bytes -= update.size
                self._history_bytes += update.size
            self.trim_history(keep=1)
            self._release_spool_if_idle()

    def trim_history(self, keep: int) -> None:
        with self._lock:
            while len(self.history) > keep and self._history_bytes > self.history_budget:
                self._history_bytes -= self.history.popleft().size

    def find(self, step: int) -> Update | None:
        with self._lock:
            return next((u for u in (*self.history, *self.pending) if u.entry.commit.step == step), None)

    def clear(self) -> None:
        with self._lock:
            self.pending.clear()
            self.history.clear()
            self._release_spool_if_idle()
            self._pending_bytes = self._history_bytes = 0
