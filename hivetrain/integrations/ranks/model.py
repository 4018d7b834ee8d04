"""A model as one rank has it, under DDP or FSDP."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from hivetrain.errors import ConfigError
from hivetrain.integrations.ranks.shards import DTensorShard, FlatShard, Shard


def _is_divided(unit: Any) -> bool:
    return unit._handle is not None and unit._handle.uses_sharded_strategy


class RankModel:
    """`module` must include FSDP's wrappers. Every rank calls each method at the same time."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self._units: list[Any] = FullyShardedDataParallel.fsdp_modules(module)
        if not all(unit._use_orig_params for unit in self._units):
            raise ConfigError("a run must know the model's own parameters; give FSDP use_orig_params=True")
        self._sharded_units: list[Any] = [unit for unit in self._units if _is_divided(unit)]
        flat = [
            FlatShard(unit, n, device) for unit in self._sharded_units for n in range(len(unit._flat_param._params))
        ]
        found = {id(shard.parameter): shard for shard in flat}
        with self.in_shards():
            self.shards = [found.get(id(each)) or self._shard_of(each) for each in module.parameters()]

    def _shard_of(self, parameter: nn.Parameter) -> Shard:
        return (DTensorShard if isinstance(parameter, DTensor) else Shard)(parameter, self.device)

    @property
    def is_sharded(self) -> bool:
        """If not, rank 0's model has whole weights and the mean gradient, and so can be the peer's own."""
        return bool(self._units) or any(type(shard) is not Shard for shard in self.shards)

    @contextlib.contextmanager
    def in_shards(self) -> Iterator[None]:
        """Drop the whole weights that an evaluation has left gathered, which a write to the shards would not reach."""
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        for unit in self._sharded_units:
            # FSDP1 has gathered nothing until it has found its root, in the first forward pass.
            if unit._is_root is not None:
                unit._handle.reshard(free_unsharded_flat_param=True)
        yield

    def whole_weights(self) -> Iterator[torch.Tensor]:
        """Gather the parameters one at a time."""
        with self.in_shards():
            for shard in self.shards:
                yield shard.gather_weights()

    def zero_grad(self) -> None:
        for shard in self.shards:
            shard.parameter.grad = None

    def end_micro_batch(self) -> None:
        """Call it once the gradients have been gathered."""
        self.zero_grad()
