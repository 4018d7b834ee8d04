"""A recipe's optimizer."""

from typing import Any

import torch
from torch_optimizer import Lamb

from hivetrain.config.job import Recipe
from hivetrain.muon import Muon, is_bias_or_norm

_FUSED_DEVICES = {"cpu", "cuda", "mps"}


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
    if recipe.optimizer == "muon":
        return Muon(model, weight_decay=recipe.weight_decay, momentum=recipe.momentum, **options)
    if recipe.optimizer == "lamb":
        return Lamb(groups, clamp_value=recipe.clamp_value, debias=recipe.debias, **options)
    fused = all(parameter.device.type in _FUSED_DEVICES for parameter in model.parameters())
    return torch.optim.AdamW(groups, fused=fused, **options)


def _parameter_groups(model: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    decayed: list[torch.nn.Parameter] = []
    exempt: list[torch.nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (exempt if is_bias_or_norm(model, name, parameter) else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
