"""The interface for spreading a model over ranks, and the plain form in which each rank holds all of it."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist
from torch import nn

from hivetrain.config.hardware import HardwareSettings
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.ranks.process_groups import Channel, ProcessGroups, among_ranks

Named = dict[str, torch.Tensor]


class Parallelism(ABC):
    """Every rank calls each method at the same time."""

    engine: Engine
    # This rank's piece of each trained parameter.
    pieces: list[torch.Tensor]
    # Whether the backward pass has already weighted and summed the ranks' gradients.
    backward_reduces: bool

    @abstractmethod
    def push(self, source: nn.Module | None, everything: bool) -> None:
        """Copy the trained weights of rank 0's `source` to the ranks, or all its tensors if `everything` is set."""

    @abstractmethod
    def collect(self, flat: torch.Tensor, channel: Channel | None) -> torch.Tensor:
        """Combine the ranks' flat gradients into one whole on rank 0. Give a channel unless this is the main thread."""


def tensors_of(model: nn.Module, everything: bool) -> Named:
    parameters = {name: each for name, each in model.named_parameters() if everything or each.requires_grad}
    return {**parameters, **dict(model.named_buffers())} if everything else {**parameters}


class DataParallel(Parallelism):
    """Plain data parallelism, with no exchange in the backward pass."""

    backward_reduces = False

    def __init__(
        self,
        groups: ProcessGroups,
        task: LoadedTask,
        source: nn.Module | None,
        hardware: Hardware,
        settings: HardwareSettings,
    ) -> None:
        model = task.architecture().train().to(hardware.device) if source is None else source
        self.engine = Engine(task, model, hardware, settings)
        self.pieces = list(tensors_of(model, everything=False).values())

    @torch.no_grad()
    def push(self, source: nn.Module | None, everything: bool) -> None:
        with among_ranks():
            for tensor in tensors_of(self.engine.model, everything).values():
                dist.broadcast(packed := tensor.detach().contiguous(), src=0)
                tensor.copy_(packed)

    def collect(self, flat: torch.Tensor, channel: Channel | None) -> torch.Tensor:
        if channel is not None:
            channel.sum_on_first(flat := flat.to("cpu", copy=True))
        else:
            with among_ranks():
                dist.reduce(flat, dst=0)
        return flat
