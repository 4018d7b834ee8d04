"""Keeps the buffers of a peer's ranks together, so that the peer's own model has the statistics of all its samples."""

import torch
from torch import nn

from hivetrain.replica.model_buffers import Buffers, ModelBuffers
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.ranks.process_groups import Channel


class RankBuffers:
    """Every rank calls each method at the same time. `source` is the peer's own model, which only rank 0 has."""

    def __init__(self, channel: Channel, task: LoadedTask, model: nn.Module, source: nn.Module | None) -> None:
        self._channel = channel
        self._own = ModelBuffers(task.shared_part(model))
        self._source = None if source is None else ModelBuffers(task.shared_part(source))
        self._has_baseline = False

    def broadcast(self) -> None:
        """Before a micro-batch, and after the first push: give the ranks the buffers that have changed on the peer."""
        if not self._own:
            return
        if not self._has_baseline:
            for buffers in filter(None, (self._own, self._source)):
                buffers.set_baseline(buffers.read())
            self._has_baseline = True
        if self._source is None:
            values = self._channel.hand_out()
        else:
            values = self._channel.tell_all(self._source.read(self._source.changed()))
            self._source.set_baseline(values)
        self._own.write(values)
        self._own.set_baseline(values)

    def average(self) -> None:
        """After a micro-batch: give the peer the mean of the ranks' buffers. Each rank has had as many samples."""
        if not self._own:
            return
        changes: list[Buffers] = self._channel.gather(self._own.read(self._own.changed()))
        if self._source is not None:
            indices = {index for each in changes for index in each}
            self._source.write({index: _mean([each[index] for each in changes if index in each]) for index in indices})


def _mean(values: list[torch.Tensor]) -> torch.Tensor:
    """Average floating-point buffers. Integers count or index things, so the first rank's are taken as they are."""
    first = values[0]
    if not (first.is_floating_point() or first.is_complex()):
        return first
    return torch.stack(values).mean(0, dtype=torch.complex128 if first.is_complex() else torch.float64)
