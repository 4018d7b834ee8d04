"""Plain data parallelism: each rank has the whole model, and rank 0 the optimizer. No backward pass exchanges."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from hivetrain.compression import CPU, BatchCoder
from hivetrain.config.hardware import HardwareSettings
from hivetrain.strategies.base import Gradients
from hivetrain.strategies.gradients import GradientAccumulator
from hivetrain.strategies.pieces import regroup
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.ranks.process_groups import ProcessGroups, among_ranks
from hivetrain.trainer.ranks.rank import Rank
from hivetrain.trainer.ranks.rank0 import RankZero


class DataParallelRank(Rank):
    backward_reduces = False

    def __init__(
        self, groups: ProcessGroups, task: LoadedTask, model: nn.Module, hardware: Hardware, settings: HardwareSettings
    ) -> None:
        super().__init__(groups, task, Engine(task, model, hardware, settings))
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._mean = GradientAccumulator(self.trained)
        self._gradients: Gradients = []
        self._has_weights = False

    def target_of_orders(self) -> "DataParallelRank":
        return self

    @torch.no_grad()
    def _before_backward(self, weights_changed: bool) -> None:
        self._gradients, model = [], self.engine.model
        if weights_changed:
            with among_ranks():
                for tensor in self.trained if self._has_weights else [*model.parameters(), *model.buffers()]:
                    dist.broadcast(packed := tensor.detach().contiguous(), src=0)
                    tensor.copy_(packed)
            self._has_weights = True

    def _keep(self, gradients: list[torch.Tensor | None], share: float) -> None:
        if present := [gradient for gradient in gradients if gradient is not None]:
            torch._foreach_mul_(present, share)
        self._gradients = gradients

    def add(self, fraction: float, first: bool) -> None:
        self._mean.add(self._gradients, fraction, first)
        self._gradients = []

    def sum_last_batch(self, _: None) -> torch.Tensor:
        """Add up the last micro-batch's gradients on rank 0's device, for a local step."""
        self.add(1.0, first=True)
        with among_ranks():
            dist.reduce(self._mean.flat, dst=0)
        return self._mean.flat

    def sum_round(self) -> torch.Tensor:
        """Add up the round's mean gradients on rank 0's host. The ranks may be computing meanwhile."""
        self._groups.state.sum_on_first(flat := self._mean.flat.to("cpu", copy=True))
        return flat


class RankGradients:
    """The replica's `GradientSource`, and that source's accumulator, for gradients that are spread over the ranks."""

    def __init__(
        self, rank: DataParallelRank, rank0: RankZero, workings: list[torch.Tensor], steps_locally: bool
    ) -> None:
        self._rank, self._rank0, self._steps_locally = rank, rank0, steps_locally
        # The ranks order parameters as the model does, and the run as the optimizer does.
        places = {id(parameter): place for place, parameter in enumerate(rank.trained)}
        self._places = [places[id(parameter)] for parameter in workings]
        self.touched = [False] * len(self._places)

    def take(self) -> Gradients | None:
        """Return the gradients. Unless a local step needs them here, they stay on their ranks and these are empty."""
        if (last := self._rank0.last) is None or not last.is_finite:
            return None
        if self._steps_locally:
            gradients = self._in_the_runs_order(self._rank0.call_with(DataParallelRank.sum_last_batch, None))
        else:
            gradients = [torch.empty(0)] * len(self._places)
        return [each if last.touched[place] else None for each, place in zip(gradients, self._places, strict=True)]

    def _in_the_runs_order(self, flat: torch.Tensor) -> list[torch.Tensor]:
        views = flat.split([parameter.numel() for parameter in self._rank.trained])
        return [views[place].view(self._rank.trained[place].shape) for place in self._places]

    def accumulator(self, on_host: bool) -> "RankGradients":
        return self

    def add(self, gradients: Gradients, fraction: float, first: bool) -> None:
        self._rank0.orders.call(DataParallelRank.add, self._rank, fraction, first)
        for index, gradient in enumerate(gradients):
            self.touched[index] = gradient is not None or (self.touched[index] and not first)

    def encode(self, coder: BatchCoder) -> Iterator[memoryview]:
        flat = self._rank0.orders.call(DataParallelRank.sum_round, self._rank)
        vectors = [gradient.view(-1) for gradient in self._in_the_runs_order(flat)]
        return map(coder.codec.encode, regroup(vectors, map(len, coder.parts), CPU))

    def spare(self) -> None:
        return None
