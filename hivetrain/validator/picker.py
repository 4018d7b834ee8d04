"""Whom a validator checks next."""

import random
import threading
from collections.abc import Collection, Sequence

from hivetrain.protocol.limits import MAX_MEMBERS

# A peer that has never been picked counts as last picked this many turns before the first.
_STRANGERS_WAIT = 16


class Picker:
    """At random, favouring those that have waited longest. Nobody's chance is ever zero."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._turn = 0
        self._picked_at: dict[str, int] = {}
        self._random = random.SystemRandom()

    def pick(self, candidates: Collection[str], suspects: Collection[str] = (), odd: Collection[str] = ()) -> list[str]:
        """Pick suspects first, then peers that look odd, and always at least one other candidate."""
        with self._lock:
            return self._pick(candidates, suspects, odd)

    def _pick(self, candidates: Collection[str], suspects: Collection[str], odd: Collection[str]) -> list[str]:
        self._turn += 1
        picked = self._draw([peer for peer in candidates if peer in suspects], self._count)
        for group in (odd, candidates):
            rest = [peer for peer in candidates if peer in group and peer not in picked]
            picked += self._draw(rest, max(1, self._count - len(picked)))
        for peer in picked:
            self._picked_at.pop(peer, None)
            self._picked_at[peer] = self._turn
        while len(self._picked_at) > 4 * MAX_MEMBERS:
            del self._picked_at[next(iter(self._picked_at))]
        return picked

    def any_of(self, parts: Sequence[int]) -> int:
        return self._random.choice(parts)

    def _draw(self, peers: list[str], count: int) -> list[str]:
        def turn_in_line(peer: str) -> float:
            return self._random.expovariate(self._turn - self._picked_at.get(peer, -_STRANGERS_WAIT))

        return sorted(peers, key=turn_in_line)[:count]
