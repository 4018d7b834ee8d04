"""Picks the device to train on and a precision that suits it, and knows its memory."""

import resource
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from hivetrain.config.hardware import HardwareSettings
from hivetrain.devices import pick_device
from hivetrain.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_WITH_TENSOR_CORES = (7, 0)
# The CPU's allocator and Apple's raise plain RuntimeErrors.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "fp32"

    def autocast(self) -> AbstractContextManager:
        """Return the autocast context for the forward pass. Weights and gradients stay fp32 either way."""
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, _DTYPES[self.precision])

    def peak_memory(self) -> str:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        card = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else None
        return f"{host / 1e9:.2f} GB of RAM" + ("" if card is None else f" and {card / 1e9:.2f} GB on {self.device}")

    def release_memory(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).empty_cache()

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{self.device}{name} in {self.precision}"


def pick_hardware(settings: HardwareSettings, local_rank: int | None = None) -> Hardware:
    """Choose the device and precision. Under torchrun, each rank takes the GPU with its local rank's number."""
    if local_rank is not None and ":" in settings.device:
        raise ConfigError("under torchrun each rank takes its own card; drop --device, and set CUDA_VISIBLE_DEVICES")
    device = pick_device(settings.device, "--device", local_rank or 0)
    if device.type != "cuda":
        return Hardware(device, "fp32" if settings.precision == "auto" else settings.precision)
    torch.cuda.set_device(device)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings.tf32
    if settings.precision != "auto":
        return Hardware(device, settings.precision)
    # Older cards only emulate bf16, more slowly than they run fp32.
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return Hardware(device, "bf16")
    return Hardware(device, "fp16" if torch.cuda.get_device_capability(device) >= _FIRST_WITH_TENSOR_CORES else "fp32")


def is_out_of_memory(error: BaseException) -> bool:
    has_the_words = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return has_the_words or isinstance(error, torch.OutOfMemoryError | MemoryError)
