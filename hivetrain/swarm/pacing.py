"""Times a peer's micro-batches, for the leader's quotas and so that none is in flight when a window ends."""

from collections import deque
from typing import NamedTuple

from hivetrain.protocol import timing
from hivetrain.protocol.messages import Speed
from hivetrain.swarm.inbox import Inbox

_RECENT_BATCHES = 8
_MARGIN = 1.15
_LEAST_SECONDS_A_SAMPLE, _MOST_SECONDS_A_SAMPLE = 1e-9, 1e6


class _Timing(NamedTuple):
    seconds: float
    samples: int

    @property
    def seconds_a_sample(self) -> float:
        return self.seconds / self.samples


class Pacer:
    """Runs in the caller's thread."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._timings: deque[_Timing] = deque(maxlen=_RECENT_BATCHES)
        self._batches = 0
        # Whether the loop has set an option of the optimizer, such as the learning rate.
        self.sets_options = False
        self._started: float | None = None
        # The largest and the smallest micro-batch, if the caller sizes each to fit its quota.
        self._sizes: tuple[int, int] | None = None

    def keep_to_quotas(self, first_batch: int) -> None:
        self._publish(first_batch)

    def offer_sizes(self, largest: int, least: int) -> None:
        self._sizes = largest, least

    def start_batch(self) -> None:
        self._started = self._inbox.clock()

    @property
    def batch_seconds(self) -> float:
        """The seconds since the last `step()` returned."""
        return 0.0 if self._started is None else self._inbox.clock() - self._started

    def finish_batch(self, samples: int, seconds: float) -> None:
        latest = _Timing(seconds, samples)
        if 2 * latest.seconds_a_sample < self.seconds_a_sample():
            # The earlier timings included a warm-up, or were taken while the machine was busy.
            self._timings.clear()
        self._timings.append(latest)
        self._batches += 1
        if self._inbox.speed is not None:
            self._publish(samples)

    def _usual(self) -> list[_Timing]:
        """The recent timings without the slowest, which may include a pause to evaluate or save."""
        return sorted(self._timings, key=lambda each: each.seconds_a_sample)[: max(1, len(self._timings) - 1)]

    def seconds_a_sample(self) -> float:
        usual = self._usual()
        return sum(each.seconds for each in usual) / sum(each.samples for each in usual) if usual else 0.0

    def _publish(self, last_batch: int) -> None:
        largest, least = self._sizes or (last_batch, last_batch)
        seconds = min(max(self.seconds_a_sample(), _LEAST_SECONDS_A_SAMPLE), _MOST_SECONDS_A_SAMPLE)
        speed = Speed(batch_samples=largest, least_samples=least, seconds_a_sample=seconds, batches=self._batches)
        with self._inbox.changed:
            self._inbox.speed = speed.model_copy(update={"sets_options": True}) if self.sets_options else speed

    def seconds_to_sit_out(self) -> float:
        """How long to wait for the window's round, at most, if another micro-batch might not be done in time."""
        if (ends_at := self._inbox.window_ends) is None:
            return 0.0
        left = ends_at - self._inbox.clock()
        longest = max(each.seconds for each in self._usual())
        return 0.0 if left > _MARGIN * longest else max(0.0, left + timing.STALL_SECONDS)
