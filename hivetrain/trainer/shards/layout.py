"""Cuts the pieces that a strategy chooses for a round at the edges of the shards."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from hivetrain.compression import BatchCoder, Codec
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Head
from hivetrain.strategies.layout import Layout, Shape
from hivetrain.strategies.pieces import TILE, Piece
from hivetrain.trainer.shards.coder import ShardCoder, Swap
from hivetrain.trainer.shards.ownership import Ownership, value_edges


class ShardLayout(Layout):
    """Its pieces are one shard's: their positions count within its rows, and their spans within its own vector."""

    def __init__(self, settings: RunSettings, shapes: Sequence[Shape], shard: int, shards: int, swap: Swap) -> None:
        super().__init__(settings, shapes)
        self._shard, self._shards, self._swap = shard, shards, swap
        self._edges = [value_edges(shape, shards) for shape in shapes]
        self.own_total = sum(edges[shard + 1] - edges[shard] for edges in self._edges)

    def pieces(self, parent: Head, dense: bool) -> Iterator[Piece]:
        filled = 0
        for whole in super().pieces(parent, dense):
            first, end = self._edges[whole.parameter][self._shard : self._shard + 2]
            for positions, tile_rows in _cut(whole, first, end):
                own: slice | torch.Tensor
                own = (
                    slice(positions.start - first, positions.stop - first)
                    if isinstance(positions, range)
                    else positions - first
                )
                span = slice(filled, filled := filled + len(positions))
                yield replace(whole, positions=own, span=span, tile_rows=tile_rows, _positions_on={})

    def ownership(self, parent: Head, dense: bool) -> Ownership:
        """Which shard holds each value of the round's vector."""
        starts, owners, stop = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
        for whole in super().pieces(parent, dense):
            stop = whole.span.stop
            for shard, edges in enumerate(itertools.pairwise(self._edges[whole.parameter])):
                for own in _run_starts(whole, *edges):
                    starts.append(own + whole.span.start)
                    owners.append(np.full(len(own), shard))
        order = np.concatenate(starts).argsort()
        return Ownership(np.concatenate(starts)[order], np.concatenate(owners)[order], stop, self._shards)

    def coder(self, codec: Codec, parts: Sequence[range], parent: Head, dense: bool) -> BatchCoder:
        return ShardCoder(codec, parts, self.ownership(parent, dense), self._shard, self._swap)


def _cut(whole: Piece, first: int, end: int) -> Iterator[tuple[range | torch.Tensor, int]]:
    """Yield the piece's positions from `first` up to `end`, each time with the rows that they have of their tiles."""
    if isinstance(whole.positions, torch.Tensor):
        if len(own := whole.positions[(first <= whole.positions) & (whole.positions < end)]):
            yield own, TILE
    else:
        for band in _bands(whole, first, end):
            yield band, min(TILE, len(band) // whole.tiled_columns) if whole.tiled_columns else TILE


def _bands(whole: Piece, first: int, end: int) -> list[range]:
    """Clip consecutive positions, and set apart the rows at either end that do not make up whole tiles."""
    assert isinstance(whole.positions, slice)
    first, end, unit = (
        max(first, whole.positions.start),
        min(end, whole.positions.stop),
        TILE * whole.tiled_columns or 1,
    )
    inner = (edge for edge in (first + -first % unit, end - end % unit) if first < edge < end)
    return [range(*edges) for edges in itertools.pairwise(sorted({first, *inner, end}))] if first < end else []


def _run_starts(whole: Piece, first: int, end: int) -> Iterator[np.ndarray]:
    """Yield where the runs of the positions from `first` up to `end` begin, within the piece's span."""
    if isinstance(whole.positions, torch.Tensor):
        is_own = ((first <= whole.positions) & (whole.positions < end)).numpy()
        yield np.flatnonzero(np.diff(is_own, prepend=False) & is_own)
        return
    columns = whole.tiled_columns
    for band in _bands(whole, first, end):
        start = band.start - whole.positions.start
        if len(band) >= TILE * columns:
            yield np.array([start])
        else:
            # The band has the same rows of each tile across the matrix.
            row = start // columns % TILE
            yield start - row * columns + row * TILE + np.arange(columns // TILE) * TILE**2
