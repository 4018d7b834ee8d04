"""What every rank does with its piece of a micro-batch."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from hivetrain.strategies.gradients import MAX_GRADIENT_NORM, largest_norm
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.engine import Engine, Piece, Result
from hivetrain.trainer.ranks.buffers import RankBuffers
from hivetrain.trainer.ranks.process_groups import ProcessGroups


class Computed(NamedTuple):
    result: Result
    is_finite: bool
    # For each trained parameter, whether any rank has a gradient.
    touched: list[bool]
    # Whether any rank has had a signal to stop.
    should_stop: bool


class Rank(ABC):
    """Every rank calls each method at the same time."""

    # Whether the backward pass has already weighted and summed the ranks' gradients.
    backward_reduces: bool

    def __init__(self, groups: ProcessGroups, task: LoadedTask, engine: Engine) -> None:
        self._groups, self.engine = groups, engine
        self._buffers = RankBuffers(groups.compute, task.shared_part(engine.model))
        self.should_stop = False

    def compute(self, piece: Piece, weights_changed: bool) -> Computed | None:
        """None if any rank's memory ran out. Otherwise the ranks' gradients add up to those of the mean loss."""
        channel = self._groups.compute
        self._before_backward(weights_changed)
        self._buffers.broadcast()
        result = self.engine.backward([piece])
        self._buffers.average()
        gradients = self.engine.gradients()
        if result is None or not (result.weight or self.backward_reduces):
            gradients = [None] * len(gradients)
        present = [gradient for gradient in gradients if gradient is not None]
        is_finite = not present or largest_norm(present) < MAX_GRADIENT_NORM
        loss, weight = result or (0.0, 0.0)
        own = [result is not None, is_finite, self.should_stop, weight, weight and loss * weight]
        sums = channel.share([*own, *(gradient is not None for gradient in gradients)]).sum(0).tolist()
        fitted, finite, stopping, total, loss_sum, *touched = sums
        if fitted < channel.ranks:
            return None
        self._keep(gradients, weight and weight / total)
        # The order to add the gradients comes on another thread, and must not overtake any rank.
        channel.share([0])
        mean = Result(loss_sum / total if total else math.nan, total)
        return Computed(mean, finite == channel.ranks, list(map(bool, touched)), bool(stopping))

    @abstractmethod
    def _before_backward(self, weights_changed: bool) -> None:
        """Let go of the last gradients, and bring the model up to date."""

    @abstractmethod
    def _keep(self, gradients: list[torch.Tensor | None], share: float) -> None:
        """Keep the gradients for rank 0's next order. `share` is this rank's part of the micro-batch's weight."""

    @abstractmethod
    def target_of_orders(self) -> object:
        """Return what a rank other than the first carries out `Orders` on."""
