"""One rank's rows of the model, whichever library computes with them."""

import functools
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.muon import Muon
from hivetrain.replica.weights import Weights
from hivetrain.strategies.layout import Shape
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.ranks.process_groups import ProcessGroups, RankInfo
from hivetrain.trainer.ranks.rank import Rank
from hivetrain.trainer.shards.engine import ShardedEngine
from hivetrain.trainer.shards.ownership import row_edges
from hivetrain.trainer.shards.rank_shards import RankShards
from hivetrain.trainer.shards.whole_matrices import map_over_shards


def count_shards(rank_info: RankInfo, arguments: TrainerArguments) -> int:
    shards = rank_info.ranks if arguments.parallelism != "hsdp" else arguments.shard_ranks or rank_info.local_ranks
    if rank_info.ranks % shards:
        raise ConfigError(f"{rank_info.ranks} ranks do not make groups of {shards}; choose another --shard_ranks")
    return shards


class ShardedRank(Rank):
    """Its weights are arbitrary until the run's are loaded."""

    backward_reduces = True

    def __init__(
        self, groups: ProcessGroups, task: LoadedTask, hardware: Hardware, arguments: TrainerArguments
    ) -> None:
        self._task, self.offloads = task, arguments.offload_optimizer and not arguments.offload_shards
        self.shards = RankShards(groups.state, count_shards(groups.rank_info, arguments))
        # This rank's rows of each parameter, as plain parameters by name. The optimizer and the strategy work on these.
        self.rows: dict[str, nn.Parameter] = {}
        model = _without_weights(task) if task.builds_on_meta else task.build_model(initial_weights=False)
        engine = self._shard(model, hardware, arguments)
        engine.groups = groups
        super().__init__(groups, task, engine)

    @abstractmethod
    def _shard(self, model: nn.Module, hardware: Hardware, arguments: TrainerArguments) -> ShardedEngine:
        """Shard a model whose parameters may be on the meta device, and call `_add_rows` for each in order."""

    def _add_rows(self, name: str, rows: torch.Tensor, whole_shape: Shape, trained: bool) -> None:
        own = self.rows[name] = nn.Parameter(rows, trained)
        self.shards.shapes[own] = whole_shape

    @contextmanager
    def own_rows(self) -> Iterator[nn.Module]:
        """Yield the model with `rows` in place of its parameters, to build an optimizer and a replica on."""
        model = self.engine.model
        rows = {id(sharded): self.rows[name] for name, sharded in model.named_parameters()}
        originals = [(module, dict(module._parameters)) for module in model.modules()]
        for module, parameters in originals:
            module._parameters.update({name: rows.get(id(sharded)) for name, sharded in parameters.items()})
        try:
            yield model
        finally:
            for module, parameters in originals:
                module._parameters.update(parameters)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Call it within `own_rows`."""
        if isinstance(optimizer := self._task.build_optimizer(model), Muon):
            optimizer.map_updates = functools.partial(map_over_shards, self.shards, self.engine.hardware.device)
        return optimizer

    def target_of_orders(self) -> Weights:
        with self.own_rows() as model:
            return Weights(self.build_optimizer(model), self._task.shared_part(model), None, self.offloads, self.shards)

    @torch.no_grad()
    def load_frozen(self, source: nn.Module | None) -> None:
        """Take the frozen weights and the buffers of a whole model, which only rank 0 has."""
        channel, model = self._groups.compute, self.engine.model
        frozen = {name: own for name, own in self.rows.items() if not own.requires_grad}
        wholes = {} if source is None else dict(source.named_parameters()) | dict(source.named_buffers())
        for name, own in (frozen | dict(model.named_buffers())).items():
            if source is None:
                own.copy_(channel.swap([], [0])[0].view(own.dtype).view(own.shape))
                continue
            pieces = [wholes[name]] * self.shards.count
            if name in frozen:
                pieces = list(wholes[name].tensor_split(row_edges(tuple(wholes[name].shape), len(pieces))[1:-1]))
            channel.swap([(rank, pieces[rank % len(pieces)]) for rank in range(1, channel.ranks)], [])
            own.copy_(pieces[0])

    def _before_backward(self, weights_changed: bool) -> None:
        for own in self.rows.values():
            own.grad = None

    def _keep(self, gradients: list[torch.Tensor | None], share: float) -> None:
        for own, gradient in zip((own for own in self.rows.values() if own.requires_grad), gradients, strict=True):
            own.grad = gradient
        self.engine.model.zero_grad()


def _without_weights(task: LoadedTask) -> nn.Module:
    """Build the model with its parameters on the meta device. Buffers are real, since no peer sends a cache."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return task.architecture().train()
