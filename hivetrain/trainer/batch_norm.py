"""Batch norm takes its statistics from the micro-batch, so that micro-batch's size matters."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def allow_single_samples(model: nn.Module) -> None:
    """Make batch norm use its running statistics for a single sample, as a run's last micro-batch may be."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.register_forward_pre_hook(_before)
            module.register_forward_hook(_after, always_call=True)


def _before(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    if module.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
        vars(module).update(training=False, _was_training=True)


def _after(module: nn.Module, inputs: object, output: object) -> None:
    module.training |= vars(module).pop("_was_training", False)
