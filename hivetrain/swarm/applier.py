"""Applies committed updates to the replica, and checks the result."""

import contextlib
import math
from collections import deque
from collections.abc import Callable

import torch

from hivetrain.errors import SyncError
from hivetrain.protocol.commit import Commit, Head, Update
from hivetrain.protocol.sync import Cause, StepFailed, WeightsBroke
from hivetrain.replica.weights import FROZEN
from hivetrain.swarm.accumulator import Accumulator
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.stats import WorkStats
from hivetrain.transport.runtime import Runtime

MAX_NONFINITE_RETRIES = 20
# Drift is not corrected this close to the run's end, since the leader might leave during the download.
_LAST_STEPS = 100


class Applier:
    """The only place where the replica takes a step. The caller's thread waits while the state thread takes it."""

    def __init__(
        self,
        runtime: Runtime,
        run: RunState,
        history: History,
        inbox: Inbox,
        link: LeaderLink,
        accumulator: Accumulator | None,
        stats: WorkStats,
    ) -> None:
        self.last_commit: Commit | None = None
        self._runtime, self._run, self._history, self._replica = runtime, run, history, history.replica
        self._inbox, self._link, self._accumulator, self._stats = inbox, link, accumulator, stats
        # The commits from which this peer's local steps recently led to weights that were not finite.
        self._nonfinite_at: deque[Head] = deque(maxlen=MAX_NONFINITE_RETRIES)

    def change_state(self, change: Callable[[], None]) -> None:
        """Run `change` in the state thread, where no interrupt lands, and on the caller's CUDA stream."""
        device = self._replica.trained[0].working.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def on_the_stream() -> None:
            with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
                change()

        self._runtime.change_state(on_the_stream)

    def apply_while_in_sync(self, awaited: int) -> None:
        """Apply what has come, and wait for the steps up to `awaited` unless their round is abandoned."""
        while self._inbox.sync.in_sync and (update := self._next_update(awaited)) is not None:
            self.apply(update)

    def apply_received(self) -> None:
        while (update := self._next_update(0)) is not None:
            self.apply(update)

    def apply_until(self, step: int) -> None:
        """Wait for the steps up to one that is known to be committed."""
        while self._replica.step < step and (update := self._next_update(step, is_committed=True)) is not None:
            self.apply(update)

    def apply_next(self, timeout: float) -> Commit | None:
        inbox = self._inbox
        with inbox.changed:
            inbox.changed.wait_for(lambda: inbox.updates.pending or inbox.jobs or inbox.error is not None, timeout)
        if (update := self._next_update(0)) is None or not self._history.wait_for_disk(timeout):
            return None
        self.apply(update)
        return update.entry.commit

    def _next_update(self, awaited: int, is_committed: bool = False) -> Update | None:
        """Return the next update. Waits for one while the replica is short of `awaited` and that step may come."""
        inbox, updates, replica = self._inbox, self._inbox.updates, self._replica
        while True:
            inbox.run_jobs()
            with inbox.changed:
                while updates.pending and updates.pending[0].entry.commit.step <= replica.step:
                    updates.retire(updates.pending[0])
                if updates.pending:
                    return updates.pending[0]
                if inbox.error is not None and not self._history.is_finished:
                    raise inbox.error
                target = awaited if is_committed else min(awaited, inbox.awaited_step)
                if inbox.sync.is_stale or replica.step >= target:
                    return None
                if not inbox.jobs:
                    inbox.changed.wait()

    def apply(self, update: Update) -> None:
        replica, commit = self._replica, update.entry.commit
        parts = self._history.format.partition.parts_of(commit)
        replica.before_commit()
        # Done in this thread, so that the allocator can reuse the memory of the caller's gradients.
        replica.drop_gradients()
        room = replica.strategy.make_room(self._accumulator is not None and self._accumulator.holds_work)
        leads, is_last = self._run.leads, self._run.is_last(commit.step)

        def take_step() -> None:
            try:
                replica.apply(update, parts, room, leads, is_last)
            except Exception as error:
                # The step may be half taken, so it must not be taken again.
                self._inbox.update_sync(StepFailed(commit.step, type(error)))
                raise
            self._inbox.updates.retire(update)
            self.last_commit, self._history.replica_rollbacks = commit, commit.term.rollbacks
            self._stats.count(commit)
            # A trainer finds broken weights for free from its next gradients, so only other peers check here.
            if self._accumulator is None:
                self.check_weights()
            if commit.fingerprint_seed is not None:
                self._check_fingerprint(commit.fingerprint_seed)

        self.change_state(take_step)
        self._refresh_if_drifted()

    def look_ahead(self, ahead: bool) -> None:
        """Move the model a step ahead of the replica, or back, in a run that does so."""
        replica = self._replica
        ahead = ahead and self._run.settings.looks_ahead
        if ahead != replica.strategy.is_ahead:
            replica.before_commit()
            self.change_state(lambda: replica.look_ahead(ahead))

    def _check_fingerprint(self, seed: bytes) -> None:
        fingerprint = self._replica.fingerprint(seed)
        if not all(math.isfinite(sketch[0]) for kind, sketch in fingerprint.sketches.items() if kind != FROZEN):
            self.note_broken_weights()
        elif (leader := self._link.local) is not None:
            self._runtime.loop.call_soon_threadsafe(leader.publish, fingerprint)
        else:
            self._inbox.compare(fingerprint, leaders=False)

    def _refresh_if_drifted(self) -> None:
        with self._inbox.changed:
            ends_soon = self._run.is_last(self._replica.step + _LAST_STEPS)
            if self._inbox.drift.needs_refresh and self._link.is_following and not ends_soon:
                self._inbox.update_sync(Cause.DRIFTED)

    def check_weights(self) -> None:
        """Call it in the state thread. Local weights that are not finite are replaced with the shared ones."""
        if not self._replica.has_finite_weights():
            self.note_broken_weights()
        elif self._accumulator is not None and self._replica.reset_nonfinite_weights():
            self._accumulator.discard()
            self._nonfinite_at.append(head := self._replica.head)
            if self._nonfinite_at.count(head) == MAX_NONFINITE_RETRIES:
                raise SyncError(
                    f"local steps from step {head.step} gave weights that are not finite {MAX_NONFINITE_RETRIES} "
                    "times; the run needs a lower learning rate, or this peer other hardware"
                )

    def note_broken_weights(self) -> None:
        self._inbox.update_sync(WeightsBroke(can_roll_back=self._history.state_dir is not None))
