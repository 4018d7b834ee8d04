"""How fast each trainer goes now, by the leader's clock."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from hivetrain.protocol.commit import Commit

# A trainer prints its own speed over about this long too, so that the two figures agree.
SPEED_SECONDS = 10.0
_FEWEST_STEPS = 4


class _Step(NamedTuple):
    number: int
    seconds: float
    samples: dict[str, int]


class Speeds:
    """Committed samples a second over the last steps, without the time in which the run was idle."""

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque()
        self._seconds = 0.0
        # The first step that each trainer has contributed to since it last joined.
        self._first_steps: dict[str, int] = {}

    def count(self, commit: Commit, trainers: Iterable[str]) -> None:
        """Add a step. `trainers` are the peers now in sync, and any other is measured afresh if it comes back."""
        if commit.times is None:
            return
        seconds = max(1, sum(commit.times) - commit.times.idle) / 1000
        self._steps.append(step := _Step(commit.step, seconds, {share.peer: share.samples for share in commit.shares}))
        self._seconds += seconds
        while len(self._steps) > _FEWEST_STEPS and self._seconds - self._steps[0].seconds >= SPEED_SECONDS:
            self._seconds -= self._steps.popleft().seconds
        stayed = {peer: self._first_steps[peer] for peer in trainers if peer in self._first_steps}
        self._first_steps = dict.fromkeys(step.samples, commit.step) | stayed

    @property
    def seconds_per_step(self) -> float | None:
        return self._seconds / len(self._steps) if self._steps else None

    def speed_of(self, peer: str) -> float:
        """Return the peer's samples per second, over only the steps that it was present for."""
        if (first := self._first_steps.get(peer)) is None:
            return 0.0
        # The peer came part way through its first step, so that step counts only until there is a better measure.
        return self._speed_since(first + 1, peer) or self._speed_since(first, peer)

    def _speed_since(self, first: int, peer: str) -> float:
        steps = [step for step in self._steps if step.number >= first]
        samples = sum(step.samples.get(peer, 0) for step in steps)
        return samples / sum(step.seconds for step in steps) if samples else 0.0
