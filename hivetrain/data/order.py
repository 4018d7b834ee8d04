"""Which sample a peer takes next. It is all hashes and whole numbers, so every release and machine agrees."""

import hashlib
import math
from typing import NamedTuple

# A peer reads this many pages side by side, so that a batch is not all of one topic.
LANES = 4


def draw(key: str) -> int:
    """64 random bits. The streams of numpy's and torch's generators can change between releases."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")


class Shuffle:
    """An order of `count` things that takes no memory: each is a fixed stride on from the last."""

    def __init__(self, count: int, key: str) -> None:
        self._count, self._first, self._stride = count, draw(f"{key}/first") % count, draw(f"{key}/stride") % count
        while math.gcd(self._stride, count) != 1:
            self._stride += 1

    def __getitem__(self, turn: int) -> int:
        return (self._first + turn * self._stride) % self._count

    def turn_of(self, thing: int) -> int:
        return (thing - self._first) * pow(self._stride, -1, self._count) % self._count


class Place(NamedTuple):
    page: int
    # Names this pass over the page.
    visit: str
    turn: int
    turns: int


class Order(NamedTuple):
    """Each peer has an order of the pages of its own, and goes through all of them before it repeats one."""

    pages: int
    page_samples: int
    last_page_samples: int

    def place(self, key: str, index: int) -> Place:
        usual, last = self.page_samples, self.last_page_samples
        total = (self.pages - 1) * usual + last
        epoch, done = divmod(index, total)
        # The lanes share the epoch between them, and the first few take a sample more.
        along, lane = divmod(done, LANES)
        position = lane * (total // LANES) + min(lane, total % LANES) + along
        pages = Shuffle(self.pages, f"{key}/{epoch}")
        last_begins = pages.turn_of(self.pages - 1) * usual
        if last_begins <= position < last_begins + last:
            page, turn, turns = self.pages - 1, position - last_begins, last
        else:
            number, turn = divmod(position if position < last_begins else position - last + usual, usual)
            page, turns = pages[number], usual
        return Place(page, f"{key}/{epoch}/{page}", turn, turns)
