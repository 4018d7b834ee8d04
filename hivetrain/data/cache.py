"""A folder of fetched data that stays within a budget."""

import contextlib
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from hivetrain.errors import HivetrainError

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5.0
_FETCHES_AT_ONCE = 4


class Cache:
    """The least recently used file goes first. The two newest stay whatever their size, since they may be in use."""

    def __init__(self, folder: Path, budget: float, suffix: str) -> None:
        self.folder = folder
        self.closed = threading.Event()
        self._budget = budget
        found = {path: path.stat() for path in folder.glob(f"*{suffix}")}
        oldest_first = sorted(found, key=lambda path: found[path].st_mtime_ns)
        self._sizes = OrderedDict((path, found[path].st_size) for path in oldest_first)
        self._total = sum(self._sizes.values())
        self._changed = threading.Condition()
        self._filling: set[Path] = set()
        self._threads: list[threading.Thread] = []

    def get(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Return a file's path, after `fill` has made sure that it is whole. `fill` never runs twice at once for a
        name.
        """
        path = self.folder / name
        with self._changed:
            self._changed.wait_for(lambda: path not in self._filling)
            self._filling.add(path)
            self._total -= self._sizes.pop(path, 0)
        try:
            fill(path)
            os.utime(path)
        finally:
            with self._changed:
                self._filling.remove(path)
                self._changed.notify_all()
                with contextlib.suppress(FileNotFoundError):
                    self._sizes[path] = path.stat().st_size
                    self._total += self._sizes[path]
                while self._total > self._budget and len(self._sizes) > 2:
                    oldest, size = self._sizes.popitem(last=False)
                    oldest.unlink(missing_ok=True)
                    self._total -= size
        return path

    def in_background(self, fetch: Callable[[], object]) -> None:
        """Prefetch something that will be wanted soon. A failure is ignored, since the real fetch will meet it
        again.
        """

        def work() -> None:
            try:
                fetch()
            except HivetrainError as error:
                logger.debug("Cannot fetch ahead: %s", error)

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < _FETCHES_AT_ONCE and not self.closed.is_set():
            self._threads.append(threading.Thread(target=work, name="hivetrain-data", daemon=True))
            self._threads[-1].start()

    def close(self) -> None:
        self.closed.set()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS / len(self._threads))
