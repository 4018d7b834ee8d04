"""Picks the device to train on, and a precision that suits it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from hivetrain.errors import ConfigError


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    uses_bf16: bool

    def autocast(self) -> AbstractContextManager:
        """For the forward pass. Weights and gradients stay fp32 either way."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.uses_bf16 else nullcontext()

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{self.device}{name} in {'bf16' if self.uses_bf16 else 'fp32'}"


def pick_hardware(name: str) -> Hardware:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("--device mps: torch finds no Apple GPU here; leave the flag out to use what there is")
    if device.type != "cuda":
        return Hardware(device, uses_bf16=False)
    index, count = device.index or 0, torch.cuda.device_count()
    if count == 0:
        raise ConfigError(f"--device {name}: torch finds no CUDA device; install its CUDA build, or use --device cpu")
    if index >= count:
        raise ConfigError(f"--device {name}: the last CUDA device here is cuda:{count - 1}; choose one that exists")
    torch.cuda.set_device(index)
    # Older cards only emulate bf16, more slowly than they run fp32.
    return Hardware(torch.device("cuda", index), uses_bf16=torch.cuda.is_bf16_supported(including_emulation=False))
