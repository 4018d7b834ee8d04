"""Makes every polite way of stopping a process unwind it like Ctrl-C, so that its daemon and files are closed."""

import signal
import time
from types import FrameType, TracebackType
from typing import Any, Self

# A closing terminal, or a wrapper such as `timeout`, repeats a signal that the process already has.
_ECHO_SECONDS = 1.0


class StopSignals:
    """Inside it a stop signal raises KeyboardInterrupt, which ends the block; `received` then names the signal."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        stops = [signal.SIGINT, signal.SIGTERM]
        # nohup ignores the hang-up, and means it.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            stops.append(signal.SIGHUP)
        self._previous = {stop: signal.signal(stop, self._interrupt) for stop in stops}
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        for stop, handler in self._previous.items():
            signal.signal(stop, handler)
        # Whatever its type: an interrupt in the middle of importing torch comes out as an ImportError or worse.
        return self.received is not None

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
        elif time.monotonic() - self._received_at < _ECHO_SECONDS:
            return
        raise KeyboardInterrupt
