"""The `slices` strategy: each round averages a small random share of every tensor."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from blake3 import blake3

from hivetrain.config.registry import traits_of
from hivetrain.protocol.commit import Head
from hivetrain.strategies.base import Passes
from hivetrain.strategies.layout import Layout
from hivetrain.strategies.outer import LocalSteps
from hivetrain.strategies.pieces import Piece


class RandomSlices(LocalSteps):
    traits = traits_of("slices")
    # Each scattered value misses the cache.
    passes = Passes(add=1.8, seal=130, apply=140)

    @classmethod
    def turn_values(cls, layout: Layout) -> int:
        return sum(_slice_sizes(layout))

    @classmethod
    def pieces(cls, layout: Layout, parent: Head, dense: bool) -> Iterator[Piece]:
        return layout.between(0, layout.total) if dense else _at_random(layout, parent.hash)


def _slice_sizes(layout: Layout) -> list[int]:
    return [min(size, math.ceil(size * layout.settings.slice_fraction)) for size in layout.sizes]


def _at_random(layout: Layout, seed: bytes) -> Iterator[Piece]:
    """Cut each tensor into equal runs, and draw one position from each.

    A hash draws them, so that every release and every device gets the same positions.
    """
    randomness = blake3(seed, derive_key_context="hivetrain slices 1").digest(4 * layout.turn_values)
    draws, start = np.frombuffer(randomness, "<u4"), 0
    for index, (size, count) in enumerate(zip(layout.sizes, _slice_sizes(layout), strict=True)):
        if count:
            span, edges = slice(start, start + count), _edges(size, count)
            yield Piece(index, torch.from_numpy(edges[:-1] + draws[span] % np.diff(edges)), span)
            start += count


@functools.lru_cache(maxsize=32)
def _edges(size: int, runs: int) -> np.ndarray:
    return np.arange(runs + 1, dtype=np.int64) * size // runs
