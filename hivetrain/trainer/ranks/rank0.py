"""Rank 0's side: it makes all the ranks look like one device to the trainer, and one source of gradients to the run."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from hivetrain.compression import CPU, Codec
from hivetrain.config.arguments import TrainerArguments
from hivetrain.replica.replica import Replica
from hivetrain.strategies.base import Gradients
from hivetrain.strategies.pieces import regroup
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.job import OWN_DATA_FILE
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Piece, Result
from hivetrain.trainer.ranks.process_groups import ProcessGroups
from hivetrain.trainer.ranks.rank import Add, Begin, Collect, Compute, Computed, Gather, Rank


class RankZero:
    """It is the replica's `GradientSource` and that source's accumulator, as well as the trainer's `Computer`."""

    def __init__(
        self,
        groups: ProcessGroups,
        task: LoadedTask,
        model: nn.Module,
        replica: Replica,
        hardware: Hardware,
        arguments: TrainerArguments,
        steps_locally: bool,
    ) -> None:
        labels = [label for label in task.files.labels if label.startswith(OWN_DATA_FILE)]
        groups.orders.tell_all(Begin(task.job, {label: task.files.path(label).read_bytes() for label in labels}))
        self._groups, self._replica, self._steps_locally = groups, replica, steps_locally
        self._rank = Rank(groups, task, model, hardware, arguments)
        self.ranks, self.engine = groups.rank_info.ranks, self._rank.parallelism.engine
        # The ranks order parameters as the model does, and the run as the optimizer does.
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        self._places = [places[id(parameter)] for parameter in replica.workings]
        self.touched = [False] * len(self._places)
        self._pushed_version: int | None = None
        self._last: Computed | None = None
        replica.gradients = self

    def backward(self, pieces: list[Piece]) -> Result | None:
        has_changed, self._pushed_version = self._pushed_version != self._replica.version, self._replica.version
        self._last = self._rank.compute(self._groups.orders.hand_out([Compute(piece, has_changed) for piece in pieces]))
        return self._last.result if self._last else None

    def take(self) -> Gradients | None:
        """Return the gradients. Unless a local step needs them here, they stay on their ranks and these are empty."""
        if self._last is None or not self._last.is_finite:
            return None
        if self._steps_locally:
            self._groups.orders.tell_all(Gather())
            gradients = self._in_the_runs_order(self._rank.gather())
        else:
            gradients = [torch.empty(0)] * len(self._places)
        had = self._last.touched
        return [gradient if had[place] else None for gradient, place in zip(gradients, self._places, strict=True)]

    def _in_the_runs_order(self, flat: torch.Tensor) -> list[torch.Tensor]:
        views = flat.split([parameter.numel() for parameter in self._parameters])
        return [views[place].view(self._parameters[place].shape) for place in self._places]

    def accumulator(self) -> "RankZero":
        return self

    def add(self, gradients: Gradients, fraction: float, first: bool) -> None:
        self._rank.add(self._groups.sums.tell_all(Add(fraction, first)))
        for index, gradient in enumerate(gradients):
            self.touched[index] = gradient is not None or (self.touched[index] and not first)

    def encode(self, codec: Codec, parts: Sequence[range]) -> Iterator[memoryview]:
        self._groups.sums.tell_all(Collect())
        vectors = [gradient.view(-1) for gradient in self._in_the_runs_order(self._rank.collect())]
        return map(codec.encode, regroup(vectors, map(len, parts), CPU))

    def spare(self) -> None:
        return None

    def dismiss(self) -> None:
        """Call it once the peer has left the run."""
        self._groups.sums.tell_all(None)
        self._groups.orders.tell_all(None)
