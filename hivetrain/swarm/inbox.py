"""What the background thread and the caller's thread tell each other."""

import enum
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from hivetrain.errors import HivetrainError, SyncError
from hivetrain.protocol.commit import Fingerprint, Update
from hivetrain.protocol.messages import Quota, Speed
from hivetrain.replica.drift import WEIGHTS, Drift
from hivetrain.replica.replica import disagreement

NOT_FINITE = "its weights are not finite"
DRIFTED = "its hardware rounds otherwise than the leader's, and its weights have slowly drifted"
NO_QUOTA = Quota(samples=0)
_FINGERPRINTS_KEPT = 64


class Sync(enum.Enum):
    # The replica is not the run's, and commits are not kept for it.
    STALE = enum.auto()
    # The state is being downloaded and checked, and commits are kept meanwhile.
    SYNCING = enum.auto()
    IN_SYNC = enum.auto()


def _interruptible_condition() -> threading.Condition:
    """`Condition.__enter__` is Python code, in which a notebook's interrupt can land with the lock taken for good."""
    lock = threading.RLock()
    return type("Condition", (threading.Condition,), {"__enter__": lock.__enter__, "__exit__": lock.__exit__})(lock)


@dataclass
class Inbox:
    """Read and write its fields only while holding `changed`, and notify after a write."""

    # Bytes of updates that may wait to be applied, and of applied ones that are kept for laggards.
    backlog_budget: int
    history_budget: int
    changed: threading.Condition = field(default_factory=_interruptible_condition)
    sync: Sync = Sync.STALE
    why_stale: str = ""
    # Whole updates that wait for the caller's `step()`.
    pending: deque[Update] = field(default_factory=deque)
    history: deque[Update] = field(default_factory=deque)
    # The step that the open round will make or, between rounds, the last one committed.
    awaited_step: int = 0
    # The parent of the first step that a micro-batch finished now can join.
    next_parent: int = 0
    # With `overlap`: the step to wait for, because the round after it is full.
    held_for: int = 0
    # When the next round is due, on this peer's monotonic clock.
    window_ends: float | None = None
    quota: Quota = NO_QUOTA
    # For the leader: the caller's speed, if it keeps to quotas, and whether it is waiting for one.
    speed: Speed | None = None
    is_waiting: bool = False
    # The leader's answer to this peer's request for a flush.
    flushed_step: int | None = None
    # A coordinator's weights are not finite. It stays in the run, since it is the one that can roll back.
    diverged: bool = False
    drift: Drift = field(default_factory=Drift)
    # Work on the replica that the background thread needs, and that only the caller's thread may do.
    chores: deque[tuple[Callable[[], None], Future[None]]] = field(default_factory=deque)
    # Raised in the caller once it has applied what is pending.
    error: BaseException | None = None
    _pending_bytes: int = 0
    _history_bytes: int = 0
    _fingerprints: dict[tuple[int, bool], Fingerprint] = field(default_factory=dict)

    @property
    def backlog_full(self) -> bool:
        with self.changed:
            return bool(self.pending) and self._pending_bytes > self.backlog_budget

    def wake(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def set_awaited(self, step: int, has_uploaded: bool) -> None:
        with self.changed:
            self.awaited_step, self.next_parent = step, step + has_uploaded
            self.held_for = min(self.held_for, step)
            self.changed.notify_all()

    def set_window(self, seconds: float | None) -> None:
        with self.changed:
            self.window_ends = None if seconds is None else time.monotonic() + seconds
            self.changed.notify_all()

    def set_quota(self, quota: Quota) -> None:
        with self.changed:
            self.quota = quota
            self.changed.notify_all()

    def end_quota(self) -> None:
        """Call it when a round opens."""
        with self.changed:
            if not self.quota.may_be_late:
                self.quota = NO_QUOTA

    def deliver(self, update: Update) -> None:
        with self.changed:
            if self.sync is not Sync.STALE:
                self.pending.append(update)
                self._pending_bytes += update.size
                self.changed.notify_all()

    def retire(self, update: Update) -> None:
        """The update has been applied, or a snapshot has passed it."""
        with self.changed:
            if self.pending and self.pending[0] is update:
                self.history.append(self.pending.popleft())
                self._pending_bytes -= update.size
                self._history_bytes += update.size
            self.trim_history(keep=1)

    def trim_history(self, keep: int) -> None:
        with self.changed:
            while len(self.history) > keep and self._history_bytes > self.history_budget:
                self._history_bytes -= self.history.popleft().size

    def find(self, step: int) -> Update | None:
        with self.changed:
            return next((u for u in (*self.history, *self.pending) if u.entry.commit.step == step), None)

    def set_sync(self, sync: Sync, why: str = "") -> None:
        with self.changed:
            self.sync, self.why_stale = sync, why
            if sync is not Sync.IN_SYNC:
                self.pending.clear()
                self.history.clear()
                self._pending_bytes = self._history_bytes = 0
                self._fingerprints.clear()
                self.diverged, self.drift = False, Drift()
            self.changed.notify_all()

    def compare(self, fingerprint: Fingerprint, leaders: bool) -> None:
        """Note this replica's fingerprint or the leader's. Whichever comes second is checked against the first."""
        with self.changed:
            other = self._fingerprints.pop((fingerprint.step, not leaders), None)
            if other is None:
                self._fingerprints[fingerprint.step, leaders] = fingerprint
                if len(self._fingerprints) > _FINGERPRINTS_KEPT:
                    del self._fingerprints[min(self._fingerprints)]
            elif self.sync is Sync.IN_SYNC and (what := self.fault_in(fingerprint, other)):
                self.set_sync(Sync.STALE, f"its {what} did not match the leader's at step {fingerprint.step}")

    def fault_in(self, one: Fingerprint, other: Fingerprint) -> str | None:
        """What differs between this replica and the leader's, unless it is only drift, which is recorded."""
        with self.changed:
            return disagreement(one, other) or (None if self.drift.record(one, other) else WEIGHTS)

    def forget_drift(self) -> None:
        """A new leader's weights may have drifted from the last one's, so a jump in the distance means nothing."""
        with self.changed:
            self.drift = Drift()

    def ask_caller(self, chore: Callable[[], None]) -> Future[None]:
        with self.changed:
            self.chores.append((chore, done := Future[None]()))
            self.changed.notify_all()
        return done

    def do_chores(self) -> None:
        """Call it without holding `changed`."""
        while self.chores:
            chore, done = self.chores.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    chore()
                except HivetrainError as error:
                    done.set_exception(error)
                except BaseException:
                    done.set_exception(SyncError("it was interrupted"))
                    raise
                else:
                    done.set_result(None)

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()
