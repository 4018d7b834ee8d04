"""Rice-codes the gaps between rising positions, with no loop over them.

Each gap is split at `shift` bits. All the low halves come first, as planes, and then all the high halves in unary: that
many zeros and a one. Kept apart like this, both are plain array operations, and they take the same room.
"""

import torch

from hivetrain.compression.bits import pack_planes, plane_bytes, unpack_planes
from hivetrain.errors import ProtocolError

MAX_SHIFT = 22


def most_bytes(count: int, span: int) -> int:
    """Return the most bytes that up to `count` positions below `span` can take."""
    shift = _widest_shift(count, span)
    return plane_bytes(count * (shift + 3)) + MAX_SHIFT + 1


def _widest_shift(count: int, span: int) -> int:
    return min(MAX_SHIFT, max(0, (span // max(count, 1)).bit_length() - 1))


def pack_positions(positions: torch.Tensor, span: int) -> tuple[int, torch.Tensor]:
    """Return the shift and the bytes of rising int32 `positions`."""
    count = positions.numel()
    gaps = positions.clone()
    gaps[1:].sub_(positions[:-1]).sub_(1)
    # Positions that come in clusters are cheaper with a smaller shift than their mean gap suggests.
    widest = _widest_shift(count, span)
    zeros = {shift: int((gaps >> shift).sum()) for shift in range(max(0, widest - 2), widest + 1)}
    shift = min(zeros, key=lambda shift: shift * count + zeros[shift])
    unary = torch.zeros(count + zeros[shift], dtype=torch.uint8, device=positions.device)
    unary.index_fill_(0, (gaps >> shift).add_(1).cumsum(0).sub_(1), 1)
    return shift, torch.cat([pack_planes(gaps, shift), pack_planes(unary, 1)])


def unpack_positions(packed: torch.Tensor, shift: int, count: int) -> torch.Tensor:
    """Return the rising int64 positions. Raises ProtocolError if the bytes do not hold exactly `count`."""
    boundary = shift * plane_bytes(count)
    if shift > MAX_SHIFT or packed.numel() < boundary:
        raise _malformed()
    unary = packed[boundary:]
    ones = unpack_planes(unary, 1, 8 * unary.numel()).nonzero().view(-1)
    if ones.numel() != count or unary.numel() != (int(ones[-1]) // 8 + 1 if count else 0):
        raise _malformed()
    order = torch.arange(count, device=packed.device)
    low = unpack_planes(packed[:boundary], shift, count).cumsum(0)
    return ((ones - order) << shift).add_(low).add_(order)


def _malformed() -> ProtocolError:
    return ProtocolError("A sparse part's positions are malformed.")
