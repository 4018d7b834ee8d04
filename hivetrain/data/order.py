"""Which sample an index stands for. It is all hashes and whole numbers, so every release and machine agrees."""

import functools
import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Sequence

# The samples of this many shards are shuffled together, so that a batch is not all of one topic.
SHARDS_A_BLOCK = 4


def draw(key: str) -> int:
    """Hash `key` to 64 random bits. numpy's and torch's generators are avoided, since they change between releases."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")


def own_indices(name: str, position: int, size: int) -> range:
    """Return sample indices for a learner that no leader deals to, from a range that its name picks."""
    start = (draw(name) >> 8) + position
    return range(start, start + size)


def shuffled(place: int, count: int, key: str) -> int:
    """Where a random permutation of `range(count)` takes `place`. It is a Feistel network, and needs no memory."""
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ draw(f"{key}/{turn}/{right}") % (1 << bits)
        if (place := left << bits | right) < count:
            return place


class Order:
    """Each epoch takes the shards in an order of its own, a block at a time, and has each of their samples once."""

    def __init__(self, shard_samples: Sequence[int], seed: int) -> None:
        self._sizes, self._seed, self.samples = shard_samples, seed, sum(shard_samples)
        self._shards_in = functools.lru_cache(4)(self._shuffle_shards)

    def _shuffle_shards(self, epoch: int) -> tuple[list[int], list[int]]:
        """The shards in that epoch's order, and how many samples come before each."""
        shards = sorted(range(len(self._sizes)), key=lambda shard: draw(f"{self._seed}/{epoch}/shard/{shard}"))
        return shards, [0, *itertools.accumulate(self._sizes[shard] for shard in shards)]

    def _block(self, index: int) -> tuple[int, int, int]:
        """Find the block of shards that holds a sample: its epoch, and its start and stop in that epoch's order."""
        shards, before = self._shards_in(epoch := index // self.samples)
        first = (bisect_right(before, index % self.samples) - 1) // SHARDS_A_BLOCK * SHARDS_A_BLOCK
        return epoch, first, min(first + SHARDS_A_BLOCK, len(shards))

    def shards_for(self, index: int) -> list[int]:
        """Return the shards that a peer needs in order to go on from sample `index`."""
        epoch, first, stop = self._block(index)
        return self._shards_in(epoch)[0][first:stop]

    def place(self, index: int) -> tuple[int, int]:
        """Return the shard that holds sample `index`, and the sample's number in that shard."""
        epoch, first, stop = self._block(index)
        shards, before = self._shards_in(epoch)
        start, key = before[first], f"{self._seed}/{epoch}/{first}"
        place = start + shuffled(index % self.samples - start, before[stop] - start, key)
        turn = bisect_right(before, place) - 1
        return shards[turn], place - before[turn]
