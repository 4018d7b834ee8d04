"""Cuts a shard into numbered samples, which between them hold each of its tokens once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from hivetrain.data.shards import Shard


class Samples(ABC):
    """A shard's samples, each of at most `length` tokens."""

    count: int
    # The number of documents that are truncated, and the tokens that they lose.
    cut_samples = cut_tokens = 0
    # The number of records that give no sample, and of stored values that do not count as a sample's tokens.
    left_out = other_values = 0

    @abstractmethod
    def __getitem__(self, number: int) -> np.ndarray: ...


class Windows(Samples):
    """Fixed-length windows over the documents laid end to end, with `separator` between them."""

    def __init__(self, shard: Shard, length: int, separator: Sequence[int]) -> None:
        self._shard, self._length, self._separator = shard, length, np.array(separator, np.int64)
        self._starts = np.union1d(shard.starts, [0])
        # Where each document's separator would begin if they were written out.
        self._places = self._starts + (np.arange(len(self._starts)) - 1) * len(separator)
        self._size = shard.size + (len(self._starts) - 1) * len(separator)
        # A last window of one token would have nothing to predict.
        self.count = max(0, -(-(self._size - 1) // length))

    def __getitem__(self, number: int) -> np.ndarray:
        start, stop, added = number * self._length, (number + 1) * self._length, len(self._separator)
        if not added:
            return self._shard.read(start, stop)
        places = np.arange(start, min(stop, self._size))
        documents = np.searchsorted(self._places, places, "right") - 1
        offsets = places - self._places[documents] - added
        stored = self._starts[documents] + offsets.clip(0)
        tokens = self._shard.read(stored[0], stored[-1] + 1)[stored - stored[0]]
        return np.where(offsets < 0, self._separator[offsets.clip(max=-1)], tokens)


class Documents(Samples):
    """One sample for each document, truncated to `length`."""

    def __init__(self, shard: Shard, length: int, spare: int) -> None:
        """`spare` is the number of closing special tokens, whose loss does not count as truncation."""
        self._shard, self._length, self.count = shard, length, len(shard.starts)
        self._sizes = np.diff(shard.starts, append=shard.size)
        excess = (self._sizes - length - spare).clip(0)
        continued = int(shard.starts[0]) if self.count else shard.size
        self.cut_samples, self.cut_tokens = int(np.count_nonzero(excess)), int(excess.sum()) + continued

    def __getitem__(self, number: int) -> np.ndarray:
        start = self._shard.starts[number]
        return self._shard.read(start, start + min(self._length, self._sizes[number]))


class Passages(Samples):
    """Each document cut into equal pieces of at most `length` tokens."""

    def __init__(self, shard: Shard, length: int) -> None:
        self._shard, self._starts = shard, np.union1d(shard.starts, [0])
        self._sizes = np.diff(self._starts, append=shard.size)
        self._before = np.r_[0, np.cumsum(-(-self._sizes // length))]
        self.count = int(self._before[-1])

    def __getitem__(self, number: int) -> np.ndarray:
        document = np.searchsorted(self._before, number, "right") - 1
        first, stop = self._before[document : document + 2]
        start, end = self._sizes[document] * (number - first + np.arange(2)) // (stop - first) + self._starts[document]
        return self._shard.read(start, end)
