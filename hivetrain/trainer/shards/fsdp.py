"""One rank's shards of the model, under FSDP2."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.trainer.blocks import blocks_of
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Piece, Result
from hivetrain.trainer.shards.engine import ShardedEngine
from hivetrain.trainer.shards.rank import ShardedRank


class _FsdpEngine(ShardedEngine):
    def backward(self, pieces: list[Piece]) -> Result:
        try:
            return super().backward(pieces)
        except RuntimeError as error:
            if not any(words in str(error) for words in ("torch.Tensor and DTensor", "storage of size 0")):
                raise
            raise ConfigError(
                "a layer was used while its weights were in shards; call the model only as model(...), "
                "use no in-place operation on a layer's output, or pass --parallelism ddp"
            ) from error

    def gradients(self) -> list[torch.Tensor | None]:
        return [gradient if gradient is None else _local(gradient) for gradient in super().gradients()]


class FsdpRank(ShardedRank):
    """Its rows share the memory of FSDP's shards."""

    def _shard(self, model: nn.Module, hardware: Hardware, arguments: TrainerArguments) -> ShardedEngine:
        engine, shards = _FsdpEngine(self._task, model, hardware, arguments), self.shards
        _fully_shard(model, shards.channel.ranks // shards.count, shards.count, hardware.device, arguments)
        if self._task.builds_on_meta:
            _give_memory(model, hardware.device, arguments.offload_shards)
        # FSDP pads and pins its shards when it first gathers them, which may move them.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.unshard()
                module.reshard()
        for name, sharded in model.named_parameters():
            self._add_rows(name, _local(sharded), tuple(sharded.shape), sharded.requires_grad)
        return engine


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _fully_shard(model: nn.Module, copies: int, shards: int, device: torch.device, arguments: TrainerArguments) -> None:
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
