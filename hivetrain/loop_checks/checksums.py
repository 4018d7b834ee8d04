"""Tells whether tensors have changed, without keeping a copy of them."""

import numpy as np
import torch

# A prime, so that the last row is partial. Negating or doubling whole rows can cancel out in a wrapping sum.
_COLUMNS = 1021
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Wrapping sums of the tensor's bits, by column. Unlike a sum of floats, they are exact in any order."""
    values = tensor.detach().to_dense().flatten()
    bits = values.view(_INTEGER_OF_SIZE[values.element_size()])
    whole_rows = len(bits) - len(bits) % _COLUMNS
    if bits.is_cpu:
        # numpy's sum is two or three times as fast.
        array = bits.numpy()
        sums = array[:whole_rows].reshape(-1, _COLUMNS).sum(0, dtype=array.dtype)
        return torch.from_numpy(np.concatenate([sums, array[whole_rows:]]))
    return torch.cat([bits[:whole_rows].view(-1, _COLUMNS).sum(0, dtype=bits.dtype), bits[whole_rows:]])


def has_changed(tensor: torch.Tensor, earlier: torch.Tensor) -> bool:
    """Compare a tensor with its `earlier` checksum."""
    now = checksum(tensor)
    return now.dtype != earlier.dtype or not torch.equal(now, earlier.to(now.device))
