"""Builds a peer's next micro-batches while it computes."""

import concurrent.futures
import itertools
from collections.abc import Iterable

from hivetrain.data.order import draw
from hivetrain.protocol.ranges import Ranges
from hivetrain.swarm import piece_sizes
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.engine import Piece
from hivetrain.transport.runtime import Worker

_AHEAD = 2


def dropout_seed(first_index: int) -> int:
    return draw(f"{first_index}/dropout") >> 1


def build_pieces(task: LoadedTask, samples: Iterable[int], ranks: int = 1) -> list[Piece]:
    """Split samples among the ranks. A rank with none repeats one at no weight, since all must compute together."""
    indices = list(samples)
    edges = itertools.pairwise([0, *itertools.accumulate(piece_sizes(len(indices), ranks))])
    pieces = []
    for own in (indices[start:stop] for start, stop in edges):
        batch = task.batch(computed := own or indices[:1])
        pieces.append(Piece(batch, dropout_seed(computed[0]), task.padding_in(batch) if own else 0, counts=bool(own)))
    return pieces


class Prefetcher:
    def __init__(self, task: LoadedTask, ranks: int = 1) -> None:
        self.task, self._ranks = task, ranks
        self._worker = Worker("hivetrain-batches")
        self._coming: dict[Ranges, concurrent.futures.Future[list[Piece]]] = {}

    def take(self, samples: Ranges, later: Ranges, timeout: float | None = None) -> list[Piece] | None:
        """Return a piece for each rank, and prefetch from `later`. None on a timeout, as while a shard downloads."""
        wanted, later = [samples], later - samples
        while len(wanted) <= _AHEAD and len(following := later.lowest(len(samples))) == len(samples):
            wanted.append(following)
            later -= following
        for key in self._coming.keys() - wanted:
            self._coming.pop(key).cancel()
        for key in wanted:
            if key not in self._coming:
                self._coming[key] = self._worker.submit(build_pieces, self.task, key, self._ranks)
        if not concurrent.futures.wait([self._coming[samples]], timeout).done:
            return None
        return self._coming.pop(samples).result()

    def close(self) -> None:
        """Stop the worker. A batch that is being built may be waiting for the network, so wait only briefly for it."""
        building = [future for future in self._coming.values() if not future.cancel()]
        self._worker.shutdown(wait=not concurrent.futures.wait(building, timeout=1).not_done)
