"""Puts a module under a DeepSpeed engine that computes gradients, and never steps."""

from typing import Any

import torch
from torch import nn

from hivetrain.trainer.zero.loading import import_deepspeed

# DeepSpeed's own buckets have 500M values, which would be all the gradients of many a model.
_LARGEST_BUCKET, _FEWEST_BUCKETS = 50_000_000, 16


def initialize(module: nn.Module, device: torch.device, stage: int, offload: bool) -> Any:
    """Return the engine, for a module that is on the CPU. Under stage 3, `offload` keeps the partitions there."""
    deepspeed = import_deepspeed(device)
    deepspeed.init_distributed()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    config = _config(stage, offload, sum(parameter.numel() for parameter in trained))
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    if stage == 3:
        # This moves one parameter at a time, where the engine would first move the whole model to the card.
        deepspeed.zero.Init(module=module, config_dict_or_path=config)
        for layer in module.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(layer, name, buffer.to(device))
    # ZeRO learns from an optimizer which gradients to partition. This one never steps, so it has no state.
    return deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(trained), config=config)[0]


def _config(stage: int, offload: bool, trained_values: int) -> dict[str, Any]:
    """DeepSpeed sees an fp32 model. Autocast, the loss scale, accumulation and clipping are those of any peer."""
    bucket = min(_LARGEST_BUCKET, trained_values // _FEWEST_BUCKETS + 1)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket}
    if stage == 3:
        # By default, up to a billion values stay gathered from the forward pass to the backward one.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": bucket}
        if offload:
            # DeepSpeed offloads the gradients only along with its optimizer.
            zero |= {key: {"device": "cpu", "pin_memory": True} for key in ("offload_param", "offload_optimizer")}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero,
        # Its own CPU optimizer would be compiled.
        "zero_force_ds_cpu_optimizer": False,
    }
