"""A stopping peer's side of a flush: it asks the leader for one, and waits until it has applied it."""

import logging

from hivetrain.errors import HivetrainError
from hivetrain.protocol import timing
from hivetrain.protocol.flush import Flush
from hivetrain.swarm.participant import Participant
from hivetrain.swarm.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)


class PendingFlush:
    """Making one sends the request. Apply commits until it `is_over`, and then leave the run."""

    def __init__(self, participant: Participant) -> None:
        self._participant = participant
        context = self._context = participant.context
        self._term = context.succession.term
        context.inbox.flushed_step = None
        self._last_progress = context.runtime.run(self._ask())
        # Enough for a round that is open now and then the flush, on the slowest link that is waited for.
        each = context.manifest.settings.averaging_timeout + 2 * context.largest_update_bytes / timing.MIN_RATE
        self._deadline = self._last_progress + 2 * each

    async def _ask(self) -> float:
        self._participant.membership.tell_leader(Flush())
        return self._context.runtime.now()

    def is_over(self) -> bool:
        return self._context.runtime.run(self._is_over())

    async def _is_over(self) -> bool:
        participant, context, inbox = self._participant, self._context, self._context.inbox
        if not participant.in_sync or participant.diverged:
            return True
        if inbox.flushed_step is not None and context.replica.step >= inbox.flushed_step:
            return True
        now = context.runtime.now()
        if inbox.awaited_step > context.replica.step:
            self._last_progress = now
        has_leader = context.leads or participant.membership.following.stream is not None
        if participant.finished or inbox.error is not None or not has_leader or context.succession.term != self._term:
            return not inbox.pending
        if is_late := now > min(self._deadline, self._last_progress + timing.SILENCE_SECONDS):
            logger.warning("Stopping without a last round, which did not come in time")
        return is_late


def flush(participant: Participant) -> None:
    """For a trainer that is about to leave. If the run stops with it, a last round takes all local progress."""
    context = participant.context
    if context.manifest.settings.steps_locally and context.inbox.error is None and not participant.finished:
        try:
            # A loop may have loaded its best weights before it closes, and that is not progress.
            context.replica.before_commit()
            pending = PendingFlush(participant)
            while not pending.is_over():
                participant.apply_next(TICK_SECONDS / 10)
        except HivetrainError as error:
            if participant.contributor is not None:
                participant.contributor.discard()
            logger.info("Stopping without a last round: %s", error)
