"""A recipe's optimizer and learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from torch_optimizer import Lamb

from hivetrain.config.job import Recipe

_FUSED_DEVICES = {"cpu", "cuda", "mps"}

# A function is asked at each step, since a restarted coordinator can change the answer.
MaxSteps = int | None | Callable[[], int | None]


def build_optimizer(model: torch.nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    groups = _parameter_groups(model, recipe.weight_decay)
    if recipe.optimizer == "sgd":
        # Not fused: that kernel fails when a parameter gets its first gradient later than the others.
        return torch.optim.SGD(groups, lr=recipe.learning_rate, momentum=recipe.momentum)
    options: dict[str, Any] = {
        "lr": recipe.learning_rate,
        "betas": (recipe.adam_beta1, recipe.adam_beta2),
        "eps": recipe.adam_epsilon,
    }
    if recipe.optimizer == "lamb":
        return Lamb(groups, clamp_value=recipe.clamp_value, debias=recipe.debias, **options)
    fused = all(parameter.device.type in _FUSED_DEVICES for parameter in model.parameters())
    return torch.optim.AdamW(groups, fused=fused, **options)


def build_scheduler(optimizer: torch.optim.Optimizer, recipe: Recipe, max_steps: MaxSteps) -> LambdaLR:
    """Linear warm-up, then cosine decay until `max_steps`, if there is one."""

    # A function stays out of the scheduler's state, so a checkpoint does not bring back an older max_steps.
    def factor(steps_done: int) -> float:
        if steps_done < recipe.warmup_steps:
            return (steps_done + 1) / recipe.warmup_steps
        if (last := max_steps() if callable(max_steps) else max_steps) is None:
            return 1.0
        progress = min(1.0, (steps_done - recipe.warmup_steps) / max(1, last - recipe.warmup_steps))
        return recipe.min_lr_ratio + (1 - recipe.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)


def _parameter_groups(model: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    decayed: list[torch.nn.Parameter] = []
    exempt: list[torch.nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner = model.get_submodule(name.rpartition(".")[0])
            is_bias_or_norm = parameter.ndim < 2 or name.endswith("bias") or type(owner).__name__.endswith("Norm")
            (exempt if is_bias_or_norm else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
