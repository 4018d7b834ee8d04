"""Packs small integers into bits on the host, and unpacks them on any device.

Numbers of `width` bits are stored as `width` *planes*, the lowest first. A plane has one bit of every number, the first
number's in the lowest bit of its first byte, and is padded with zeros to whole bytes.
"""

import numpy as np
import torch


def plane_bytes(count: int) -> int:
    return -(-count // 8)


def pack_planes(numbers: np.ndarray, width: int) -> np.ndarray:
    """Pack the lowest `width` bits of each of the 1-D `numbers` into uint8."""
    planes = np.empty((width, plane_bytes(len(numbers))), np.uint8)
    for first in range(0, width, 8):
        octets = (numbers >> first if first else numbers).astype(np.uint8, copy=False)
        for bit, plane in enumerate(planes[first : first + 8]):
            plane[:] = np.packbits(octets & 1 << bit, bitorder="little")
    return planes.reshape(-1)


def sum_of_planes(packed: np.ndarray, width: int, count: int) -> int:
    """Add up the `count` packed numbers without unpacking them."""
    if not count:
        return 0
    planes = packed.reshape(width, plane_bytes(count))
    padding = planes[:, -1] >> (count - 1) % 8 >> 1
    ones = np.bitwise_count(planes).sum(axis=1, dtype=np.uint32) - np.bitwise_count(padding)
    return sum(total << bit for bit, total in enumerate(ones.tolist()))


def unpack_planes(packed: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Return the `count` packed numbers as uint8, or as int32 if they are wider than 8 bits."""
    dtype, planes = torch.uint8 if width <= 8 else torch.int32, packed.view(width, plane_bytes(count))
    if not packed.is_cpu:
        shifts = torch.arange(max(8, width), dtype=dtype, device=packed.device)
        bits = (planes[..., None] >> shifts[:8]).bitwise_and_(1).flatten(1)[:, :count]
        return (bits << shifts[:width, None]).sum(dim=0, dtype=dtype)
    # On a CPU numpy is several times as fast.
    numbers = torch.zeros(count, dtype=dtype, device=packed.device)
    total = numbers.numpy()
    for plane in planes.numpy()[::-1]:
        total += total
        total |= np.unpackbits(plane, count=count, bitorder="little")
    return numbers


def find_ones(plane: torch.Tensor, count: int) -> torch.Tensor:
    """Return the int64 indices of a plane's ones. Being told their `count` spares the host a wait for the device."""
    if plane.is_cpu:
        return torch.from_numpy(np.flatnonzero(np.unpackbits(plane.numpy(), bitorder="little").view(bool)))
    ones_so_far = unpack_planes(plane, 1, 8 * plane.numel()).cumsum(0)
    return torch.searchsorted(ones_so_far, torch.arange(1, count + 1, device=plane.device))
