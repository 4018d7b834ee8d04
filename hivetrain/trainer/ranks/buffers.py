"""Keeps the buffers of a peer's ranks together, so that the peer's own model has the statistics of all its samples."""

import torch
from torch import nn

from hivetrain.replica.model_buffers import Buffers, ModelBuffers
from hivetrain.trainer.ranks.process_groups import Channel


class RankBuffers:
    """Every rank calls each method at the same time. Rank 0's model is the peer's own."""

    def __init__(self, channel: Channel, model: nn.Module | None) -> None:
        self._channel = channel
        self._own = ModelBuffers(model)
        # The buffers that any rank's last forward pass has written to. None until the first.
        self._written: set[int] | None = None

    def broadcast(self) -> None:
        """Before a micro-batch: give the ranks the buffers that have changed on the peer since the last one began."""
        if not self._own:
            return
        if self._channel.rank:
            self._own.write(values := self._channel.hand_out())
        else:
            indices = None if self._written is None else sorted({*self._written, *self._own.changed()})
            values = self._channel.tell_all(self._own.read(indices))
        self._own.set_baseline(values)

    def average(self) -> None:
        """After a micro-batch: give the peer the mean of the ranks' buffers. Each rank has had as many samples."""
        if not self._own:
            return
        changes: list[Buffers] = self._channel.gather(self._own.read(self._own.changed()))
        if not self._channel.rank:
            indices = self._written = {index for each in changes for index in each}
            self._own.write({index: _mean([each[index] for each in changes if index in each]) for index in indices})


def _mean(values: list[torch.Tensor]) -> torch.Tensor:
    """Average floating-point buffers. Integers count or index things, so the first rank's are taken as they are."""
    first = values[0]
    if not (first.is_floating_point() or first.is_complex()):
        return first
    return torch.stack(values).mean(0, dtype=torch.complex128 if first.is_complex() else torch.float64)
