"""The `int4` and `ternary` codecs. Each has `int8`'s form, with fewer codes, which it packs several to a byte."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from hivetrain.compression.blockwise import Int8Codec
from hivetrain.compression.codec import MIN_SCALE, MOST_PART_VALUES
from hivetrain.compression.dense import DenseCodec
from hivetrain.compression.memory import MAX_PART_BYTES, moved, scratch_like


class _PackedCodec(DenseCodec):
    """`wide` does the arithmetic, on a byte for each code."""

    def __init__(self, wide: Int8Codec) -> None:
        self._wide, self._block_values = wide, wide._block_values
        fitting = MAX_PART_BYTES // self.encoded_size(self._block_values) * self._block_values
        self.part_values = min(fitting, MOST_PART_VALUES)

    def _scale_bytes(self, count: int) -> int:
        return self._wide._scale_bytes(count)

    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None:
        wide = self._room(encoded, count := values.numel())
        self._wide._encode(values, wide[: self._wide.encoded_size(count)])
        self._narrow(wide, encoded, count)

    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool:
        return self._wide.has_sound_scales(encoded, count)

    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None:
        self._wide._decode(self._as_input(encoded, out.numel()), out)

    def _as_input(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        wide, boundary = self._room(encoded, count), self._scale_bytes(count)
        wide[:boundary] = encoded[:boundary]
        self._unpack(encoded[boundary:], wide[boundary:])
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
        self._narrow(wide, encoded, count)

    def _room(self, like: torch.Tensor, count: int) -> torch.Tensor:
        """Room for a byte a code, and for the zeros that round their number up."""
        wide = like.new_empty(self._wide.encoded_size(count) + (spare := self._spare_codes(count)))
        if spare:
            wide[-spare:].zero_()
        return wide

    def _narrow(self, wide: torch.Tensor, encoded: torch.Tensor, count: int) -> None:
        boundary = self._scale_bytes(count)
        encoded[:boundary] = wide[:boundary]
        self._pack(wide[boundary:], encoded[boundary:])

    @abstractmethod
    def _spare_codes(self, count: int) -> int: ...

    @abstractmethod
    def _pack(self, codes: torch.Tensor, packed: torch.Tensor) -> None:
        """Both are uint8. It may overwrite the codes."""

    @abstractmethod
    def _unpack(self, packed: torch.Tensor, codes: torch.Tensor) -> None: ...


class Int4Codec(_PackedCodec):
    """Codes from -7 to 7, two to a byte, the first in the low half."""

    def __init__(self) -> None:
        super().__init__(Int8Codec(block_values=64, largest_code=7, lowest_code=-8))

    def encoded_size(self, count: int) -> int:
        return self._wide.encoded_size(count) - count // 2

    def _spare_codes(self, count: int) -> int:
        return count % 2

    def _pack(self, codes: torch.Tensor, packed: torch.Tensor) -> None:
        pairs = codes.view(torch.int16).bitwise_and_(0x0F0F)
        packed.copy_(pairs.bitwise_or_(pairs >> 4).bitwise_and_(0xFF))

    def _unpack(self, packed: torch.Tensor, codes: torch.Tensor) -> None:
        # Each code goes to the high half of its byte, and shifting a signed byte to the right repeats its sign.
        pairs = codes.view(torch.int16).copy_(packed).mul_(16)
        pairs.bitwise_or_(pairs * 16)
        codes.view(torch.int8).bitwise_right_shift_(4)


_BLOCK, _DIGITS = 256, 5
_BLOCK_BYTES = -(-_BLOCK // _DIGITS)
# For normal values, the error is least if those below this share of the mean magnitude become zero.
_THRESHOLD = 0.77
# This turns values far below the least scale into zeros.
_LEAST_THRESHOLD = 1e-4


class _ThreeLevels(Int8Codec):
    def __init__(self) -> None:
        super().__init__(_BLOCK, largest_code=1, lowest_code=-1)

    def _quantize(self, values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
        """Shrink each scale from the block's largest magnitude until the result goes as far along the block as it does.

        The scale with the least error would lose a fifth of the progress, and as much again at the reducer.
        """
        sizes = torch.abs(values, out=scratch_like(values)).div_(scales)
        squares = torch.linalg.vector_norm(sizes, dim=1, keepdim=True).square_()
        is_kept = sizes > sizes.mean(dim=1, keepdim=True).mul_(_THRESHOLD).clamp_(min=_LEAST_THRESHOLD)
        along = sizes.mul_(is_kept).sum(dim=1, keepdim=True).clamp_(min=MIN_SCALE)
        # A scale that is out of range stays so, for the check to find.
        scales.mul_(squares.div_(along).clamp_(max=1).masked_fill_(scales > self._max_scale, 1)).clamp_(min=MIN_SCALE)
        codes.copy_(sizes.copysign_(values).sign_())


class TernaryCodec(_PackedCodec):
    """Codes of -1, 0 and 1. Five make a byte, as its digits in base 3, lowest first; a block of 256 takes 52 bytes."""

    def __init__(self) -> None:
        super().__init__(_ThreeLevels())
        powers = 3 ** torch.arange(_DIGITS, device="cpu")
        self._codes_by_byte = (torch.arange(256, device="cpu")[:, None] // powers % 3 - 1).to(torch.int8)

    def encoded_size(self, count: int) -> int:
        blocks, rest = divmod(count, _BLOCK)
        return self._scale_bytes(count) + blocks * _BLOCK_BYTES - (-rest // _DIGITS)

    def _spare_codes(self, count: int) -> int:
        return -count % _BLOCK

    def _pack(self, codes: torch.Tensor, packed: torch.Tensor) -> None:
        digits = pad(codes.view(-1, _BLOCK), (0, -_BLOCK % _DIGITS)).add_(1).view(-1, _DIGITS)[: len(packed)]
        packed.copy_(digits[:, -1])
        for place in reversed(range(_DIGITS - 1)):
            packed.mul_(3).add_(digits[:, place])

    def _unpack(self, packed: torch.Tensor, codes: torch.Tensor) -> None:
        whole_blocks = pad(packed, (0, -len(packed) % _BLOCK_BYTES)).int()
        digits = moved(self._codes_by_byte, packed.device).index_select(0, whole_blocks)
        codes.view(torch.int8).view(-1, _BLOCK).copy_(digits.view(-1, _BLOCK_BYTES * _DIGITS)[:, :_BLOCK])
