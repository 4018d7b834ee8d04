"""The leader's clock for rounds that end by time."""

from hivetrain.protocol.messages import Window


class Windows:
    """With no length, no window ever starts."""

    def __init__(self, seconds: float | None) -> None:
        self.ends_at: float | None = None
        self.seconds = seconds

    def is_over(self, now: float) -> bool:
        return self.ends_at is not None and now >= self.ends_at

    def start(self, now: float) -> Window | None:
        """Returns what to tell the members, unless one is running."""
        if self.seconds is None or self.ends_at is not None:
            return None
        self.ends_at = now + self.seconds
        return self.rest(now)

    def stop(self) -> None:
        self.ends_at = None

    def rest(self, now: float) -> Window | None:
        return None if self.ends_at is None else Window(seconds=max(0.0, self.ends_at - now))
