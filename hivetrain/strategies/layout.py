"""Which of the trained values a round exchanges, in what order, and in what form."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from blake3 import blake3

from hivetrain.compression import Codec, SparseCodec, get_codec
from hivetrain.config.run import RunSettings
from hivetrain.protocol.buffer_layout import BufferLayout
from hivetrain.protocol.commit import Commit, Head
from hivetrain.protocol.manifest import TensorSpec
from hivetrain.protocol.partition import Partition

_TILE = 64
Shape = tuple[int, ...]


def codec_for(settings: RunSettings) -> Codec:
    if settings.strategy == "sparse":
        return SparseCodec(settings.top_k, settings.mean_top_k)
    return get_codec(settings.compression)


def partition_for(settings: RunSettings, shapes: Sequence[Shape], buffers: Sequence[TensorSpec] = ()) -> Partition:
    buffer_layout = BufferLayout(buffers)

    def partition(codec: Codec, values: int, whole: Partition | None) -> Partition:
        return Partition(values, codec.part_values, codec.encoded_size(values), whole, buffer_layout)

    layout = Layout(settings, shapes)
    whole = partition(codec_for(settings.in_dense_rounds), layout.total, None) if settings.flushes_densely else None
    return partition(codec_for(settings), layout.turn_values if settings.takes_turns else layout.total, whole)


def part_sizes(commit: Commit, partition: Partition, settings: RunSettings) -> list[int]:
    codec = codec_for(settings.in_dense_rounds if commit.dense else settings)
    sizes = [codec.encoded_size(len(part)) for part in partition.parts_of(commit)]
    sizes += [part.nbytes for part in partition.buffers.parts(commit.buffers)]
    return [record.size or size for record, size in zip(commit.parts, sizes, strict=True)]


@dataclass(frozen=True)
class Piece:
    """Some of one parameter's values, and where they lie in the round's vector."""

    parameter: int
    # In row-major order. None stands for the whole of a matrix, tile by tile.
    positions: slice | torch.Tensor | None
    span: slice

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """1-D. It may share the tensor's memory."""
        return _tiles(tensor).reshape(-1) if self.positions is None else tensor.reshape(-1)[self.positions]

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if self.positions is None:
            tiles = _tiles(tensor)
            tiles.copy_(values.view(tiles.shape))
            return
        flat = tensor.contiguous().view(-1)
        flat[self.positions] = values
        if not tensor.is_contiguous():
            tensor.copy_(flat.view(tensor.shape))


def _tiles(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.unflatten(1, (-1, _TILE)).unflatten(0, (-1, _TILE)).transpose(1, 2)


class Layout:
    def __init__(self, settings: RunSettings, shapes: Sequence[Shape]) -> None:
        self._settings = settings
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        self.total = sum(self._sizes)
        self._slice_sizes = [min(size, math.ceil(size * settings.slice_fraction)) for size in self._sizes]
        # The values in a round that is not dense.
        self.turn_values = (
            sum(self._slice_sizes) if settings.strategy == "slices" else -(-self.total // settings.fragments)
        )

    def pieces(self, parent: Head, dense: bool) -> Iterator[Piece]:
        """For the step after `parent`. A last fragment may leave the end of the vector unused."""
        if self._settings.strategy == "sparse":
            return self._in_tiles()
        if dense or not self._settings.takes_turns:
            return self._between(0, self.total)
        if self._settings.strategy == "slices":
            return self._at_random(parent.hash)
        start = parent.step % self._settings.fragments * self.turn_values
        return self._between(start, start + self.turn_values)

    def _between(self, start: int, stop: int) -> Iterator[Piece]:
        for index, (first, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(self._sizes)])):
            if (low := max(start, first)) < (high := min(stop, end)):
                yield Piece(index, slice(low - first, high - first), slice(low - start, high - start))

    def _in_tiles(self) -> Iterator[Piece]:
        """The matrices that divide into tiles come first, so that each tile is one of the codec's chunks."""
        tiled = [len(shape) == 2 and all(side and side % _TILE == 0 for side in shape) for shape in self._shapes]
        start = 0
        for index in sorted(range(len(tiled)), key=lambda index: not tiled[index]):
            yield Piece(index, None if tiled[index] else slice(None), slice(start, start + self._sizes[index]))
            start += self._sizes[index]

    def _at_random(self, seed: bytes) -> Iterator[Piece]:
        """One position from each of a tensor's equal runs. A hash draws them, so every release and device agrees."""
        randomness = blake3(seed, derive_key_context="hivetrain slices 1").digest(4 * self.turn_values)
        draws, start = np.frombuffer(randomness, "<u4"), 0
        for index, (size, count) in enumerate(zip(self._sizes, self._slice_sizes, strict=True)):
            if count:
                span, edges = slice(start, start + count), _edges(size, count)
                yield Piece(index, torch.from_numpy(edges[:-1] + draws[span] % np.diff(edges)), span)
                start += count


@functools.lru_cache(maxsize=32)
def _edges(size: int, runs: int) -> np.ndarray:
    return np.arange(runs + 1, dtype=np.int64) * size // runs
