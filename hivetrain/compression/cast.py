"""The `none` and `bf16` codecs. A payload is the values themselves, little-endian."""

from collections.abc import Iterator

import torch

from hivetrain.compression.codec import MAX_MAGNITUDE, all_within
from hivetrain.compression.dense import DenseCodec
from hivetrain.compression.memory import MAX_PART_BYTES, scratch_like, slice_length

# The nearest fp32 number to MAX_MAGNITUDE is above it.
_CLAMP = MAX_MAGNITUDE * (1 - 2**-24)


class CastCodec(DenseCodec):
    """Casts the values to a dtype that has fp32's range, and so needs no scale."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.part_values = MAX_PART_BYTES // dtype.itemsize

    def encoded_size(self, count: int) -> int:
        return count * self._dtype.itemsize

    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None:
        encoded.view(self._dtype).copy_(values)

    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool:
        return all_within(encoded.view(self._dtype), -MAX_MAGNITUDE, MAX_MAGNITUDE)

    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(encoded.view(self._dtype))

    def _side_by_side(self, inputs: list[torch.Tensor], count: int, columns: int) -> Iterator[torch.Tensor]:
        sliced = (encoded.view(self._dtype).split(columns) for encoded in inputs)
        return (torch.stack(slices).float() for slices in zip(*sliced, strict=True))

    def _norm(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        slices = encoded.view(self._dtype).split(slice_length(count, encoded.device))
        norms = [torch.linalg.vector_norm(_widened(values)) for values in slices]
        return torch.linalg.vector_norm(torch.stack(norms), dtype=torch.float64)

    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None:
        length = slice_length(count, encoded.device)
        sliced = (payload.view(self._dtype).split(length) for payload in (encoded, *inputs))
        for target, first, *others in zip(*sliced, strict=True):
            total = target if self._dtype == torch.float32 else scratch_like(target, slot=1)
            torch.mul(_widened(first), fractions[0], out=total)
            for values, fraction in zip(others, fractions[1:], strict=True):
                total.add_(_widened(values), alpha=fraction)
            if total is target:
                # Rounding can carry a mean just past the limit. The cast to bf16 rounds it back by itself.
                target.clamp_(-_CLAMP, _CLAMP)
            else:
                target.copy_(total)


class Fp32Codec(CastCodec):
    def __init__(self) -> None:
        super().__init__(torch.float32)


class Bf16Codec(CastCodec):
    def __init__(self) -> None:
        super().__init__(torch.bfloat16)


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == torch.float32 else scratch_like(values).copy_(values)
