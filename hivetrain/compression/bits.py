"""Packs small integers into bits, eight at a time, on any device.

Numbers of `width` bits are stored as `width` *planes*, the lowest first. A plane has one bit of every number, the first
number's in the lowest bit of its first byte, and is padded with zeros to whole bytes.
"""

import functools

import torch

_LOW_BITS = 0x0101010101010101
# Multiplying by this gathers the lowest bit of each of a word's eight bytes into its top byte.
_GATHER = 0x0102040810204080


def plane_bytes(count: int) -> int:
    return -(-count // 8)


def pack_planes(numbers: torch.Tensor, width: int) -> torch.Tensor:
    """Pack the lowest `width` bits of each of the 1-D `numbers` into uint8."""
    count, device = numbers.numel(), numbers.device
    planes = torch.empty(width, plane_bytes(count), dtype=torch.uint8, device=device)
    octets = torch.zeros(8 * plane_bytes(count), dtype=torch.uint8, device=device)
    for first in range(0, width if count else 0, 8):
        octets[:count] = numbers >> first & 255 if width > 8 else numbers
        words = octets.view(torch.int64) >> torch.arange(min(8, width - first), device=device)[:, None]
        planes[first : first + 8] = words.bitwise_and_(_LOW_BITS).mul_(_GATHER).bitwise_right_shift_(56) & 255
    return planes.view(-1)


def unpack_planes(packed: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Return the `count` packed numbers as uint8, or as int32 if they are wider than 8 bits."""
    numbers = torch.zeros(count, dtype=torch.uint8 if width <= 8 else torch.int32, device=packed.device)
    for first in range(0, width if count else 0, 8):
        planes = packed.view(width, -1)[first : first + 8]
        words = _spread(packed.device).index_select(0, planes.reshape(-1).int()).view(planes.shape)
        words <<= torch.arange(len(planes), device=packed.device)[:, None]
        numbers |= words.sum(dim=0).view(torch.uint8)[:count].to(numbers.dtype) << first
    return numbers


@functools.cache
def _spread(device: torch.device) -> torch.Tensor:
    """For each byte, the word whose eight bytes are its bits."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.to(torch.uint8).view(torch.int64).view(-1)
