"""What every codec promises."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

from hivetrain.compression.memory import CPU, MAX_PART_BYTES
from hivetrain.errors import ConfigError, ProtocolError

# No value may exceed this. It is far above any real gradient, and its square, which optimizers keep, is finite in fp32.
MAX_MAGNITUDE = 1e16
# This scale times the smallest fp16 code is still a normal fp32 number. Some devices flush anything smaller to zero.
MIN_SCALE = 2.0**-102
# The fewest and the most values that a commit may give to a full part.
_FEWEST_PART_VALUES, MOST_PART_VALUES = 2**12, 2**22


class Codec(ABC):
    """Turns fp32 values into bytes and back. One instance serves any number of threads.

    A payload is a writable byte view, aligned to 8 bytes. Check a peer's payload before anything else.

    A codec of a fixed size needs only `encoded_size`, `encode` and `decode`. The other methods work by decoding, and
    the built-in codecs override them for speed.
    """

    @functools.cached_property
    def part_values(self) -> int:
        """The number of values in a full part, which encodes to at most `MAX_PART_BYTES`."""
        count = MOST_PART_VALUES
        while count >= _FEWEST_PART_VALUES:
            if self.encoded_size(count) <= MAX_PART_BYTES:
                return count
            count //= 2
        raise ConfigError(f"{type(self).__name__} needs over 1 MiB for {_FEWEST_PART_VALUES} values; make it send less")

    @abstractmethod
    def encoded_size(self, count: int) -> int:
        """The most bytes in a payload of `count` values."""

    @abstractmethod
    def encode(self, values: torch.Tensor) -> memoryview:
        """Encode 1-D contiguous fp32 on its device. Non-finite values give a payload that fails `check`."""

    def check(self, payload: memoryview, count: int) -> None:
        """Raise `ProtocolError` unless the payload holds `count` values, all finite and within `MAX_MAGNITUDE`."""
        if payload.nbytes != (size := self.encoded_size(count)):
            raise ProtocolError(f"A part of {count} values has {payload.nbytes} bytes, and must have {size}.")
        try:
            values = _decoded(self, payload, count)
        except (ValueError, LookupError, RuntimeError) as error:
            raise ProtocolError(f"A part of {count} values cannot be decoded ({type(error).__name__}).") from None
        if count and not all_within(values, -MAX_MAGNITUDE, MAX_MAGNITUDE):
            raise out_of_range()

    def check_mean(self, payload: memoryview, count: int) -> None:
        """Check what `mean` returned. Some codecs allow more in a mean than in one peer's contribution."""
        self.check(payload, count)

    @abstractmethod
    def decode(self, payload: memoryview, out: torch.Tensor) -> None:
        """Fill 1-D fp32 `out`, with the same bits on every device."""

    def encode_parts(self, values: torch.Tensor, counts: Sequence[int]) -> list[memoryview]:
        """Encode consecutive parts, to the same bytes as `encode` gives for each."""
        return [self.encode(part) for part in values.split(list(counts))]

    def decode_parts(self, payloads: Sequence[memoryview], counts: Sequence[int], out: torch.Tensor) -> None:
        """Decode consecutive parts."""
        for payload, part in zip(payloads, out.split(list(counts)), strict=True):
            self.decode(payload, part)

    def load(self, payloads: Sequence[memoryview], count: int, device: torch.device = CPU) -> "Inputs":
        """Make checked payloads of one part ready to be measured and averaged on `device`."""
        return _DecodedInputs(self, payloads, count)

    def norm(self, payload: memoryview, count: int) -> float:
        """The Euclidean norm of a checked payload's values."""
        return self.load([payload], count).norms()[0]

    def mean(self, payloads: Sequence[memoryview], weights: Sequence[float], count: int) -> memoryview:
        """Encode the weighted mean of checked payloads, on the CPU."""
        return self.load(payloads, count).mean(weights)


class Inputs(ABC):
    """Several peers' payloads of one part, as their reducer works on them."""

    def __init__(self, payloads: Sequence[memoryview], count: int) -> None:
        self._payloads, self._count = payloads, count

    @abstractmethod
    def norms(self) -> list[float]:
        """The Euclidean norm of each payload's values."""

    def norm_bound(self) -> float:
        """A number that no norm exceeds, if one is much quicker to find than the norms."""
        return math.inf

    @abstractmethod
    def side_by_side(self) -> Iterator[torch.Tensor]:
        """Yield a matrix with a row for each payload, in blocks of columns. The caller may overwrite the blocks."""

    @torch.inference_mode()
    def mean(self, weights: Sequence[float], scales: Sequence[float] = ()) -> memoryview:
        """Encode the weighted mean. The result passes `check_mean`, whatever the payloads hold.

        If there are several, each is first multiplied by its scale. The weighted mean of the scales is at most 1.
        """
        if len(self._payloads) == 1:
            return self._payloads[0]
        total = sum(weights)
        if len(weights) != len(self._payloads) or not 0 < total < math.inf or min(weights) < 0:
            raise ValueError(f"Each payload needs a finite weight of 0 or more, and one above 0; got {weights}.")
        return self._blend([weight / total for weight in weights], scales or [1] * len(weights))

    @abstractmethod
    def _blend(self, fractions: list[float], scales: Sequence[float]) -> memoryview:
        """Encode the mean of two or more payloads. The fractions add up to 1."""


class _DecodedInputs(Inputs):
    """Serves any codec, by decoding its payloads on the CPU."""

    def __init__(self, codec: Codec, payloads: Sequence[memoryview], count: int) -> None:
        super().__init__(payloads, count)
        self._codec = codec

    def _vectors(self) -> Iterator[torch.Tensor]:
        return (_decoded(self._codec, payload, self._count) for payload in self._payloads)

    def norms(self) -> list[float]:
        return [float(torch.linalg.vector_norm(values, dtype=torch.float64)) for values in self._vectors()]

    def side_by_side(self) -> Iterator[torch.Tensor]:
        yield torch.stack(list(self._vectors()))

    def _blend(self, fractions: list[float], scales: Sequence[float]) -> memoryview:
        total = torch.zeros(self._count, dtype=torch.float32, device=CPU)
        for values, fraction, scale in zip(self._vectors(), fractions, scales, strict=True):
            total.add_(values, alpha=fraction * scale)
        # Rounding, here or in `encode`, could carry a mean of values at the limit past it.
        return self._codec.encode(total.clamp_(-MAX_MAGNITUDE / 2, MAX_MAGNITUDE / 2))


def _decoded(codec: Codec, payload: memoryview, count: int) -> torch.Tensor:
    values = torch.empty(count, dtype=torch.float32, device=CPU)
    codec.decode(payload, values)
    return values


def out_of_range() -> ProtocolError:
    return ProtocolError(f"A part holds values that are non-finite or out of range ({MAX_MAGNITUDE:g} at most).")


def all_within(values: torch.Tensor, low: float, high: float) -> bool:
    """Whether every value is between the bounds. NaN is not."""
    least, most = torch.aminmax(values)
    return low <= least.item() and most.item() <= high
