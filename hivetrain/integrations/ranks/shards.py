"""Reads and writes a parameter as a whole tensor, however the ranks have divided it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor


class Shard:
    """This rank's part of a parameter. In this base class, every rank has all of it.

    All ranks call `gather_weights` and `gather_gradient` together, and each gets the whole tensor.
    """

    def __init__(self, parameter: nn.Parameter, device: torch.device) -> None:
        self.parameter, self.device = parameter, device

    def local(self) -> torch.Tensor:
        """The values that this rank holds, not copied."""
        return self.parameter.detach()

    def has_gradient(self) -> bool:
        return self.parameter.grad is not None

    def gather_weights(self) -> torch.Tensor:
        return self.parameter

    def gather_gradient(self) -> torch.Tensor:
        # FSDP does not average the gradient of a parameter that it has been told to leave alone.
        total = self._own_gradient().to_dense().to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.div_(dist.get_world_size())

    def write(self, whole: torch.Tensor) -> None:
        self.local().copy_(self._cut(whole))

    def _own_gradient(self) -> torch.Tensor:
        gradient = self.parameter.grad
        return torch.zeros_like(self.parameter) if gradient is None else gradient.detach()

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole


class DTensorShard(Shard):
    """A parameter under FSDP2."""

    parameter: DTensor  # type: ignore[assignment]

    def local(self) -> torch.Tensor:
        return self.parameter.detach().to_local()  # type: ignore[attr-defined]

    def gather_weights(self) -> torch.Tensor:
        return self._gather(self.parameter.detach())

    def gather_gradient(self) -> torch.Tensor:
        return self._gather(self._own_gradient())

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        # An offloaded shard is on the host, where NCCL cannot reach it.
        return own.to(self.device).full_tensor()  # type: ignore[attr-defined]

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        mesh, placements = self.parameter.device_mesh, self.parameter.placements
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()


class FlatShard(Shard):
    """A parameter under FSDP1, of which a rank holds one run of consecutive values, or none."""

    def __init__(self, unit: Any, index: int, device: torch.device) -> None:
        flat = unit._flat_param
        super().__init__(flat._params[index], device)
        place = flat._shard_param_infos[index]
        self._shape, self._group = flat._shapes[index], unit.process_group
        self._span = slice(place.intra_param_start_idx, place.intra_param_end_idx + 1) if place.in_shard else slice(0)

    def gather_weights(self) -> torch.Tensor:
        return self._gather(self.parameter.detach())

    def gather_gradient(self) -> torch.Tensor:
        return self._gather(self._own_gradient())

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(self._shape, dtype=self.parameter.dtype, device=self.device)
        self._cut(whole).copy_(own)
        dist.all_reduce(whole, group=self._group)
        return whole

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.view(-1)[self._span]
