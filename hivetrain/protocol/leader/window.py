"""The leader's clock for rounds that end by time."""

from collections.abc import Callable

from hivetrain.protocol.messages import Window


class Windows:
    """Tracks the current time window. If `seconds` is None, no window ever starts."""

    def __init__(self, seconds: float | None) -> None:
        self.ends_at: float | None = None
        self.seconds = seconds
        # Given `seconds`, says how long a window that starts now is. A subnet's windows end at the chain's blocks.
        self.length: Callable[[float], float] = lambda seconds: seconds

    def is_over(self, now: float) -> bool:
        return self.ends_at is not None and now >= self.ends_at

    def start(self, now: float) -> Window | None:
        """Start a window and return the message for the members, or None if no new window starts."""
        if self.seconds is None or self.ends_at is not None:
            return None
        self.ends_at = now + self.length(self.seconds)
        return self.rest(now)

    def stop(self) -> None:
        self.ends_at = None

    def rest(self, now: float) -> Window | None:
        return None if self.ends_at is None else Window(seconds=max(0.0, self.ends_at - now))
