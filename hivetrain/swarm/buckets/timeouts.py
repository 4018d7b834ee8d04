"""How long to wait for a bucket, and how long to leave it alone once it has failed."""

from dataclasses import dataclass

from hivetrain.protocol import timing

_LONGEST_BACKOFF_SECONDS = 120.0
_TIMES_THE_USUAL = 4
_FORGETTING = 0.9


@dataclass
class RetryBackoff:
    """A pause before the next try, which doubles with each failure in a row."""

    until: float = 0.0
    seconds: float = 0.0

    def failed(self, now: float) -> None:
        if now >= self.until:
            self.seconds = min(2 * self.seconds or 1.0, _LONGEST_BACKOFF_SECONDS)
            self.until = now + self.seconds

    def worked(self) -> None:
        self.seconds = 0.0


@dataclass
class BucketTimeout:
    """A timeout of a few times the slowest recent transfer, since a round waits only so long for a straggler."""

    seconds: float = 0.0
    size: int = 0

    def took(self, seconds: float, size: int) -> None:
        self.seconds, self.size = max(seconds, _FORGETTING * self.seconds), max(size, int(_FORGETTING * self.size))

    def forget(self) -> None:
        self.seconds, self.size = 0.0, 0

    def limit(self, size: int, ceiling: float) -> float:
        if not self.size:
            return ceiling
        return min(ceiling, max(timing.STALL_SECONDS, _TIMES_THE_USUAL * self.seconds * max(1, size / self.size)))


def background_timeout(size: int) -> float:
    """The timeout for a transfer that no round waits for. It allows for the slowest supported link."""
    return 2 * timing.GRACE_SECONDS + size / timing.MIN_RATE
