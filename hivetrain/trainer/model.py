"""A trainer's model, with its replica and what computes on it."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Computer, Engine
from hivetrain.trainer.ranks.ddp import DataParallelRank, RankGradients
from hivetrain.trainer.ranks.process_groups import ProcessGroups
from hivetrain.trainer.ranks.rank0 import RankZero, start_ranks
from hivetrain.trainer.sharding import sharded_rank_class
from hivetrain.trainer.shards.model import ShardedModel


class TrainerModel(Protocol):
    """The model on one device, on every rank, or in shards."""

    # What this process computes with.
    module: nn.Module

    @property
    def replica(self) -> Replica: ...

    @property
    def computer(self) -> Computer: ...

    def read_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return a state for the replica's `load_checkpoint`."""

    def whole(self) -> nn.Module:
        """Return a model with all the weights, to save."""

    def close(self) -> None:
        """Let the other ranks go. Call it once the peer has left the run."""


def build_model(
    groups: ProcessGroups | None,
    task: LoadedTask,
    hardware: Hardware,
    arguments: TrainerArguments,
    run: Callable[[], RunSettings],
) -> TrainerModel:
    """`run` gives the run's settings, which the organiser may change."""
    if groups is not None:
        task.require_ranks(arguments.parallelism)
    if groups is None or arguments.parallelism == "ddp":
        return WholeModel(groups, task, hardware, arguments, run)
    kind = sharded_rank_class(arguments.parallelism)
    return ShardedModel(kind, groups, task, hardware, arguments, lambda: Ends.of(run()))


class WholeModel:
    def __init__(
        self,
        groups: ProcessGroups | None,
        task: LoadedTask,
        hardware: Hardware,
        arguments: TrainerArguments,
        run: Callable[[], RunSettings],
    ) -> None:
        model = self.module = nn.Module.to(task.build_model(initial_weights=False), hardware.device)
        optimizer = task.build_optimizer(model)
        scheduler = task.build_scheduler(optimizer, lambda: Ends.of(run()))
        replica = self.replica = Replica(optimizer, task.shared_part(model), scheduler, arguments.offload_optimizer)
        self.computer: Computer
        if groups is None:
            self.computer = self.engine = Engine(task, model, hardware, arguments)
        else:
            start_ranks(groups, task)
            rank = DataParallelRank(groups, task, model, hardware, arguments)
            self.computer, self.engine = RankZero(groups, rank, lambda: replica.version), rank.engine
            replica.gradients = RankGradients(rank, self.computer, replica.workings, run().steps_locally)

    def read_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return load_contents(checkpoint, self.module)

    def whole(self) -> nn.Module:
        return self.module

    def close(self) -> None:
        if isinstance(self.computer, RankZero):
            self.computer.dismiss()
