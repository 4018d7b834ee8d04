"""What every rank does on an order, and the loop in which all but the first wait for them."""

import atexit
import logging
import math
import os
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from hivetrain.config.arguments import TrainerArguments
from hivetrain.data.files import OwnFiles
from hivetrain.errors import NetworkError
from hivetrain.strategies.gradients import MAX_GRADIENT_NORM, GradientAccumulator, largest_norm
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.job import Job
from hivetrain.tasks.loading import make_task
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Piece, Result
from hivetrain.trainer.ranks.buffers import RankBuffers
from hivetrain.trainer.ranks.ddp import DataParallel, Parallelism
from hivetrain.trainer.ranks.process_groups import ProcessGroups

logger = logging.getLogger(__name__)


class Begin(NamedTuple):
    job: Job
    # The files of a user's own task by label, which another node may not have.
    files: dict[str, bytes]


class Compute(NamedTuple):
    piece: Piece
    weights_changed: bool


class Gather(NamedTuple):
    """An order to gather the last micro-batch's gradients on rank 0, for a local step."""


class Add(NamedTuple):
    fraction: float
    first: bool


class Collect(NamedTuple):
    """An order to collect the round's mean gradient on rank 0."""


class Computed(NamedTuple):
    result: Result
    is_finite: bool
    # For each trained parameter, whether any rank has a gradient.
    touched: list[bool]


class Rank:
    """Carries out orders on one rank. `source` is the peer's own model, which only rank 0 has."""

    def __init__(
        self,
        groups: ProcessGroups,
        task: LoadedTask,
        source: nn.Module | None,
        hardware: Hardware,
        arguments: TrainerArguments,
    ) -> None:
        self._groups, self._source = groups, source
        self.parallelism: Parallelism
        if arguments.parallelism == "ddp":
            self.parallelism = DataParallel(groups, task, source, hardware, arguments)
        else:
            from hivetrain.trainer.ranks.fsdp import FullySharded

            self.parallelism = FullySharded(groups, task, hardware, arguments)
        self._buffers = RankBuffers(groups.orders, task, self.parallelism.engine.model, source)
        self._mean = GradientAccumulator(self.parallelism.pieces)
        self._gradients: list[torch.Tensor | None] = []
        self._has_weights = False
        # The order to add comes on another thread, and may overtake the end of the micro-batch.
        self._computing = threading.Lock()

    def compute(self, order: Compute) -> Computed | None:
        """None if any rank's memory ran out. Otherwise the ranks' gradients add up to those of the mean loss."""
        with self._computing:
            return self._compute(order)

    def _compute(self, order: Compute) -> Computed | None:
        parallelism, self._gradients = self.parallelism, []
        if order.weights_changed:
            parallelism.push(self._source, everything=not self._has_weights)
            self._has_weights = True
        self._buffers.broadcast()
        result = parallelism.engine.backward([order.piece])
        self._buffers.average()
        gradients = parallelism.engine.gradients()
        if result is None or not (result.weight or parallelism.backward_reduces):
            gradients = [None] * len(gradients)
        present = [gradient for gradient in gradients if gradient is not None]
        is_finite = not present or largest_norm(present) < MAX_GRADIENT_NORM
        loss, weight = result or (0.0, 0.0)
        own = [result is not None, is_finite, weight, weight and loss * weight, *(g is not None for g in gradients)]
        fitted, finite, total, loss_sum, *touched = self._groups.orders.share(own).sum(0).tolist()
        if fitted < self._groups.rank_info.ranks:
            return None
        if present and not parallelism.backward_reduces:
            torch._foreach_mul_(present, weight / total)
        self._gradients = gradients
        mean = Result(loss_sum / total if total else math.nan, total)
        return Computed(mean, finite == self._groups.rank_info.ranks, [bool(count) for count in touched])

    def gather(self) -> torch.Tensor:
        self._take_gradients(Add(1.0, first=True))
        return self.parallelism.collect(self._mean.flat, None)

    def add(self, order: Add) -> None:
        with self._computing:
            self._take_gradients(order)
        # A barrier, so that no rank begins the next micro-batch before all have added this one.
        self._groups.sums.share([0])

    def _take_gradients(self, order: Add) -> None:
        self._mean.add(self._gradients, order.fraction, order.first)
        self._gradients = []

    def collect(self) -> torch.Tensor:
        return self.parallelism.collect(self._mean.flat, self._groups.sums)


def follow_orders(groups: ProcessGroups, hardware: Hardware, arguments: TrainerArguments) -> None:
    """Carry out rank 0's orders until it hands out None."""
    if (begin := groups.orders.hand_out()) is None:
        return
    with tempfile.TemporaryDirectory(prefix="hivetrain-") as folder:
        files = OwnFiles(Path(folder))
        while begin.files:
            label, content = begin.files.popitem()
            files.keep(os.path.basename(label), content, "".join(Path(label).suffixes))
        rank = Rank(groups, make_task(begin.job, files, arguments.task), None, hardware, arguments)
        summing = threading.Thread(target=_keep_sums, args=(groups, rank), name="hivetrain-sums", daemon=True)
        summing.start()
        # After an error or a signal that thread is still inside gloo, where a normal exit would abort the process.
        atexit.register(lambda: summing.is_alive() and os._exit(1))
        while (order := groups.orders.hand_out()) is not None:
            if isinstance(order, Compute):
                rank.compute(order)
            else:
                rank.gather()
        summing.join()
    logger.info("Rank %d used at most %s", groups.rank_info.rank, hardware.peak_memory())


def _keep_sums(groups: ProcessGroups, rank: Rank) -> None:
    try:
        while (order := groups.sums.hand_out()) is not None:
            if isinstance(order, Add):
                rank.add(order)
            else:
                rank.collect()
    except NetworkError:
        pass  # the main thread finds out too, and says so
    except Exception:
        logger.exception("Rank %d cannot keep its sum of gradients", groups.rank_info.rank)
        # The other ranks would wait for ever, and the main thread is blocked where nothing can interrupt it.
        os._exit(1)
