"""Finds the layers that a model repeats, by which it is sharded and its activations are recomputed."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from hivetrain.errors import ConfigError


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the modules in the model's outermost lists, except those with no parameters or with shared ones."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in _listed(model) if {uses[id(each)] for each in block.parameters()} == {1}]


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _listed(child)


def recompute_activations(model: nn.Module) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        # The oldest transformers that we support has only the second name, which the newest deprecates.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        return enable({"use_reentrant": False})  # type: ignore[operator]
    if not (blocks := blocks_of(model)):
        raise ConfigError("this model has no list of layers to recompute; leave --gradient_checkpointing out")
    for block in blocks:
        block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    # XLM hands its layers a cache even in training, and the second pass would add to it again.
    named = {name: None if isinstance(value, Cache) else value for name, value in named.items()}
    return checkpoint(functools.partial(forward, **named), *arguments, use_reentrant=False)
