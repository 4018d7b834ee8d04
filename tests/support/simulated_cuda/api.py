"""Replaces the functions of `torch.cuda` that would ask NVIDIA's driver. The card is one of the Ampere generation."""

import contextlib
import ctypes
import os
import types

import torch

from tests.support.simulated_cuda import LIBRARY_VARIABLE

CARD = torch.device("cuda", 0)

_library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
for _counter in ("memory_capacity", "memory_allocated", "max_memory_allocated", "launches", "host_waits"):
    getattr(_library, _counter).restype = ctypes.c_int64
_PROPERTIES = types.SimpleNamespace(
    name="simulated", major=8, minor=0, total_memory=_library.memory_capacity(), multi_processor_count=1
)


def counts():
    """How many operations the card has been given, and how often the host has waited for it."""
    return _library.launches(), _library.host_waits()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, CARD, priority=priority)


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, CARD, **options)


@contextlib.contextmanager
def stream(chosen):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(before if chosen is None else chosen)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _always(answer):
    return lambda *_, **__: answer


vars(torch.cuda).update(
    _lazy_init=_always(None),
    is_available=_always(True),
    device_count=_always(1),
    current_device=_always(0),
    set_device=_always(None),
    _exchange_device=_always(0),
    _maybe_exchange_device=_always(0),
    get_device_properties=_always(_PROPERTIES),
    is_bf16_supported=_always(True),
    # Streams.
    Stream=Stream,
    Event=Event,
    stream=stream,
    current_stream=torch.accelerator.current_stream,
    default_stream=_always(torch.Stream(stream_id=0, device_index=0, device_type=1)),
    set_stream=torch.accelerator.set_stream,
    synchronize=lambda device=None: torch.accelerator.synchronize(),
    is_current_stream_capturing=_always(False),
    # Memory.
    memory_allocated=lambda device=None: _library.memory_allocated(),
    max_memory_allocated=lambda device=None: _library.max_memory_allocated(),
    reset_peak_memory_stats=lambda device=None: _library.reset_peak_memory(),
    mem_get_info=lambda device=None: (_PROPERTIES.total_memory - _library.memory_allocated(), _PROPERTIES.total_memory),
    empty_cache=_always(None),
    # The card draws from the CPU's generator.
    manual_seed=torch.default_generator.manual_seed,
    manual_seed_all=torch.default_generator.manual_seed,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)


def _copy_storage(storage, device, non_blocking=False):
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device, copy=True).untyped_storage()


# For `copy.deepcopy` and `torch.load`. Torch's own would go straight to NVIDIA's allocator.
torch.UntypedStorage.clone = lambda storage: _copy_storage(storage, storage.device)
torch.UntypedStorage.to = _copy_storage

# peft imports bitsandbytes, which looks this up as it loads. None of its kernels runs on this card.
torch._C._cuda_getCurrentRawStream = _always(0)
