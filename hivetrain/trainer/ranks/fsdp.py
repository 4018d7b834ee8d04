"""A model in shards, under FSDP2. Its only whole copy, and the optimizer, are in the host memory of rank 0."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.blocks import blocks_of
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine, Piece, Result
from hivetrain.trainer.ranks.ddp import Parallelism, tensors_of
from hivetrain.trainer.ranks.process_groups import Channel, ProcessGroups, RankInfo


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
        mean = float(self.groups.orders.share([float(weight)]).mean())
        return float(weight) / mean if mean else 0.0

    def _everywhere(self, holds: bool) -> bool:
        return bool(self.groups.orders.share([holds]).all())


class FullySharded(Parallelism):
    backward_reduces = True

    def __init__(
        self, groups: ProcessGroups, task: LoadedTask, hardware: Hardware, arguments: TrainerArguments
    ) -> None:
        self._groups, self._shards = groups, count_shards(groups.rank_info, arguments)
        with torch.device("meta") if task.builds_on_meta else nullcontext():
            model = task.architecture().train()
        self._shapes = [parameter.shape for parameter in tensors_of(model, everything=False).values()]
        engine = self.engine = _ShardedEngine(task, model, hardware, arguments)
        engine.groups = groups
        self._shard(model, hardware.device, arguments.offload_shards)
        if task.builds_on_meta:
            _give_memory(model, hardware.device, arguments.offload_shards)
        self.pieces = [_local(parameter) for parameter in tensors_of(model, everything=False).values()]

    def _shard(self, model: nn.Module, device: torch.device, offloads: bool) -> None:
        copies = self._groups.rank_info.ranks // self._shards
        if copies == 1:
            mesh = init_device_mesh(device.type, (self._shards,))
        else:
            mesh = init_device_mesh(device.type, (copies, self._shards), mesh_dim_names=("copies", "shards"))
        policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloads else OffloadPolicy()
        try:
            for module in [*blocks_of(model), model]:
                fully_shard(module, mesh=mesh, offload_policy=policy)
        except (ValueError, NotImplementedError) as error:
            raise ConfigError(f"this model cannot be sharded ({error}); use --parallelism ddp") from error

    def _rows(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        """Return a rank's rows of a tensor, as FSDP2 cuts it: the last ranks may get fewer rows, or none."""
        rows = -(-len(whole) // self._shards)
        return whole[rank % self._shards * rows :][:rows]

    @torch.no_grad()
    def push(self, source: nn.Module | None, everything: bool) -> None:
        channel, wholes = self._groups.orders, {} if source is None else tensors_of(source, everything)
        for name, tensor in tensors_of(self.engine.model, everything).items():
            own = _local(tensor)
            if source is None:
                own.copy_(channel.receive(own.shape, own.dtype, 0))
                continue
            whole, ranks = wholes[name], range(self._groups.rank_info.ranks)
            first, *others = (self._rows(whole, rank) if isinstance(tensor, DTensor) else whole for rank in ranks)
            own.copy_(first)
            for rank, piece in enumerate(others, 1):
                channel.send(piece, rank)

    def collect(self, flat: torch.Tensor, channel: Channel | None) -> torch.Tensor:
        """Collect from the first group of ranks only, since the backward pass has averaged the groups."""
        channel = channel or self._groups.orders
        if rank := self._groups.rank_info.rank:
            if rank < self._shards:
                channel.send(flat, 0)
            return flat
        sizes = [shape.numel() for shape in self._shapes]
        result = torch.empty(sum(sizes))
        wholes = [view.view(shape) for view, shape in zip(result.split(sizes), self._shapes, strict=True)]
        for rank in range(self._shards):
            places = [self._rows(whole, rank) for whole in wholes]
            counts = [place.numel() for place in places]
            values = channel.receive([sum(counts)], flat.dtype, rank) if rank else flat
            for place, piece in zip(places, values.split(counts), strict=True):
                place.copy_(piece.view_as(place))
        return result


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def _give_memory(model: nn.Module, device: torch.device, offloads: bool) -> None:
    model.to_empty(device="cpu" if offloads else device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
