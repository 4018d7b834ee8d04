"""Virtual time, and an event loop for each simulated process, so that one can be suspended or killed alone."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

# Even the shortest sleep takes this long, or a loop that waits for a deadline might never reach it.
_LEAST_SECONDS = 1e-6
_MOST_EVENTS_AT_ONE_TIME = 100_000


class Clock:
    """Runs every loop's callbacks in one thread, in the order of their times and then of their scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self.ready: deque[tuple[VirtualLoop, asyncio.Handle]] = deque()
        # The loop whose callback is running.
        self.current: VirtualLoop | None = None
        self._timers: list[tuple[float, int, VirtualLoop, asyncio.Handle]] = []
        self._order = itertools.count()

    def schedule(self, when: float, loop: "VirtualLoop", handle: asyncio.Handle) -> None:
        heapq.heappush(self._timers, (max(when, self.now + _LEAST_SECONDS), next(self._order), loop, handle))

    def run(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.now, _, loop, handle = heapq.heappop(self._timers)
            self.ready.append((loop, handle))
            self.run_ready()

    def run_ready(self) -> None:
        """Run callbacks until all that are left lie in the future."""
        try:
            for _ in range(_MOST_EVENTS_AT_ONE_TIME):
                if not self.ready:
                    return
                loop, handle = self.ready.popleft()
                if loop.backlog is not None:
                    loop.backlog.append(handle)
                elif not handle.cancelled():
                    asyncio._set_running_loop(loop)
                    self.current = loop
                    handle._run()
            raise RuntimeError(f"{self.current and self.current.name} is busy for ever, and no time passes")
        finally:
            asyncio._set_running_loop(None)


class VirtualLoop(asyncio.BaseEventLoop):
    """An asyncio loop with no selector, whose callbacks the clock runs."""

    def __init__(self, name: str, clock: Clock) -> None:
        self.name, self._clock = name, clock
        super().__init__()
        # While the process is suspended or dead, this holds the callbacks that have fallen due.
        self.backlog: list[asyncio.Handle] | None = None

    def suspend(self) -> None:
        if self.backlog is None:
            self.backlog = []

    def resume(self) -> None:
        self._clock.ready.extend((self, handle) for handle in self.backlog or ())
        self.backlog = None

    def time(self) -> float:
        return self._clock.now

    def is_running(self) -> bool:
        return not self.is_closed() and self._clock.current is self

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        self._clock.ready.append((self, handle := asyncio.Handle(callback, args, self, context)))
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.TimerHandle:
        self._clock.schedule(when, self, handle := asyncio.TimerHandle(when, callback, args, self, context))
        return handle
