"""The base of the codecs that send every value, and whose payloads therefore have a fixed size."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch

from hivetrain.compression.codec import Codec, Inputs, out_of_range
from hivetrain.compression.memory import (
    BATCH_VALUES,
    CPU,
    allocate,
    joined_on_device,
    joined_on_host,
    slice_length,
    to_device,
    to_host,
)
from hivetrain.errors import ProtocolError


class DenseCodec(Codec):
    """A payload is the scales of its blocks of values, if the codec has any, and then the values' codes.

    So parts of whole blocks can be encoded as one, and their payloads cut from the result.
    """

    _block_values = 1

    @torch.inference_mode()
    def encode(self, values: torch.Tensor) -> memoryview:
        encoded = allocate(self.encoded_size(values.numel()), values.device)
        self._encode(values, encoded)
        return to_host(encoded)

    def encode_parts(self, values: torch.Tensor, counts: Sequence[int]) -> list[memoryview]:
        if not self._can_join(counts):
            return super().encode_parts(values, counts)
        whole, boundary, payloads = self.encode(values), self._scale_bytes(values.numel()), []
        scales, codes = whole[:boundary], whole[boundary:]
        for count in counts:
            scale_bytes = self._scale_bytes(count)
            code_bytes = self.encoded_size(count) - scale_bytes
            payloads.append(joined_on_host([scales[:scale_bytes], codes[:code_bytes]]))
            scales, codes = scales[scale_bytes:], codes[code_bytes:]
        return payloads

    @torch.inference_mode()
    def check(self, payload: memoryview, count: int) -> None:
        size = self.encoded_size(count)
        if payload.nbytes != size:
            raise ProtocolError(f"A part of {count} values has {payload.nbytes} bytes, and must have {size}.")
        if count and not self._is_in_range(to_device(payload, CPU), count):
            raise out_of_range()

    @torch.inference_mode()
    def decode(self, payload: memoryview, out: torch.Tensor) -> None:
        self._decode(to_device(payload, out.device), out)

    @torch.inference_mode()
    def decode_parts(self, payloads: Sequence[memoryview], counts: Sequence[int], out: torch.Tensor) -> None:
        if not self._can_join(counts):
            return super().decode_parts(payloads, counts, out)
        pairs = list(zip(payloads, map(self._scale_bytes, counts), strict=True))
        pieces = [payload[:boundary] for payload, boundary in pairs] + [
            payload[boundary:] for payload, boundary in pairs
        ]
        self._decode(joined_on_device(pieces, out.device), out)

    def _can_join(self, counts: Sequence[int]) -> bool:
        return len(counts) > 1 and not any(count % self._block_values for count in counts[:-1])

    @torch.inference_mode()
    def load(self, payloads: Sequence[memoryview], count: int, device: torch.device = CPU) -> Inputs:
        return _DenseInputs(self, payloads, count, device)

    def _scale_bytes(self, count: int) -> int:
        return 0

    # Below, a payload is a uint8 tensor on the device that does the work.

    @abstractmethod
    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None: ...

    @abstractmethod
    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool: ...

    @abstractmethod
    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None: ...

    def _as_input(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        """The form in which the three methods below take a payload."""
        return encoded

    @abstractmethod
    def _side_by_side(self, inputs: list[torch.Tensor], count: int, columns: int) -> Iterator[torch.Tensor]: ...

    @abstractmethod
    def _norm(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        """Return a float64 scalar, without waiting for the device."""

    @abstractmethod
    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None: ...

    def _largest_possible(self, encoded: torch.Tensor, count: int) -> float:
        """A bound on the values' magnitudes that can be told without reading their codes."""
        return math.inf


class _DenseInputs(Inputs):
    def __init__(self, codec: DenseCodec, payloads: Sequence[memoryview], count: int, device: torch.device) -> None:
        super().__init__(payloads, count)
        self._codec, self._device = codec, device
        self._inputs = [codec._as_input(to_device(payload, device), count) for payload in payloads]

    @torch.inference_mode()
    def norms(self) -> list[float]:
        return torch.stack([self._codec._norm(encoded, self._count) for encoded in self._inputs]).tolist()

    def norm_bound(self) -> float:
        largest = max(self._codec._largest_possible(to_device(each, CPU), self._count) for each in self._payloads)
        return largest * math.sqrt(self._count)

    def side_by_side(self) -> Iterator[torch.Tensor]:
        columns = slice_length(BATCH_VALUES, self._device) // len(self._inputs)
        return self._codec._side_by_side(self._inputs, self._count, columns)

    def _blend(self, fractions: list[float], scales: Sequence[float]) -> memoryview:
        fractions = [fraction * scale for fraction, scale in zip(fractions, scales, strict=True)]
        encoded = allocate(self._codec.encoded_size(self._count), self._device)
        self._codec._mean(self._inputs, fractions, self._count, encoded)
        return to_host(encoded)
