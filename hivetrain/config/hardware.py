"""How a peer uses its own machine. No setting here concerns the other peers."""

import re
from typing import Literal

from pydantic import Field, field_validator

from hivetrain.config.base import Settings, quote


def check_device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", value.lower()):
        raise ValueError(f"{quote(value)} is not a device; use auto, cpu, mps, cuda or cuda:N")
    return value.lower()


class DeviceSettings(Settings):
    device: str = Field(default="auto", description="Where to train: auto, cpu, mps, cuda or cuda:N.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        default="auto", description="Of the forward pass; auto is bf16 or fp16 on a CUDA card that is faster with it."
    )
    tf32: bool = Field(default=True, description="Let a CUDA card multiply fp32 matrices in TF32.")

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        return check_device(value)


class FollowerSettings(Settings):
    """For a peer that keeps a task's model in step without training it."""

    replica_device: str = Field(
        default="cpu", description="Where to keep and step the run's model, and to reduce: cpu, cuda or cuda:N."
    )

    @field_validator("replica_device")
    @classmethod
    def _check_replica_device(cls, value: str) -> str:
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", value.lower()):
            raise ValueError(f"{quote(value)} will not do; use cpu, cuda or cuda:N")
        return value.lower()


class HardwareSettings(DeviceSettings):
    gradient_checkpointing: bool = Field(default=False, description="Recompute activations, to save memory.")
    compile: bool = Field(default=False, description="Run the model through torch.compile.")
    offload_optimizer: bool = Field(default=False, description="Keep the optimizer and its state on the CPU.")
    find_batch_size: bool | None = Field(
        default=None, description="Look for the fastest micro-batch that fits; by default on CUDA, if none is given."
    )


class RankSettings(Settings):
    """For a peer that torchrun starts."""

    parallelism: Literal["ddp", "fsdp", "hsdp", "deepspeed"] = Field(
        default="ddp",
        description="A whole model on each rank, shards over all ranks, shards within each node, or ZeRO.",
    )
    shard_ranks: int | None = Field(
        default=None, gt=0, description="hsdp: the ranks that share one copy of the model; by default, a node's."
    )
    zero_stage: int = Field(
        default=3, ge=2, le=3, description="deepspeed: 2 shards the gradients and the optimizer, and 3 the weights too."
    )
    offload_shards: bool = Field(
        default=False, description="Unless under ddp, keep the shards on the CPU between uses."
    )
