"""A stopping peer's side of a flush: it asks the leader for one, and waits until it has applied it."""

import logging

from hivetrain.errors import HivetrainError
from hivetrain.protocol import timing
from hivetrain.protocol.flush import Flush
from hivetrain.swarm.manager import Manager
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)


class PendingFlush:
    """Making one sends the request. Apply commits until it `is_over`, and then leave the run."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        context = self._context = manager.context
        self._term = context.election.term
        context.inbox.flushed_step = None
        self._last_progress = context.runtime.run(self._ask())
        # Enough for a round that is open now and then the flush, on the slowest link that is waited for.
        each = context.manifest.settings.averaging_timeout + 2 * context.largest_update_bytes / timing.MIN_RATE
        self._deadline = self._last_progress + 2 * each

    async def _ask(self) -> float:
        self._manager.member_service.tell_leader(Flush())
        return self._context.runtime.now()

    def is_over(self) -> bool:
        return self._context.runtime.run(self._is_over())

    async def _is_over(self) -> bool:
        manager, context, inbox = self._manager, self._context, self._context.inbox
        if not manager.in_sync or manager.diverged:
            return True
        if inbox.flushed_step is not None and context.replica.step >= inbox.flushed_step:
            return True
        now = context.runtime.now()
        if inbox.awaited_step > context.replica.step:
            self._last_progress = now
        has_leader = context.leads or manager.member_service.control_stream.stream is not None
        if manager.finished or inbox.error is not None or not has_leader or context.election.term != self._term:
            return not inbox.pending
        if is_late := now > min(self._deadline, self._last_progress + timing.SILENCE_SECONDS):
            logger.warning("Stopping without a last round, which did not come in time")
        return is_late


def flush(manager: Manager) -> None:
    """For a trainer that is about to leave. If the run stops with it, a last round takes all local progress."""
    context = manager.context
    if context.manifest.settings.steps_locally and context.inbox.error is None and not manager.finished:
        try:
            # A loop may have loaded its best weights before it closes, and that is not progress.
            context.replica.before_commit()
            pending = PendingFlush(manager)
            while not pending.is_over():
                manager.apply_next(TICK_SECONDS / 10)
        except HivetrainError as error:
            if manager.accumulator is not None:
                manager.accumulator.discard()
            logger.info("Stopping without a last round: %s", error)
