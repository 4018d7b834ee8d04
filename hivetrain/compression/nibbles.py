"""The `int4` codec: `int8`'s form with codes from -7 to 7, packed two to a byte, the first in the low half."""

from collections.abc import Iterator

import torch

from hivetrain.compression.blockwise import Int8Codec
from hivetrain.compression.dense import DenseCodec
from hivetrain.compression.memory import MAX_PART_BYTES


class Int4Codec(DenseCodec):
    _block_values = 64

    def __init__(self) -> None:
        self._wide = Int8Codec(self._block_values, largest_code=7)
        self.part_values = MAX_PART_BYTES // self.encoded_size(self._block_values) * self._block_values

    def encoded_size(self, count: int) -> int:
        return self._wide.encoded_size(count) - count // 2

    def _scale_bytes(self, count: int) -> int:
        return self._wide._scale_bytes(count)

    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None:
        wide = self._room(encoded, count := values.numel())
        self._wide._encode(values, wide[: self._wide.encoded_size(count)])
        self._pack(wide, encoded, count)

    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool:
        return self._wide.has_sound_scales(encoded, count)

    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None:
        self._wide._decode(self._as_input(encoded, out.numel()), out)

    def _as_input(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        """Unpack to a byte for each code."""
        wide, boundary = self._room(encoded, count), self._scale_bytes(count)
        wide[:boundary] = encoded[:boundary]
        # Each code goes to the high half of its byte, and shifting a signed byte to the right repeats its sign.
        pairs = wide[boundary:].view(torch.int16).copy_(encoded[boundary:]).mul_(16)
        pairs.bitwise_or_(pairs * 16)
        wide[boundary:].view(torch.int8).bitwise_right_shift_(4)
        return wide[: self._wide.encoded_size(count)]

    def _side_by_side(self, inputs: list[torch.Tensor], count: int, columns: int) -> Iterator[torch.Tensor]:
        return self._wide._side_by_side(inputs, count, columns)

    def _norm(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        return self._wide._norm(encoded, count)

    def _largest_possible(self, encoded: torch.Tensor, count: int) -> float:
        return self._wide._largest_possible(encoded, count)

    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None:
        wide = self._room(encoded, count)
        self._wide._mean(inputs, fractions, count, wide[: self._wide.encoded_size(count)])
        self._pack(wide, encoded, count)

    def _room(self, like: torch.Tensor, count: int) -> torch.Tensor:
        """Room for a byte a code. An odd count is made even with a zero, so that codes can be read in pairs."""
        wide = like.new_empty(self._wide.encoded_size(count) + count % 2)
        if count % 2:
            wide[-1:].zero_()
        return wide

    def _pack(self, wide: torch.Tensor, encoded: torch.Tensor, count: int) -> None:
        boundary = self._scale_bytes(count)
        encoded[:boundary] = wide[:boundary]
        pairs = wide[boundary:].view(torch.int16).bitwise_and_(0x0F0F)
        encoded[boundary:] = pairs.bitwise_or_(pairs >> 4).bitwise_and_(0xFF)
