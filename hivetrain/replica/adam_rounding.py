"""Rounds Adam's options to values that its CPU and CUDA kernels read alike.

CUDA's fused kernel rounds each beta to fp32 before it takes `1 - beta`, and the CPU's afterwards. The CPU multiplies
the weights by the fp32 number nearest to `1 - lr * weight_decay`, and CUDA subtracts `lr * weight_decay` of them. Both
differences have the same sign at every step, so they add up. Each option is given the value that one of the two
kernels uses anyway, and so the step is still one machine's.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def rounded_options(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """What to put in place of a group's options for one step. The rate needs no rounding: every kernel does that."""
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return {}
    options: dict[str, Any] = {"betas": tuple(map(_rounded_beta, group["betas"]))}
    rate = float(group["lr"])
    if rate and (isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")):
        options["weight_decay"] = (1 - _fp32(1 - rate * float(group["weight_decay"]))) / rate
    return options


def _rounded_beta(beta: float | torch.Tensor) -> float | torch.Tensor:
    # A beta of 1 would divide by zero in the bias correction.
    return beta if isinstance(beta, torch.Tensor) or _fp32(beta) == 1 else _fp32(beta)


def _fp32(value: float) -> float:
    return float(np.float32(value))
