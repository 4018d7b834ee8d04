"""One rank's shards of the model, under FSDP2."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.muon import Muon
from hivetrain.replica.weights import Weights
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.blocks import blocks_of
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine, Piece, Result
from hivetrain.trainer.ranks.process_groups import ProcessGroups, RankInfo
from hivetrain.trainer.ranks.rank import Rank
from hivetrain.trainer.shards.ownership import row_edges
from hivetrain.trainer.shards.rank_shards import RankShards
from hivetrain.trainer.shards.whole_matrices import map_over_shards


def count_shards(rank_info: RankInfo, arguments: TrainerArguments) -> int:
    shards = rank_info.ranks if arguments.parallelism == "fsdp" else arguments.shard_ranks or rank_info.local_ranks
    if rank_info.ranks % shards:
        raise ConfigError(f"{rank_info.ranks} ranks do not make groups of {shards}; choose another --shard_ranks")
    return shards


class _ShardedEngine(Engine):
    groups: ProcessGroups

    def backward(self, pieces: list[Piece]) -> Result:
        """Running out of memory is fatal here, since the rank leaves the others in the middle of an exchange."""
        try:
            return self.run(*pieces)
        except RuntimeError as error:
            if not any(words in str(error) for words in ("torch.Tensor and DTensor", "storage of size 0")):
                raise
            raise ConfigError(
                "a layer was used while its weights were in shards; call the model only as model(...), "
                "use no in-place operation on a layer's output, or pass --parallelism ddp"
            ) from error

    def gradients(self) -> list[torch.Tensor | None]:
        return [gradient if gradient is None else _local(gradient) for gradient in super().gradients()]

    def _share(self, weight: torch.Tensor | float) -> float:
        mean = float(self.groups.compute.share([float(weight)]).mean())
        return float(weight) / mean if mean else 0.0

    def _everywhere(self, holds: bool) -> bool:
        return bool(self.groups.compute.share([holds]).all())


class ShardedRank(Rank):
    """Its weights are zeros until the run's are loaded."""

    backward_reduces = True

    def __init__(
        self, groups: ProcessGroups, task: LoadedTask, hardware: Hardware, arguments: TrainerArguments
    ) -> None:
        self._task, self.offloads = task, arguments.offload_optimizer and not arguments.offload_shards
        self.shards = RankShards(groups.state, count_shards(groups.rank_info, arguments))
        model = _without_weights(task) if task.builds_on_meta else task.build_model(initial_weights=False)
        engine = _ShardedEngine(task, model, hardware, arguments)
        engine.groups = groups
        _shard(model, groups.rank_info.ranks // self.shards.count, self.shards.count, hardware.device, arguments)
        if task.builds_on_meta:
            _give_memory(model, hardware.device, arguments.offload_shards)
        # FSDP pads and pins its shards when it first gathers them, which may move them.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.unshard()
                module.reshard()
        # Plain parameters that share the shards' memory, by name. The optimizer and the strategy work on these.
        self.rows: dict[str, nn.Parameter] = {}
        for name, sharded in model.named_parameters():
            own = self.rows[name] = nn.Parameter(_local(sharded), sharded.requires_grad)
            self.shards.shapes[own] = tuple(sharded.shape)
        super().__init__(groups, task, engine)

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


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _without_weights(task: LoadedTask) -> nn.Module:
    """Build the model with its parameters on the meta device. Buffers are real, since no peer sends a cache."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return task.architecture().train()


def _shard(model: nn.Module, copies: int, shards: int, device: torch.device, arguments: TrainerArguments) -> None:
    if copies == 1:
        mesh = init_device_mesh(device.type, (shards,))
    else:
        mesh = init_device_mesh(device.type, (copies, shards), mesh_dim_names=("copies", "shards"))
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if arguments.offload_shards else OffloadPolicy()
    try:
        for module in [*blocks_of(model), model]:
            fully_shard(module, mesh=mesh, offload_policy=policy)
    except (ValueError, NotImplementedError) as error:
        raise ConfigError(f"this model cannot be sharded ({error}); use --parallelism ddp") from error


@torch.no_grad()
def _give_memory(model: nn.Module, device: torch.device, offloads: bool) -> None:
    buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    model.to_empty(device="cpu" if offloads else device)
    for parameter in model.parameters():
        _local(parameter).zero_()
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))
