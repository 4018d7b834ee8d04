"""What a peer cannot do under DeepSpeed."""

import torch
from torch import nn

from hivetrain import extras
from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError


def require_usable_settings(arguments: TrainerArguments) -> None:
    if arguments.parallelism != "deepspeed":
        return
    extras.require("deepspeed", "--parallelism deepspeed")
    if arguments.compile:
        raise ConfigError("deepspeed does not run a compiled model; leave --compile out, or pass --parallelism fsdp")


def require_partitionable(model: nn.Module, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ConfigError(f"deepspeed cannot shard over {device.type}; pass --device cpu")
    for name, parameter in model.named_parameters():
        if flaw := _flaw(model.get_submodule(name.rpartition(".")[0]), parameter):
            raise ConfigError(f"deepspeed cannot shard {name}, which {flaw}; pass --parallelism ddp")


def _flaw(layer: nn.Module, parameter: torch.Tensor) -> str | None:
    if not parameter.ndim or not parameter.numel():
        return "has no rows"
    if parameter.requires_grad and parameter.dtype != torch.float32:
        return f"is trained in {str(parameter.dtype).removeprefix('torch.')}"
    if parameter.requires_grad and isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
        return "has sparse gradients"
    return None
