"""The state that the event loop shares with the caller's thread, which is the one that calls `step()`."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from hivetrain.errors import HivetrainError, SyncError
from hivetrain.protocol.commit import Fingerprint, Update
from hivetrain.protocol.messages import Quota, Speed
from hivetrain.protocol.sync import Event, FingerprintMismatch, Sync
from hivetrain.replica.drift import WEIGHTS, Drift
from hivetrain.replica.replica import disagreement
from hivetrain.swarm.update_queue import UpdateQueue
from hivetrain.transport.runtime import Runtime

NO_QUOTA = Quota(samples=0)
_FINGERPRINTS_KEPT = 64


class Inbox:
    """Read and write its fields only while holding `changed`, and notify after a write."""

    def __init__(self, runtime: Runtime, backlog_budget: int, history_budget: int, folder: Path | None = None) -> None:
        self.changed = runtime.condition()
        self.clock = runtime.loop.time
        self.sync = Sync()
        self.drift = Drift()
        self.updates = UpdateQueue(self.changed, backlog_budget, history_budget, runtime.disk, folder)
        # The step that the open round will make or, between rounds, the last one that was committed.
        self.awaited_step = 0
        # A micro-batch that is finished now can join the step after this one at the earliest.
        self.next_parent = 0
        # With `overlap`, the caller waits for this step, because the round after it is full.
        self.held_for = 0
        # When the next round is due, by `clock`.
        self.window_ends: float | None = None
        self.quota = NO_QUOTA
        # Reported to the leader: the caller's speed, if it follows quotas, and whether it is waiting for a quota.
        self.speed: Speed | None = None
        self.is_waiting = False
        # The leader's answer to this peer's request for a flush.
        self.flushed_step: int | None = None
        # Work on the replica that the event loop needs, and that only the caller's thread may do.
        self.jobs: deque[tuple[Callable[[], None], Future[None]]] = deque()
        # The error to raise in the caller's thread, once the pending updates have been applied.
        self.error: BaseException | None = None
        self._fingerprints: dict[tuple[int, bool], Fingerprint] = {}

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
            self.window_ends = None if seconds is None else self.clock() + seconds
            self.changed.notify_all()

    def set_quota(self, quota: Quota) -> None:
        with self.changed:
            self.quota = quota
            self.changed.notify_all()

    def end_quota(self) -> None:
        """End the quota when a round opens, unless it allows late work."""
        with self.changed:
            if not self.quota.may_be_late:
                self.quota = NO_QUOTA

    def deliver(self, update: Update) -> None:
        with self.changed:
            if not self.sync.is_stale:
                self.updates.add(update)
                self.changed.notify_all()

    def update_sync(self, event: Event) -> None:
        """Advance the sync state. Any change that does not end in sync drops the queued updates and fingerprints."""
        with self.changed:
            before, self.sync = self.sync, self.sync.after(event)
            if self.sync is not before and not self.sync.in_sync:
                self.updates.clear()
                self._fingerprints.clear()
                self.drift = Drift()
            self.changed.notify_all()

    def compare(self, fingerprint: Fingerprint, leaders: bool) -> None:
        """Note this replica's fingerprint or the leader's. Whichever comes second is checked against the first."""
        with self.changed:
            other = self._fingerprints.pop((fingerprint.step, not leaders), None)
            if other is None:
                self._fingerprints[fingerprint.step, leaders] = fingerprint
                if len(self._fingerprints) > _FINGERPRINTS_KEPT:
                    del self._fingerprints[min(self._fingerprints)]
            elif self.sync.in_sync and (what := self.fault_in(fingerprint, other)):
                self.update_sync(FingerprintMismatch(what, fingerprint.step))

    def fault_in(self, one: Fingerprint, other: Fingerprint) -> str | None:
        """Name what differs between this replica and the leader's. Mere drift is recorded instead."""
        with self.changed:
            return disagreement(one, other) or (None if self.drift.record(one, other) else WEIGHTS)

    def forget_drift(self) -> None:
        """Reset the drift for a new leader. Its weights differ slightly from the last one's, so a jump means
        nothing.
        """
        with self.changed:
            self.drift = Drift()

    def ask_caller(self, job: Callable[[], None]) -> Future[None]:
        with self.changed:
            self.jobs.append((job, done := Future[None]()))
            self.changed.notify_all()
        return done

    def run_jobs(self) -> None:
        """Call it in the caller's thread, without holding `changed`."""
        while self.jobs:
            job, done = self.jobs.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    job()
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

    def clear_error(self) -> None:
        with self.changed:
            self.error = None
