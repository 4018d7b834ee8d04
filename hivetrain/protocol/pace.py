"""How fast a run goes, and where its time goes, by the leader's clock."""

from collections import Counter, deque

from hivetrain.protocol.commit import Commit, RoundTimes

# Speeds are over the steps of about this long, and over at least a few.
_RECENT_SECONDS, _FEWEST_STEPS = 60.0, 4


class Stopwatch:
    """Charges each moment between two commits to one phase."""

    def __init__(self, now: float) -> None:
        self._spent = dict.fromkeys(RoundTimes._fields, 0.0)
        self._phase, self._since = "idle", now

    def _charge(self, phase: str, now: float) -> None:
        self._spent[phase] += now - self._since
        self._since = now

    def between_rounds(self, is_idle: bool, now: float) -> None:
        self._charge(self._phase, now)
        self._phase = "idle" if is_idle else "computing"

    def planned(self, now: float) -> None:
        self._charge(self._phase, now)
        self._phase = "exchanging"

    def encoded(self, now: float) -> None:
        """Call when a contributor's statement arrives, which means that it has finished encoding."""
        if self._phase == "exchanging":
            self._charge("encoding", now)

    def lap(self, now: float) -> RoundTimes:
        self.between_rounds(False, now)
        spent, self._spent = self._spent, dict.fromkeys(RoundTimes._fields, 0.0)
        return RoundTimes(*(round(1000 * seconds) for seconds in spent.values()))


class Pace:
    """The run's speed over its recent steps, leaving out the time in which it was idle."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, dict[str, int]]] = deque()
        self._seconds = 0.0
        self._samples: Counter[str] = Counter()

    def count(self, commit: Commit) -> None:
        seconds = max(1, sum(commit.times) - commit.times.idle) / 1000 if commit.times else 0.0
        self._steps.append((seconds, samples := {share.peer: share.samples for share in commit.shares}))
        self._seconds += seconds
        self._samples.update(samples)
        while len(self._steps) > _FEWEST_STEPS and self._seconds - self._steps[0][0] > _RECENT_SECONDS:
            seconds, samples = self._steps.popleft()
            self._seconds -= seconds
            self._samples -= Counter(samples)

    @property
    def seconds_per_step(self) -> float | None:
        return self._seconds / len(self._steps) if self._seconds else None

    @property
    def samples_per_second(self) -> float | None:
        return self._samples.total() / self._seconds if self._seconds else None
