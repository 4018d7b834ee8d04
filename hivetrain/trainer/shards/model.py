"""Rank 0's side of a sharded model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.config.arguments import TrainerArguments
from hivetrain.replica.model_buffers import persistent_buffers
from hivetrain.replica.stored_tensors import copy_into
from hivetrain.strategies.base import Gradients
from hivetrain.strategies.gradients import OwnGradients
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.ranks.process_groups import ProcessGroups
from hivetrain.trainer.ranks.rank0 import RankZero, start_ranks
from hivetrain.trainer.shards.rank import ShardedRank
from hivetrain.trainer.shards.replica import ShardedReplica


class ShardedModel:
    """A `TrainerModel`. It builds a whole model, on the host, only to read or write the files of one."""

    def __init__(
        self,
        kind: type[ShardedRank],
        groups: ProcessGroups,
        task: LoadedTask,
        hardware: Hardware,
        arguments: TrainerArguments,
        ends: Callable[[], Ends],
    ) -> None:
        self.replica: ShardedReplica
        start_ranks(groups, task)
        self._task, self._rank = task, kind(groups, task, hardware, arguments)
        self.computer = RankZero(groups, self._rank, lambda: self.replica.version)
        self.module = self._rank.engine.model
        with self._rank.own_rows() as model:
            optimizer, shared = self._rank.build_optimizer(model), task.shared_part(model)
            scheduler = task.build_scheduler(optimizer, ends)
            self.replica = ShardedReplica(
                optimizer, shared, scheduler, self._rank.offloads, self._rank.shards, self.computer.orders
            )
        self.replica.gradients = _ShardGradients(self.replica, self.computer)
        if shared is None:
            # An adapter's base is not in the run's state.
            self.computer.call_with(ShardedRank.load_frozen, task.build_model(initial_weights=False))

    def _as_the_replica_lists(self, whole: nn.Module) -> list[torch.Tensor]:
        by_rows = {self._rank.rows[name]: parameter.detach() for name, parameter in whole.named_parameters()}
        return [by_rows[parameter.working] for parameter in self.replica.parameters]  # type: ignore[index]

    def read_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        state = load_contents(checkpoint, whole := self._task.build_model(initial_weights=False))
        _copy_buffers(self.module, whole)
        return state | {"weights": self._as_the_replica_lists(whole)}

    def whole(self) -> nn.Module:
        whole = self._task.build_model(initial_weights=False)
        for target, source in zip(self._as_the_replica_lists(whole), self.replica.model_weights(), strict=True):
            copy_into(target, source)
        _copy_buffers(whole, self.module)
        return whole

    def close(self) -> None:
        self.computer.dismiss()


def _copy_buffers(target: nn.Module, source: nn.Module) -> None:
    for name, buffer in persistent_buffers(source).items():
        copy_into(target.get_buffer(name), buffer)


class _ShardGradients(OwnGradients):
    def __init__(self, replica: ShardedReplica, computer: RankZero) -> None:
        super().__init__(replica.workings)
        self._computer = computer

    def take(self) -> Gradients | None:
        """Return rank 0's own, if every rank's are finite."""
        return [parameter.grad for parameter in self._parameters] if self._computer.has_gradients else None
