"""What every codec promises."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

from hivetrain.errors import ProtocolError

# Far above any real gradient, and low enough that its square, which optimizers keep, is finite in fp32.
MAX_MAGNITUDE = 1e16
# Times the smallest fp16 code, this is still a normal fp32 number. Some devices flush anything smaller to zero.
MIN_SCALE = 2.0**-102


class Codec(ABC):
    """Turns fp32 values into bytes and back. One instance serves any number of threads.

    A payload is a writable byte view, aligned to 8 bytes. Check a peer's payload before anything else.
    """

    part_values: int
    """The values in a full part, which encodes to at most `MAX_PART_BYTES`."""

    @abstractmethod
    def encoded_size(self, count: int) -> int:
        """The most bytes in a payload of `count` values."""

    @abstractmethod
    def encode(self, values: torch.Tensor) -> memoryview:
        """Encode 1-D contiguous fp32 on its device. Non-finite values give a payload that fails `check`."""

    @abstractmethod
    def check(self, payload: memoryview, count: int) -> None:
        """Raise `ProtocolError` unless the payload holds `count` values, all finite and within `MAX_MAGNITUDE`."""

    def check_mean(self, payload: memoryview, count: int) -> None:
        """The same for what `mean` returns, which may hold more than one contribution may."""
        self.check(payload, count)

    @abstractmethod
    def decode(self, payload: memoryview, out: torch.Tensor) -> None:
        """Fill 1-D fp32 `out`, with the same bits on every device."""

    def side_by_side(self, payloads: Sequence[memoryview], count: int) -> Iterator[torch.Tensor]:
        """Checked payloads' values on the CPU, a row each, in runs of columns. The caller may overwrite them."""
        rows = torch.empty(len(payloads), count, dtype=torch.float32, device="cpu")
        for payload, row in zip(payloads, rows, strict=True):
            self.decode(payload, row)
        yield rows

    @abstractmethod
    def norm(self, payload: memoryview, count: int) -> float:
        """The Euclidean norm of a checked payload's values."""

    @torch.inference_mode()
    def mean(
        self, payloads: Sequence[memoryview], weights: Sequence[float], count: int, scales: Sequence[float] = ()
    ) -> memoryview:
        """Encode the weighted mean of checked payloads. The result passes `check_mean`, whatever they hold.

        Among several, each one's values are first multiplied by its scale. The scales' own mean is at most 1.
        """
        if len(payloads) == 1:
            return payloads[0]
        total = sum(weights)
        if len(weights) != len(payloads) or not 0 < total < math.inf or min(weights) < 0:
            raise ValueError(f"Each payload needs a finite weight of 0 or more, and one above 0; got {weights}.")
        return self._blend(payloads, [weight / total for weight in weights], scales or [1] * len(weights), count)

    @abstractmethod
    def _blend(
        self, payloads: Sequence[memoryview], fractions: list[float], scales: Sequence[float], count: int
    ) -> memoryview: ...


def out_of_range() -> ProtocolError:
    return ProtocolError(f"A part holds values that are non-finite or out of range ({MAX_MAGNITUDE:g} at most).")


def all_within(values: torch.Tensor, low: float, high: float) -> bool:
    """False if any value is NaN."""
    least, most = torch.aminmax(values)
    return low <= least.item() and most.item() <= high
