"""The base of the codecs that send every value, and whose payloads therefore have a fixed size."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch

from hivetrain.compression.codec import Codec, out_of_range
from hivetrain.compression.memory import SLICE_VALUES, allocate, to_device, to_host
from hivetrain.errors import ProtocolError


class DenseCodec(Codec):
    @torch.inference_mode()
    def encode(self, values: torch.Tensor) -> memoryview:
        encoded = allocate(self.encoded_size(values.numel()), values.device)
        self._encode(values, encoded)
        return to_host(encoded)

    @torch.inference_mode()
    def check(self, payload: memoryview, count: int) -> None:
        size = self.encoded_size(count)
        if payload.nbytes != size:
            raise ProtocolError(f"A part of {count} values has {payload.nbytes} bytes, and must have {size}.")
        if count and not self._is_in_range(to_device(payload, "cpu"), count):
            raise out_of_range()

    @torch.inference_mode()
    def decode(self, payload: memoryview, out: torch.Tensor) -> None:
        self._decode(to_device(payload, out.device), out)

    def side_by_side(self, payloads: Sequence[memoryview], count: int) -> Iterator[torch.Tensor]:
        inputs = [to_device(payload, "cpu") for payload in payloads]
        return self._side_by_side(inputs, count, columns=SLICE_VALUES // len(inputs))

    @torch.inference_mode()
    def norm(self, payload: memoryview, count: int) -> float:
        return self._norm(to_device(payload, "cpu"), count)

    def _blend(
        self, payloads: Sequence[memoryview], fractions: list[float], scales: Sequence[float], count: int
    ) -> memoryview:
        fractions = [fraction * scale for fraction, scale in zip(fractions, scales, strict=True)]
        encoded = allocate(self.encoded_size(count), "cpu")
        self._mean([to_device(payload, "cpu") for payload in payloads], fractions, count, encoded)
        return to_host(encoded)

    # Below, a payload is a uint8 tensor on the device that does the work.

    @abstractmethod
    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None: ...

    @abstractmethod
    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool: ...

    @abstractmethod
    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None: ...

    @abstractmethod
    def _side_by_side(self, inputs: list[torch.Tensor], count: int, columns: int) -> Iterator[torch.Tensor]: ...

    @abstractmethod
    def _norm(self, encoded: torch.Tensor, count: int) -> float: ...

    @abstractmethod
    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None: ...
