"""Turns a device's name into a device that is there."""

import torch

from hivetrain.errors import ConfigError

# Two threads on one Apple GPU can kill the process: see PyTorch's issue 197805.
SINGLE_THREADED_DEVICES = {"mps"}


def pick_device(name: str, flag: str, usual_index: int = 0) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError(f"{flag} mps: torch finds no Apple GPU here; leave the flag out to use what there is")
    if device.type != "cuda":
        return device
    index, count = usual_index if device.index is None else device.index, torch.cuda.device_count()
    if count == 0:
        raise ConfigError(f"{flag} {name}: torch finds no CUDA device; install its CUDA build, or use {flag} cpu")
    if index >= count:
        raise ConfigError(f"{flag} cuda:{index}: the last CUDA device here is cuda:{count - 1}; choose one that exists")
    return torch.device("cuda", index)
