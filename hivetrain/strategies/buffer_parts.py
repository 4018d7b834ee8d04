"""The bytes of a part of the model's buffers, and a reducer's mean of them. These are the same for every strategy.

Peers send values and not differences. So a lone peer's come back exactly, and a mean lies between the values
that went into it, which keeps a variance from going negative. NaN stands for "no value": a peer sends it in place of
anything that is not finite, it is never summed, and where it is the result the run keeps the value that it had.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.buffer_layout import BufferPart
from hivetrain.strategies.averaging import EXTREME_FACTOR, EXTREME_NORM, Mean

# With fewer contributors than this, the median could be a dishonest peer's.
_FEWEST_TO_CLIP = 3
_MOST_LEEWAY = 32.0


def encode_buffers(part: BufferPart, buffers: Mapping[int, torch.Tensor]) -> memoryview:
    """Encode one part. `buffers` maps each buffer's index to a tensor on the CPU."""
    dtype = getattr(torch, part.dtype)
    spans = (as_real(buffers[index]).reshape(-1)[positions.start : positions.stop] for index, positions in part.spans)
    values = torch.cat([span.to(dtype) for span in spans])
    if values.is_floating_point():
        values.nan_to_num_(math.nan, math.nan, math.nan)
    return values.view(torch.uint8).numpy().data


def check_buffers(part: BufferPart, payload: memoryview) -> None:
    if payload.nbytes != part.nbytes:
        raise ProtocolError(f"A part of the buffers has {payload.nbytes} bytes, and must have {part.nbytes}.")
    if np.isinf(np.frombuffer(payload, part.dtype)).any():
        raise ProtocolError("A part of the buffers holds values that are infinite.")


def decode_buffers(
    parts: Sequence[BufferPart], payloads: Sequence[memoryview], before: Sequence[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """New tensors for the buffers that the parts hold. `before` has all of the run's buffers, on the CPU."""
    pieces: dict[int, list[torch.Tensor]] = {}
    for part, payload in zip(parts, payloads, strict=True):
        values = torch.from_numpy(np.frombuffer(payload, part.dtype).copy())
        for (index, _), piece in zip(part.spans, values.split([len(span) for _, span in part.spans]), strict=True):
            pieces.setdefault(index, []).append(piece)
    return {index: _overwritten(before[index], torch.cat(each)) for index, each in pieces.items()}


def _overwritten(buffer: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    old = as_real(buffer)
    new = values.view(old.shape).to(old.dtype)
    if new.is_floating_point():
        # This is tested after the cast, since a value may be too large for fp16.
        new = torch.where(new.to(values.dtype).isfinite(), new, old)
    return torch.view_as_complex(new) if buffer.is_complex() else new


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def mean_of_buffers(
    settings: RunSettings,
    part: BufferPart,
    payloads: Sequence[memoryview],
    samples: Sequence[float],
    trust: Sequence[float],
) -> Mean:
    """The mean by samples of checked payloads.

    Integers count or index things, so their mean may mean nothing. They are those of the peer with the most samples.
    """
    rows = np.stack([np.frombuffer(payload, part.dtype) for payload in payloads])
    weights, wild = np.maximum(samples, 1.0) * trust, []
    is_float = part.dtype.startswith("float")
    if len(rows) >= _FEWEST_TO_CLIP and (settings.clipping == "centered" or settings.is_validated):
        rows = _winsorized(rows)
    elif len(rows) >= _FEWEST_TO_CLIP and settings.clipping != "none" and is_float:
        wild = _find_wild(rows, weights, settings)
        rows[wild] = math.nan
    mean = _weighted_mean(rows, weights) if is_float else rows[weights.argmax()].copy()
    return Mean(mean.view(np.uint8).data, tuple(wild))


def _winsorized(rows: np.ndarray) -> np.ndarray:
    """Clamp the highest and the lowest third at each position, so that what is left lies between honest values.

    NaN sorts last, so a position at which more than that third have no value is left with none.
    """
    ordered, outliers = np.sort(rows, axis=0), max(1, (len(rows) - 1) // 3)
    return np.asarray(np.clip(rows, ordered[outliers], ordered[-1 - outliers]))


def _find_wild(rows: np.ndarray, weights: np.ndarray, settings: RunSettings) -> list[int]:
    """The rows whose largest value is far above the median row's. A peer with more samples has moved further."""
    sizes = np.fmax.reduce(np.abs(rows), axis=1, initial=0).tolist()
    if sum(map(bool, sizes)) < _FEWEST_TO_CLIP:
        return []
    is_extreme = settings.clipping == "extreme"
    factor, floor = settings.clip_factor * (EXTREME_FACTOR if is_extreme else 1), EXTREME_NORM * is_extreme
    limit, ratios = factor * statistics.median_low(filter(None, sizes)), weights / np.median(weights)
    leeway = np.minimum(np.maximum(ratios, ratios**-0.5), _MOST_LEEWAY).tolist()
    return [index for index, size in enumerate(sizes) if size > max(limit * leeway[index], floor)]


def _weighted_mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total, weight_given = np.zeros(rows.shape[1]), np.zeros(rows.shape[1])
    with np.errstate(invalid="ignore", over="ignore"):
        for row, fraction in zip(rows, weights / weights.sum(), strict=True):
            is_given = ~np.isnan(row)
            total += fraction * np.where(is_given, row, 0).astype(np.float64)
            weight_given += fraction * is_given
        # The bounds undo any rounding where the peers agree, so such a value never drifts.
        mean = np.clip(total / weight_given, np.fmin.reduce(rows), np.fmax.reduce(rows))
    return np.asarray(mean, rows.dtype)
