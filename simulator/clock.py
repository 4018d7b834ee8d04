"""Simulated time, and the processes that events happen to."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

Callback = Callable[..., None]


class Process:
    def __init__(self, name: str) -> None:
        self.name = name
        self.alive = True
        # While it is paused, the events that it has missed.
        self.backlog: list[tuple[Callback, tuple[Any, ...]]] | None = None


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Process, Callback, tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, time: float, process: Process, callback: Callback, *arguments: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), process, callback, arguments))

    def after(self, seconds: float, process: Process, callback: Callback, *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), process, callback, arguments))

    def pause(self, process: Process) -> None:
        if process.backlog is None:
            process.backlog = []

    def resume(self, process: Process) -> None:
        backlog, process.backlog = process.backlog or [], None
        for callback, arguments in backlog:
            self.after(0.0, process, callback, *arguments)

    def stop(self) -> None:
        self._events.clear()

    def run(self, after_each: Callable[[Any], None]) -> None:
        """Until `stop`. `after_each` is given the process that an event has happened to."""
        events = self._events
        while events:
            self.now, _, process, callback, arguments = heapq.heappop(events)
            if not process.alive:
                continue
            if process.backlog is None:
                callback(*arguments)
                after_each(process)
            else:
                process.backlog.append((callback, arguments))
