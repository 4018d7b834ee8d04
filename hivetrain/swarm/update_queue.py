"""Committed updates that wait to be applied, and applied ones that are kept for peers that lag."""

import threading
from collections import deque

from hivetrain.protocol.commit import Update


class UpdateQueue:
    """Any thread may use it. The budgets are in bytes."""

    def __init__(self, lock: threading.Condition, backlog_budget: int, history_budget: int) -> None:
        self.backlog_budget, self.history_budget = backlog_budget, history_budget
        self.pending: deque[Update] = deque()
        self.history: deque[Update] = deque()
        self._lock = lock
        self._pending_bytes = self._history_bytes = 0

    @property
    def is_full(self) -> bool:
        with self._lock:
            return bool(self.pending) and self._pending_bytes > self.backlog_budget

    def add(self, update: Update) -> None:
        with self._lock:
            self.pending.append(update)
            self._pending_bytes += update.size

    def retire(self, update: Update) -> None:
        """Move an update to the history, once it has been applied or a snapshot has passed it."""
        with self._lock:
            if self.pending and self.pending[0] is update:
                self.history.append(self.pending.popleft())
                self._pending_bytes -= update.size
                self._history_bytes += update.size
            self.trim_history(keep=1)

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
            self._pending_bytes = self._history_bytes = 0
