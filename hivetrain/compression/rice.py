"""Rice-codes the gaps between rising positions, with no loop over them.

Each gap is split at `shift` bits. All the low halves come first, as planes, and then all the high halves in unary: that
many zeros and a one. Kept apart like this, both are plain array operations, and they take the same room.
"""

import numpy as np
import torch

from hivetrain.compression.bits import find_ones, pack_planes, plane_bytes, sum_of_planes, unpack_planes
from hivetrain.errors import ProtocolError

MAX_SHIFT = 22


def most_bytes(count: int, span: int) -> int:
    """Return the most bytes that up to `count` positions below `span` can take."""
    shift = _widest_shift(count, span)
    return plane_bytes(count * (shift + 3)) + MAX_SHIFT + 1


def _widest_shift(count: int, span: int) -> int:
    return min(MAX_SHIFT, max(0, (span // max(count, 1)).bit_length() - 1))


def pack_positions(positions: np.ndarray, span: int) -> tuple[int, np.ndarray]:
    """Return the shift and the bytes of rising int32 `positions`."""
    count = len(positions)
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    # Positions that come in clusters are cheaper with a smaller shift than their mean gap suggests.
    widest = _widest_shift(count, span)
    zeros = {shift: int((gaps >> shift).sum(dtype=np.int32)) for shift in range(max(0, widest - 2), widest + 1)}
    shift = min(zeros, key=lambda shift: shift * count + zeros[shift])
    unary = np.zeros(1 + count + zeros[shift], np.uint8)
    unary[torch.from_numpy((gaps >> shift) + 1).cumsum(0).numpy()] = 1
    return shift, np.concatenate([pack_planes(gaps, shift), pack_planes(unary[1:], 1)])


def checked_span(packed: np.ndarray, shift: int, count: int) -> int:
    """Return the last position plus 1, or raise ProtocolError if the bytes do not hold exactly `count` positions.

    It only counts bits, and so is quick enough for the event loop.
    """
    boundary = shift * plane_bytes(count)
    if shift > MAX_SHIFT or len(packed) < boundary:
        raise _malformed()
    unary = packed[boundary:]
    if sum_of_planes(unary, 1, 8 * len(unary)) != count or (len(unary) and not unary[-1]):
        raise _malformed()
    zeros = 8 * (len(unary) - 1) + int(unary[-1]).bit_length() - count if count else 0
    return (zeros << shift) + sum_of_planes(packed[:boundary], shift, count) + count


def unpack_positions(packed: torch.Tensor, shift: int, count: int) -> torch.Tensor:
    """Return the rising int64 positions in bytes that `checked_span` has accepted."""
    boundary = shift * plane_bytes(count)
    # Position i is the sum of the low halves so far, plus i, plus the zeros before the i-th one, shifted.
    each = 1 - (1 << shift)
    sums = unpack_planes(packed[:boundary], shift, count).int().add_(each)
    sums[:1].sub_(each)
    return torch.add(sums.cumsum(0), ones := find_ones(packed[boundary:], count), alpha=1 << shift, out=ones)


def _malformed() -> ProtocolError:
    return ProtocolError("A sparse part's positions are malformed.")
