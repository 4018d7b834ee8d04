"""Finds the largest values of each chunk."""

import numpy as np
import torch

CHUNK_VALUES = 4096
# A CPU works on this many rows at once, so that they stay in its cache between passes.
_CPU_ROWS = 48
_MAGNITUDE_BITS = 0x7FFFFFFF & -CHUNK_VALUES


def as_chunks(values: torch.Tensor) -> list[torch.Tensor]:
    """Return the values as matrices with a chunk in each row. A short last chunk is a copy, padded with zeros."""
    whole = values.numel() - values.numel() % CHUNK_VALUES
    matrices = [values[:whole].view(-1, CHUNK_VALUES)]
    if tail := values.numel() - whole:
        matrices.append(torch.nn.functional.pad(values[whole:], (0, CHUNK_VALUES - tail))[None])
    return matrices


def largest_columns(rows: torch.Tensor, k: int) -> torch.Tensor:
    """For each row of fp32, the rising int32 columns of its `k` largest magnitudes. NaN counts as the largest.

    A value's column takes the place of its lowest 12 bits, so no indices are carried along, and every device chooses
    alike. Of magnitudes that agree to one part in 2,048, the later may therefore win.
    """
    bits = rows.view(torch.int32)
    columns = torch.arange(CHUNK_VALUES, dtype=torch.int32, device=rows.device)
    if not rows.is_cpu:
        keys = (bits & _MAGNITUDE_BITS).bitwise_or_(columns)
        return keys.topk(k, sorted=False).values.bitwise_and_(CHUNK_VALUES - 1).sort().values
    # On a CPU torch.topk alone takes several times as long as all this.
    source, tags = bits.numpy(), columns.numpy()
    chosen, scratch = np.empty((len(rows), k), np.int32), np.empty((_CPU_ROWS, CHUNK_VALUES), np.int32)
    for start in range(0, len(rows), _CPU_ROWS):
        block = source[start : start + _CPU_ROWS]
        block_keys = np.bitwise_and(block, _MAGNITUDE_BITS, out=scratch[: len(block)])
        block_keys |= tags
        finalists = _finalists(block_keys, k)
        finalists.partition(-k)
        np.bitwise_and(finalists[:, -k:], CHUNK_VALUES - 1, out=chosen[start : start + _CPU_ROWS])
    chosen.sort()
    return torch.from_numpy(chosen)


def _finalists(keys: np.ndarray, k: int) -> np.ndarray:
    """Return narrower rows that still hold the `k` largest keys of each, padded with -1.

    Each row is split into groups. At least `k` keys reach the k-th largest of the groups' maxima, and few more do.
    """
    groups = max(256, 2 << (k - 1).bit_length())
    if groups > CHUNK_VALUES // 4:
        return keys
    maxima = keys.reshape(len(keys), -1, groups).max(axis=1)
    maxima.partition(-k)
    reached = np.flatnonzero(keys >= maxima[:, -k, None])
    counts = np.diff(reached.searchsorted(np.arange(len(keys) + 1) * CHUNK_VALUES))
    finalists = np.full((len(keys), counts.max()), -1, np.int32)
    finalists[np.arange(counts.max()) < counts[:, None]] = keys.reshape(-1).take(reached)
    return finalists
