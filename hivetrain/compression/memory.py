"""The codecs' working memory, and the moves of encoded bytes between a device and the host."""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

MAX_PART_BYTES = 2**20
# A slice stays in the cache between the passes over it, and is long enough to hide the cost of each call into torch.
SLICE_VALUES = 2**19
# An accelerator takes this many values at once, because there each launch and each wait for the host is the cost.
BATCH_VALUES = 2**25
CPU = torch.device("cpu")

# Scratch and payload memory are reused, because faulting in fresh pages costs more than the arithmetic done on them.
_thread = threading.local()
_spare_buffers: deque[mmap.mmap] = deque(maxlen=128)


def slice_length(values: int, device: torch.device) -> int:
    """How many values to work on at once. An accelerator takes them all."""
    return SLICE_VALUES if device.type == "cpu" else max(values, SLICE_VALUES)


def scratch_like(tensor: torch.Tensor, slot: int = 0) -> torch.Tensor:
    """Uninitialised fp32 in the shape of a slice, valid until this thread asks for the same slot (0 or 1) again."""
    if not tensor.is_cpu:
        return torch.empty_like(tensor, dtype=torch.float32)
    if not hasattr(_thread, "slots"):
        _thread.slots = torch.empty(2, SLICE_VALUES, dtype=torch.float32, device="cpu").unbind()
    return _thread.slots[slot].as_strided(tensor.shape, (*tensor.shape[1:], 1))


def allocate(size: int, device: torch.device | str) -> torch.Tensor:
    """Uninitialised bytes for a payload. A large one's memory is used again once nothing views it any more."""
    if torch.device(device).type != "cpu" or not MAX_PART_BYTES // 16 < size <= MAX_PART_BYTES:
        return torch.empty(size, dtype=torch.uint8, device=device)
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        # It is mapped, so that only the pages in use take memory, and no thread's heap is left with holes.
        buffer = mmap.mmap(-1, MAX_PART_BYTES, flags=mmap.MAP_PRIVATE)
    lease = np.frombuffer(buffer, dtype=np.uint8, count=size)
    weakref.finalize(lease, _spare_buffers.append, buffer)
    return torch.from_numpy(lease)


def to_host(encoded: torch.Tensor) -> memoryview:
    """View a uint8 tensor's bytes, once they are on the host. The view keeps them alive."""
    if encoded.is_cuda:
        # A blocking copy waits for the current stream only. Torch pools the pinned buffers.
        encoded = torch.empty_like(encoded, device="cpu", pin_memory=True).copy_(encoded)
    return encoded.cpu().numpy().data


def moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values.to(device)`, through pinned memory between the host and a CUDA card. The host waits only to receive."""
    if {values.device.type, device.type} != {"cpu", "cuda"} or not values.numel():
        return values.to(device)
    staged = torch.empty(values.shape, dtype=values.dtype, device=CPU, pin_memory=True).copy_(values)
    return staged.to(device, non_blocking=True)


def arrays_on_host(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    """Bring one device's tensors to the host, with a single wait."""
    copies = [tensor.to(CPU, non_blocking=tensor.is_cuda) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]


def to_device(payload: memoryview, device: torch.device | str) -> torch.Tensor:
    """The payload as a uint8 tensor, which on the CPU shares its memory."""
    if payload.nbytes and torch.device(device).type == "cpu":
        return torch.from_numpy(np.frombuffer(payload, dtype=np.uint8))
    return joined_on_device([payload], device)


def joined_on_device(pieces: Sequence[memoryview], device: torch.device | str) -> torch.Tensor:
    """Copy the pieces end to end to a device, in one transfer that the host does not wait for."""
    is_cuda = torch.device(device).type == "cuda"
    # Torch holds its own pinned buffer until the transfer ends, but would not hold a payload.
    staged = torch.empty(sum(piece.nbytes for piece in pieces), dtype=torch.uint8, device=CPU, pin_memory=is_cuda)
    np.concatenate([np.frombuffer(piece, dtype=np.uint8) for piece in pieces], out=staged.numpy())
    return staged.to(device, non_blocking=is_cuda)


def joined_on_host(pieces: Sequence[memoryview]) -> memoryview:
    """Copy the pieces end to end into a new payload."""
    joined = allocate(sum(piece.nbytes for piece in pieces), CPU).numpy()
    np.concatenate([np.frombuffer(piece, dtype=np.uint8) for piece in pieces], out=joined)
    return joined.data
