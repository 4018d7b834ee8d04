"""Imports DeepSpeed so that it needs no compiler."""

import importlib
import os
import warnings
from types import ModuleType

import torch

from hivetrain import extras


def import_deepspeed(device: torch.device) -> ModuleType:
    """Call it before `deepspeed.initialize` or `deepspeed.init_distributed`."""
    extras.require("deepspeed", "ZeRO")
    # Left to itself, DeepSpeed takes any card that it finds, and warns if there is none.
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    # This op speeds up inference on CPUs, and takes minutes to compile. Even asking about it runs the compiler.
    # The module is found by name, since the attribute `deepspeed.comm.torch` is torch itself.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    # DeepSpeed calls two collectives by their old names, and torch would say so after every step.
    warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    return deepspeed
