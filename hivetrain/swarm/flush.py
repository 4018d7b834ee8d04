"""A stopping peer's side of a flush: it asks the leader for one, and waits until it has applied it."""

import contextlib
import logging

from hivetrain.errors import HivetrainError
from hivetrain.protocol import timing
from hivetrain.protocol.flush import Flush
from hivetrain.swarm.manager import Manager
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)


class PendingFlush:
    """Creating one asks the leader for a flush. Apply commits until it `is_over`, and then leave the run."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._term = manager.run.election.term
        manager.inbox.flushed_step = None
        self._last_progress = manager.peer.runtime.run(self._ask())
        # Allow for the open round and then the flush, on the slowest supported link.
        each = manager.settings.averaging_timeout + 2 * manager.format.largest_update_bytes / timing.MIN_RATE
        self._deadline = self._last_progress + 2 * each

    async def _ask(self) -> float:
        self._manager.link.send(Flush())
        return self._manager.peer.runtime.now()

    def is_over(self) -> bool:
        return self._manager.peer.runtime.run(self._is_over())

    async def _is_over(self) -> bool:
        manager, inbox = self._manager, self._manager.inbox
        if not manager.in_sync or manager.diverged:
            return True
        if inbox.flushed_step is not None and manager.replica.step >= inbox.flushed_step:
            return True
        now = manager.peer.runtime.now()
        if inbox.awaited_step > manager.replica.step:
            self._last_progress = now
        has_leader = manager.leads or manager.link.is_following
        if manager.finished or inbox.error is not None or not has_leader or manager.run.election.term != self._term:
            return not inbox.updates.pending
        if is_late := now > min(self._deadline, self._last_progress + timing.SILENCE_SECONDS):
            logger.warning("Stopping without a last round, which did not come in time")
        return is_late


def flush_before_leaving(manager: Manager) -> None:
    """Call this before a trainer leaves. If the run stops with it, a last round takes all local progress."""
    if manager.replica.strategy.is_ahead:
        # It fails if the loop has loaded other weights, which then stay.
        with contextlib.suppress(HivetrainError):
            manager.training.look_ahead(False)
    if manager.settings.steps_locally and manager.inbox.error is None and not manager.finished:
        try:
            # A loop may have loaded its best weights before closing, and that change must not be sent as progress.
            manager.replica.before_commit()
            pending = PendingFlush(manager)
            while not pending.is_over():
                manager.apply_next(TICK_SECONDS / 10)
        except HivetrainError as error:
            manager.training.accumulator.discard()
            logger.info("Stopping without a last round: %s", error)
