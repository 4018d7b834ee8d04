"""Which shard holds each value of a vector. A shard keeps its values end to end, in the vector's order."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from hivetrain.strategies.layout import Shape

_NOBODY = -1


def row_edges(shape: Shape, shards: int) -> list[int]:
    """Each shard's first row, and then the end, as FSDP2 cuts a tensor. The last shards may get fewer rows, or none."""
    each = -(-shape[0] // shards)
    return [min(shard * each, shape[0]) for shard in range(shards + 1)]


def value_edges(shape: Shape, shards: int) -> list[int]:
    return [row * math.prod(shape[1:]) for row in row_edges(shape, shards)]


class Ownership:
    """The vector is cut into runs that each have one owner. Values from `stop` on are padding, and have none."""

    def __init__(self, starts: ArrayLike, owners: ArrayLike, stop: int, shards: int) -> None:
        self._starts = np.append(starts, stop).astype(np.int64)
        self._owners = np.append(owners, _NOBODY).astype(np.int64)
        # Both have a row for each shard and a column for each run.
        self._owns = self._owners == np.arange(shards)[:, None]
        self._held_before = np.pad(np.cumsum(self._owns[:, :-1] * np.diff(self._starts), axis=1), ((0, 0), (1, 0)))

    @classmethod
    def of_rows(cls, shape: Shape, shards: int) -> "Ownership":
        *starts, stop = value_edges(shape, shards)
        return cls(starts, range(shards), stop, shards)

    def _runs_at(self, positions: ArrayLike) -> np.ndarray:
        return np.searchsorted(self._starts, np.asarray(positions), side="right") - 1

    def held_before(self, positions: ArrayLike) -> np.ndarray:
        """Return how many values each shard holds before each position, with a row for each shard."""
        runs = self._runs_at(positions)
        return np.asarray(self._held_before[:, runs] + self._owns[:, runs] * (positions - self._starts[runs]))

    def edges_of(self, parts: Sequence[range]) -> np.ndarray:
        """Return where each of the consecutive parts begins among each shard's values, and then where the last ends."""
        return self.held_before([*(part.start for part in parts), parts[-1].stop])

    def own_positions(self, shard: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of the positions are the shard's, and where those lie among its values."""
        is_own = self._owns[shard, runs := self._runs_at(positions)]
        runs = runs[is_own]
        return is_own, self._held_before[shard, runs] + positions[is_own] - self._starts[runs]

    def spans_of(self, shard: int, own: range) -> Iterator[range]:
        """Yield where some of a shard's values lie in the vector."""
        before = self._held_before[shard]
        for run in np.flatnonzero(self._owns[shard, :-1] & (before[:-1] < own.stop) & (before[1:] > own.start)):
            shift = int(self._starts[run] - before[run])
            yield range(max(own.start, before[run]) + shift, min(own.stop, before[run + 1]) + shift)

    def _runs_in(self, span: range) -> Iterator[tuple[int, int]]:
        """Yield the owner and the length of each run, cut to the span."""
        first, last = self._runs_at([span.start, span.stop - 1])
        lengths = np.diff([span.start, *self._starts[first + 1 : last + 1], span.stop])
        return (run for run in zip(self._owners[first : last + 1].tolist(), lengths.tolist(), strict=True) if run[1])

    def join(self, span: range, held: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Put a span together from what each shard holds of it. `held` has a vector for at least one shard."""
        rest, pieces = dict(held), []
        for owner, length in self._runs_in(span):
            if owner == _NOBODY:
                pieces.append(next(iter(held.values())).new_zeros(length))
            else:
                pieces.append(rest[owner][:length])
                rest[owner] = rest[owner][length:]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def pick(self, shard: int, span: range, values: torch.Tensor, out: torch.Tensor) -> None:
        """Fill `out` with those of a span's values that the shard holds."""
        owners, lengths = zip(*self._runs_in(span), strict=True)
        torch.cat([run for owner, run in zip(owners, values.split(lengths), strict=True) if owner == shard], out=out)
