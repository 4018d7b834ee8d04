"""The `int4` codec: `int8`'s form with codes from -7 to 7, packed two to a byte, the first in the low half."""

from collections.abc import Iterator

import torch

from hivetrain.compression.blockwise import Int8Codec
from hivetrain.compression.dense import DenseCodec
from hivetrain.compression.memory import MAX_PART_BYTES

_BLOCK_VALUES = 64


class Int4Codec(DenseCodec):
    def __init__(self) -> None:
        self._wide = Int8Codec(_BLOCK_VALUES, largest_code=7)
        self.part_values = MAX_PART_BYTES // self.encoded_size(_BLOCK_VALUES) * _BLOCK_VALUES

    def encoded_size(self, count: int) -> int:
        return self._wide.encoded_size(count) - count // 2

    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None:
        wide = self._room(encoded, values.numel())
        self._wide._encode(values, wide)
        self._pack(wide, encoded, values.numel())

    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool:
        return self._wide.has_sound_scales(encoded, count)

    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None:
        self._wide._decode(self._unpacked(encoded, out.numel()), out)

    def _side_by_side(self, inputs: list[torch.Tensor], count: int, columns: int) -> Iterator[torch.Tensor]:
        return self._wide._side_by_side([self._unpacked(encoded, count) for encoded in inputs], count, columns)

    def _norm(self, encoded: torch.Tensor, count: int) -> float:
        return self._wide._norm(self._unpacked(encoded, count), count)

    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None:
        wide = self._room(encoded, count)
        self._wide._mean([self._unpacked(payload, count) for payload in inputs], fractions, count, wide)
        self._pack(wide, encoded, count)

    def _room(self, like: torch.Tensor, count: int) -> torch.Tensor:
        return like.new_empty(self._wide.encoded_size(count))

    def _pack(self, wide: torch.Tensor, encoded: torch.Tensor, count: int) -> None:
        boundary = wide.numel() - count
        encoded[:boundary] = wide[:boundary]
        torch.bitwise_and(wide[boundary::2], 15, out=encoded[boundary:])
        encoded[boundary : boundary + count // 2] |= wide[boundary + 1 :: 2] << 4

    def _unpacked(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        wide = self._room(encoded, count)
        boundary = wide.numel() - count
        wide[:boundary] = encoded[:boundary]
        codes, pairs = wide[boundary:].view(torch.int8), encoded[boundary:]
        # Shifting a signed byte to the right repeats its sign.
        codes[::2] = (pairs << 4).view(torch.int8) >> 4
        codes[1::2] = pairs[: count // 2].view(torch.int8) >> 4
        return wide
