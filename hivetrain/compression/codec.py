"""What every codec promises."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from hivetrain.compression.memory import allocate, to_device, to_host
from hivetrain.errors import ProtocolError

# Far above any real gradient, and low enough that its square, which optimizers keep, is finite in fp32.
MAX_MAGNITUDE = 1e16


class Codec(ABC):
    """Turns fp32 values into bytes and back. One instance serves any number of threads.

    A payload is a writable byte view, aligned to 8 bytes. Pass a peer's payload to `check` before anything else.
    """

    part_values: int
    """The values in a full part, which encodes to at most `MAX_PART_BYTES`."""

    @abstractmethod
    def encoded_size(self, count: int) -> int:
        """The bytes in a payload of `count` values."""

    @torch.inference_mode()
    def encode(self, values: torch.Tensor) -> memoryview:
        """Encode 1-D contiguous fp32 on its device. Non-finite or huge values give a payload that fails `check`."""
        encoded = allocate(self.encoded_size(values.numel()), values.device)
        self._encode(values, encoded)
        return to_host(encoded)

    @torch.inference_mode()
    def check(self, payload: memoryview, count: int) -> None:
        """Raise `ProtocolError` unless the payload holds `count` values, all finite and within `MAX_MAGNITUDE`."""
        size = self.encoded_size(count)
        if payload.nbytes != size:
            raise ProtocolError(f"A part of {count} values has {payload.nbytes} bytes, and must have {size}.")
        if count and not self._is_in_range(to_device(payload, "cpu"), count):
            raise ProtocolError(f"A part holds values that are non-finite or out of range ({MAX_MAGNITUDE:g} at most).")

    @torch.inference_mode()
    def decode(self, payload: memoryview, out: torch.Tensor) -> None:
        """Fill 1-D fp32 `out`, with the same bits on every device."""
        self._decode(to_device(payload, out.device), out)

    @torch.inference_mode()
    def mean(self, payloads: Sequence[memoryview], weights: Sequence[float], count: int) -> memoryview:
        """Encode the weighted mean of checked payloads. The result passes `check`, whatever they hold."""
        if len(payloads) == 1:
            return payloads[0]
        total = sum(weights)
        if len(weights) != len(payloads) or not 0 < total < math.inf or min(weights) < 0:
            raise ValueError(f"Each payload needs a finite weight of 0 or more, and one above 0; got {weights}.")
        encoded = allocate(self.encoded_size(count), "cpu")
        inputs = [to_device(payload, "cpu") for payload in payloads]
        self._mean(inputs, [weight / total for weight in weights], count, encoded)
        return to_host(encoded)

    # Below, a payload is a uint8 tensor on the device that does the work.

    @abstractmethod
    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None: ...

    @abstractmethod
    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool: ...

    @abstractmethod
    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None: ...

    @abstractmethod
    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None: ...


def all_within(values: torch.Tensor, low: float, high: float) -> bool:
    """False if any value is NaN."""
    least, most = torch.aminmax(values)
    return low <= least.item() and most.item() <= high
