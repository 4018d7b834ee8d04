"""Tells how long it is until a given block, from the last one that was seen."""

import math
import time
from collections.abc import Callable

# A window that would be shorter than this share of a whole one runs on to the following boundary.
_SHORTEST_WINDOW = 0.25


class BlockClock:
    """One thread may call `seen` while another asks."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._last: tuple[int, float, float] | None = None

    def seen(self, block: int, block_seconds: float) -> None:
        self._last = block, self._now(), block_seconds

    def window_left(self, blocks: int, otherwise: float) -> float:
        """Seconds until a block whose number is a multiple of `blocks`. While the chain is silent, it counts on."""
        if self._last is None:
            return otherwise
        block, seen_at, block_seconds = self._last
        position = block + (self._now() - seen_at) / block_seconds
        return (math.ceil(position / blocks + _SHORTEST_WINDOW) * blocks - position) * block_seconds
