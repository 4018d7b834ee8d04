"""A clock that stands still while the organiser has paused the run."""

import threading
import time
from collections.abc import Callable

from hivetrain.swarm import Manager


class PauseClock:
    """Speeds are measured by it, so that a pause does not make a trainer look slow. Any thread may read it."""

    def __init__(self, manager: Manager, clock: Callable[[], float] = time.perf_counter) -> None:
        self._run, self._clock = manager.run, clock
        self._lock = threading.Lock()
        self._seconds, self._read_at, self._is_paused = 0.0, clock(), False
        # These listeners are called at every order, so the clock sees each pause begin and end.
        manager.peer.access.listeners.append(lambda news: self._advance())
        self._advance()

    def now(self) -> float:
        self._advance()
        return self._seconds

    def _advance(self) -> None:
        with self._lock:
            now = self._clock()
            if not self._is_paused:
                self._seconds += now - self._read_at
            self._read_at, self._is_paused = now, self._run.is_paused
