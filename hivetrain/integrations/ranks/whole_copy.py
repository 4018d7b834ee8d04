"""Rank 0's copy of a sharded model's weights, in the host's memory, which the peer steps."""

from collections.abc import Mapping

import torch
from torch import nn

from hivetrain.errors import ConfigError


def copy_structure(module: nn.Module, parameters: Mapping[int, nn.Parameter]) -> nn.Module:
    """Return a module that cannot compute, with `module`'s own buffers and with `parameters`, by the id of its own."""
    copy = nn.Module()
    # The dictionary itself is shared, since a forward pass may assign a new tensor to a buffer.
    copy._buffers, copy._non_persistent_buffers_set = module._buffers, module._non_persistent_buffers_set
    copy._parameters.update({name: parameters.get(id(each)) for name, each in module._parameters.items()})
    copy._modules.update({name: copy_structure(child, parameters) for name, child in module.named_children()})
    return copy


def move_optimizer(optimizer: torch.optim.Optimizer, parameters: Mapping[int, nn.Parameter]) -> None:
    """Make the optimizer step `parameters` in place of the shards, whose ids are the keys."""
    name = type(optimizer).__name__
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ConfigError(f"a step hook of {name} cannot reach a sharded model, since rank 0 steps a copy; use DDP")
    if type(optimizer).__module__.startswith(("deepspeed.", "apex.")) and name.startswith("Fused"):
        raise ConfigError(f"{name} needs a GPU, and a sharded model is stepped on the CPU; use a torch optimizer")
    if any(optimizer.state.values()):
        raise ConfigError(
            f"{name} already has a state, which cannot be gathered from the shards; "
            "make a new optimizer, of a kind that has none before its first step, or use DDP"
        )
    for group in optimizer.param_groups:
        if any(id(each) not in parameters for each in group["params"]):
            raise ConfigError(f"{name} holds a tensor that is not a parameter of the sharded model; make it from those")
        group["params"] = [parameters[id(each)] for each in group["params"]]
