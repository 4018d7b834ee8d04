"""The `int8` and `fp16` codecs, which scale each block of values so that its largest takes the largest code.

A payload is one fp32 scale for each block, then one code for each value, little-endian. The last block may be short.
A value is its code times its block's scale: one exact conversion and one multiply, so every device gets the same bits.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from hivetrain.compression.codec import MAX_MAGNITUDE, MIN_SCALE, all_within
from hivetrain.compression.dense import DenseCodec
from hivetrain.compression.memory import MAX_PART_BYTES, scratch_like, slice_length

_SCALE_BYTES = 4


class BlockwiseCodec(DenseCodec):
    def __init__(self, dtype: torch.dtype, block_values: int, largest_code: float, lowest_code: float) -> None:
        self._dtype = dtype
        self._block_values = block_values
        self._largest_code = largest_code
        self._max_scale = float(np.float32(MAX_MAGNITUDE / -lowest_code * (1 - 2**-22)))
        self.part_values = MAX_PART_BYTES // self.encoded_size(block_values) * block_values

    def encoded_size(self, count: int) -> int:
        return self._scale_bytes(count) + count * self._dtype.itemsize

    @abstractmethod
    def _quantize(self, values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
        """Write the codes that are nearest to values / scales."""

    def _encode(self, values: torch.Tensor, encoded: torch.Tensor) -> None:
        for blocks, (scales, codes) in zip(self._rows(values), self._slices(encoded, values.numel()), strict=True):
            self._fit_scales(blocks, scales)
            self._quantize(blocks, scales, codes)

    def has_sound_scales(self, encoded: torch.Tensor, count: int) -> bool:
        return all_within(encoded[: self._scale_bytes(count)].view(torch.float32), MIN_SCALE, self._max_scale)

    def _is_in_range(self, encoded: torch.Tensor, count: int) -> bool:
        if not self.has_sound_scales(encoded, count):
            return False
        _, codes = self._sections(encoded, count)
        return not codes.is_floating_point() or all_within(codes, -self._largest_code, self._largest_code)

    def _decode(self, encoded: torch.Tensor, out: torch.Tensor) -> None:
        for blocks, (scales, codes) in zip(self._rows(out), self._slices(encoded, out.numel()), strict=True):
            blocks.copy_(codes).mul_(scales)

    def _side_by_side(self, inputs: list[torch.Tensor], count: int, columns: int) -> Iterator[torch.Tensor]:
        all_scales, all_codes = zip(*(self._sections(encoded, count) for encoded in inputs), strict=True)
        scales, width = torch.stack(all_scales).unsqueeze(2), self._block_values
        whole = count - count % width
        edges = sorted({*range(0, whole, max(1, columns // width) * width), whole, count})
        for start, stop in itertools.pairwise(edges):
            rows = torch.stack([codes[start:stop] for codes in all_codes]).float()
            rows.view(len(inputs), -1, min(width, stop - start)).mul_(scales[:, start // width : -(-stop // width)])
            yield rows

    def _norm(self, encoded: torch.Tensor, count: int) -> torch.Tensor:
        norms = [
            torch.linalg.vector_norm(scratch_like(codes).copy_(codes), dim=1, keepdim=True).mul_(scales)
            for scales, codes in self._slices(encoded, count)
        ]
        return torch.linalg.vector_norm(torch.cat(norms), dtype=torch.float64)

    def _largest_possible(self, encoded: torch.Tensor, count: int) -> float:
        return float(encoded[: self._scale_bytes(count)].view(torch.float32).max()) * (self._largest_code + 1)

    def _mean(self, inputs: list[torch.Tensor], fractions: list[float], count: int, encoded: torch.Tensor) -> None:
        sliced = (self._slices(payload, count) for payload in (encoded, *inputs))
        for (mean_scales, mean_codes), (scales, codes), *others in zip(*sliced, strict=True):
            total = scratch_like(codes, slot=1).copy_(codes).mul_(scales * fractions[0])
            term = scratch_like(codes)
            for (scales, codes), fraction in zip(others, fractions[1:], strict=True):
                total.addcmul_(term.copy_(codes), scales, value=fraction)
            self._fit_scales(total, mean_scales)
            # No input exceeded this scale, so the mean fits it too, and inputs at the limit cannot spoil the result.
            self._quantize(total, mean_scales.clamp_(max=self._max_scale), mean_codes)

    def _fit_scales(self, values: torch.Tensor, scales: torch.Tensor) -> None:
        torch.amax(torch.abs(values, out=scratch_like(values)), dim=1, keepdim=True, out=scales)
        scales.div_(self._largest_code).clamp_(min=MIN_SCALE)

    def _scale_bytes(self, count: int) -> int:
        return -(-count // self._block_values) * _SCALE_BYTES

    def _sections(self, encoded: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        boundary = self._scale_bytes(count)
        return encoded[:boundary].view(torch.float32), encoded[boundary:].view(self._dtype)

    def _slices(self, encoded: torch.Tensor, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A payload's scales, as a column, and its codes, for each slice that `_rows` makes."""
        scales, codes = self._sections(encoded, count)
        slices = self._rows(codes)
        return zip(scales.unsqueeze(1).split_with_sizes([rows.shape[0] for rows in slices]), slices, strict=True)

    def _rows(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Cut a vector into slices with a block in each row. A short last block is a slice of its own."""
        count, width = flat.numel(), self._block_values
        whole = count - count % width
        slices = []
        if whole:
            slices += flat[:whole].view(-1, width).split(slice_length(count, flat.device) // width)
        if whole < count:
            slices.append(flat[whole:].unsqueeze(0))
        return slices


class Int8Codec(BlockwiseCodec):
    # Blocks are short, so that a parameter with large gradients costs few of its neighbour's values their precision.
    def __init__(self, block_values: int = 128, largest_code: int = 127, lowest_code: int = -128) -> None:
        super().__init__(torch.int8, block_values, largest_code, lowest_code)
        self._rounder = torch.full((self._block_values,), 1.5 * 2**23, dtype=torch.float32, device="cpu")

    def _quantize(self, values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
        scratch = scratch_like(values)
        if values.is_cpu:
            # Adding 1.5 * 2**23 rounds to an integer and leaves it in the float's low bits, which saves a pass.
            torch.addcdiv(self._rounder[: values.shape[1]], values, scales, out=scratch)
            codes.copy_(scratch.view(torch.int32))
        else:
            codes.copy_(torch.div(values, scales, out=scratch).round_())


class Fp16Codec(BlockwiseCodec):
    def __init__(self) -> None:
        # Long blocks cost nothing here: a code keeps its precision down to a billionth of the block's largest value.
        super().__init__(torch.float16, block_values=2048, largest_code=65504, lowest_code=-65504)

    def _quantize(self, values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
        codes.copy_(torch.div(values, scales, out=scratch_like(values)))
