"""Holds back a stop signal, so that a command stops between steps and not inside one."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

# A wrapper such as `make` or `timeout` may pass on a signal that the whole process group already got.
_ECHO_SECONDS = 1.0


class DeferredStop:
    """Inside it a stop signal only sets `requested` and calls `on_request`; its handler gets it when the block ends.

    A second Ctrl-C is not held back.
    """

    def __init__(self, on_request: Callable[[], object] = bool) -> None:
        self._on_request = on_request
        self.requested = False
        self._held: int | None = None
        self._held_since = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # A shell ignores SIGINT for its background jobs, and nohup ignores SIGHUP.
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._release()
        else:
            self._restore_handlers()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if not self.requested:
            self.requested, self._held, self._held_since = True, number, time.monotonic()
            self._on_request()
        elif number == signal.SIGINT and time.monotonic() - self._held_since > _ECHO_SECONDS:
            self._held = number
            self._release()

    def _release(self) -> None:
        self._restore_handlers()
        held, self._held = self._held, None
        if held is not None:
            signal.raise_signal(held)

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
