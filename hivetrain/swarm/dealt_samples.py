"""A trainer's side of the division of the data: the samples that it has been dealt and has yet to compute."""

import math
from typing import NamedTuple

from hivetrain.protocol.messages import Deal, HeldSamples
from hivetrain.protocol.ranges import Ranges

# A trainer asks for more samples while it still has this much work, so that it never waits for the answer.
_BATCHES_IN_HAND, _SECONDS_IN_HAND = 3, 0.3


class NextSamples(NamedTuple):
    # The indices of the next micro-batch, and of all the samples that this peer has yet to compute.
    batch: Ranges
    unfinished: Ranges
    ahead: tuple[int, int] | None


class DealtSamples:
    """The samples that the leader has dealt to this trainer. Use it only while holding the inbox's lock."""

    def __init__(self) -> None:
        # The samples yet to be computed, including the current micro-batch.
        self.unfinished = Ranges()
        # Where the later deals will probably come from.
        self.ahead: tuple[int, int] | None = None
        self._failed = Ranges()
        self._serial = self._least = self._asked = 0
        self._is_short = False

    @property
    def wanted(self) -> int:
        """How many samples to ask for. It tops up to twice the minimum, to avoid asking after every micro-batch."""
        count = len(self.unfinished)
        return 2 * self._least - count if count < self._least else 0

    @property
    def should_ask(self) -> bool:
        """Whether the leader has yet to hear that this peer wants more, or has given some up."""
        return bool(self._failed) or (self.wanted > 0 and self.wanted != self._asked)

    def expect_batches(self, size: int, seconds_a_sample: float, round_samples: float) -> None:
        by_time = min(_SECONDS_IN_HAND / seconds_a_sample, round_samples) if seconds_a_sample else 0
        self._least = size * max(_BATCHES_IN_HAND, math.ceil(by_time / size))

    def next_batch(self, size: int) -> Ranges:
        """Return `size` samples, or none while more are coming. A batch is short only if the leader has no more."""
        return self.unfinished.lowest(size) if self._is_short or len(self.unfinished) >= size else Ranges()

    def receive(self, deal: Deal) -> None:
        self.unfinished = Ranges() if deal.recalls else self.unfinished | Ranges(deal.samples)
        self._serial, self._is_short, self.ahead = deal.serial, deal.is_short, deal.ahead

    def finish(self, samples: Ranges) -> None:
        self.unfinished -= samples

    def fail(self, samples: Ranges) -> None:
        self._failed |= samples & self.unfinished
        self.finish(samples)

    def lost_leader(self) -> None:
        """The samples stay, and the next report asks the new leader to confirm them."""
        self._serial, self._is_short = 0, False

    def report(self, finished: Ranges) -> HeldSamples:
        """Build the report for the leader. `finished` are the samples that are computed, but in no statement yet."""
        failed, self._failed, self._asked = self._failed, Ranges(), self.wanted
        return HeldSamples(
            serial=self._serial,
            held=(self.unfinished | finished).spans,
            unfinished=len(self.unfinished),
            wanted=self.wanted,
            failed=failed.spans,
        )
