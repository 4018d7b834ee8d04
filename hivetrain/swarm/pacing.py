"""Fits a peer's micro-batches to the round's window, so that none is in flight when it ends."""

import time
from collections import deque

from hivetrain.protocol import timing
from hivetrain.swarm.inbox import Inbox

_RECENT_BATCHES = 8
_MARGIN = 1.15


class Pacer:
    """Runs in the caller's thread."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._durations: deque[float] = deque(maxlen=_RECENT_BATCHES)
        self._started: float | None = None

    def start_batch(self) -> None:
        self._started = time.monotonic()

    @property
    def batch_seconds(self) -> float:
        """Since the last `step()` returned."""
        return 0.0 if self._started is None else time.monotonic() - self._started

    def finish_batch(self) -> None:
        self._durations.append(self.batch_seconds)

    def seconds_to_sit_out(self) -> float:
        """How long to wait for the window's round, at most, if another micro-batch might not be done in time."""
        if (ends_at := self._inbox.window_ends) is None:
            return 0.0
        left = ends_at - time.monotonic()
        # Not the longest, which may be a pause in which the caller evaluated or saved.
        usual = sorted(self._durations)[-2:][0]
        return 0.0 if left > _MARGIN * usual else max(0.0, left + timing.STALL_SECONDS)
