"""Builds a peer's next micro-batches while it computes."""

import concurrent.futures
from collections import OrderedDict

from hivetrain.data.order import draw
from hivetrain.swarm.runtime import Worker
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.engine import Piece

_AHEAD = 2


def dropout_seed(peer_id: str, position: int) -> int:
    return draw(f"{peer_id}/{position}/dropout") >> 1


def build_pieces(task: LoadedTask, peer_id: str, position: int, size: int, ranks: int = 1) -> list[Piece]:
    starts = range(position, position + ranks * size, size)
    return [Piece(task.batch(peer_id, start, size), dropout_seed(peer_id, start)) for start in starts]


class Prefetcher:
    def __init__(self, task: LoadedTask, peer_id: str, ranks: int = 1) -> None:
        self._task, self._peer_id, self._ranks = task, peer_id, ranks
        self._worker = Worker("hivetrain-batches")
        self._coming: OrderedDict[tuple[int, int], concurrent.futures.Future[list[Piece]]] = OrderedDict()

    def take(self, position: int, size: int, timeout: float | None = None) -> list[Piece] | None:
        """`size` samples for each rank. None if they are not there in time, as while a shard is on its way."""
        wanted = [(position + turn * size * self._ranks, size) for turn in range(1 + _AHEAD)]
        for key in self._coming.keys() - wanted:
            self._coming.pop(key).cancel()
        for key in wanted:
            if key not in self._coming:
                self._coming[key] = self._worker.submit(build_pieces, self._task, self._peer_id, *key, self._ranks)
        if not concurrent.futures.wait([self._coming[wanted[0]]], timeout).done:
            return None
        return self._coming.pop(wanted[0]).result()

    def close(self) -> None:
        """One that is being built may be waiting for the network, so it gets only a moment."""
        building = [future for future in self._coming.values() if not future.cancel()]
        self._worker.shutdown(wait=not concurrent.futures.wait(building, timeout=1).not_done)
