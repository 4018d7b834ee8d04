"""A reducer's arithmetic: the mean of a part, with each contributor's weight capped and its values clipped."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hivetrain.compression import CPU, Codec, Inputs
from hivetrain.config.run import RunSettings
from hivetrain.protocol.leader.trust_policy import capped_weights

# With fewer contributors than this, the median could be a dishonest peer's.
_FEWEST_TO_CLIP = 3
_CENTERING_STEPS = 8
# A part is extreme only if it exceeds both: this multiple of its clipping limit, and this norm. An honest part may
# exceed one, through a hard batch or a loss of a large scale.
EXTREME_FACTOR, EXTREME_NORM = 10.0, 1000.0
# No weight is below this share of the largest. That bounds every fraction, and the leeway that a small batch gets.
_LEAST_WEIGHT = 1e-6
_MOST_LEEWAY = 32.0
# This is a share of the median norm. Smaller distances, taken from fp32 inner products, are only rounding error.
_SMALLEST_RADIUS = 0.01


class Mean(NamedTuple):
    payload: memoryview
    # The indices of the inputs that were scaled down.
    clipped: tuple[int, ...]


def defended_mean(
    settings: RunSettings,
    codec: Codec,
    payloads: Sequence[memoryview],
    claimed_weights: Sequence[float],
    trust: Sequence[float],
    count: int,
    device: torch.device = CPU,
) -> Mean:
    """Average checked payloads. If nothing is capped or clipped, the result is exactly their weighted mean."""
    weights = capped_weights([max(weight, 1e-30) for weight in claimed_weights], settings.max_peer_weight)
    least = _LEAST_WEIGHT * max(weights)
    weights = [max(weight, least) for weight in weights]
    trusted = [weight * own for weight, own in zip(weights, trust, strict=True)]
    scales, clipped = [1.0] * len(payloads), set[int]()
    inputs = codec.load(payloads, count, device)
    may_clip = settings.clipping != "none" and len(payloads) >= _FEWEST_TO_CLIP
    if may_clip and (settings.clipping != "extreme" or inputs.norm_bound() > EXTREME_NORM):
        norms, leeway = inputs.norms(), _leeway(settings, weights)
        scales = _median_scales(norms, leeway)
        if settings.clipping == "extreme":
            pairs = zip(scales, norms, strict=True)
            scales = [scale if scale < 1 / EXTREME_FACTOR and norm > EXTREME_NORM else 1.0 for scale, norm in pairs]
        clipped = {index for index, scale in enumerate(scales) if scale < 1}
        if settings.clipping == "centered" and settings.traits.is_sparse:
            # Sparse parts share few positions and have no centre. One at n times the limit is cut to 1/n of it.
            scales = [scale**2 for scale in scales]
        elif settings.clipping == "centered" and _can_compare(norms):
            products = _inner_products(inputs, scales, norms, device)
            pulls, far = _centered_scales(products, np.array(trusted) / sum(trusted), np.array(leeway))
            scales, clipped = [scale * pull for scale, pull in zip(scales, pulls, strict=True)], clipped | far
    if settings.traits.is_sparse:
        # A weight has no effect where only one peer sent a position, so trust must scale the values too.
        scales = [scale * own for scale, own in zip(scales, trust, strict=True)]
    return Mean(inputs.mean(trusted, scales), tuple(sorted(clipped)))


def _leeway(settings: RunSettings, weights: Sequence[float]) -> list[float]:
    """Return the multiple of the median norm that each input may reach before it is clipped.

    A mean gradient grows as its batch shrinks, and the progress of local steps grows with their number.
    """
    typical = statistics.median(weights)
    ratios = (weight / typical if settings.steps_locally else typical / weight for weight in weights)
    return [settings.clip_factor * min(math.sqrt(max(1.0, ratio)), _MOST_LEEWAY) for ratio in ratios]


def _can_compare(norms: Sequence[float]) -> bool:
    """Whether enough inputs are not zero. An honest peer's batch may leave a whole part without gradients."""
    return sum(map(bool, norms)) >= _FEWEST_TO_CLIP


def _median_scales(norms: Sequence[float], leeway: Sequence[float]) -> list[float]:
    if not _can_compare(norms):
        return [1.0] * len(norms)
    median = statistics.median_low(filter(None, norms))
    return [min(1.0, median * own / norm) if norm else 1.0 for norm, own in zip(norms, leeway, strict=True)]


@torch.inference_mode()
def _inner_products(
    inputs: Inputs, scales: Sequence[float], norms: Sequence[float], device: torch.device
) -> np.ndarray:
    """Return the inner product of each pair of scaled inputs, in units of the median norm."""
    # Each is brought near 1 first, so that fp32 neither overflows nor flushes a small gradient to zero.
    # A card may multiply fp32 matrices in TF32, which is too coarse for the distances between similar inputs.
    dtype = torch.float32 if device.type == "cpu" else torch.float64
    units = torch.tensor(norms, dtype=dtype, device=device).clamp_(min=1e-30)[:, None]
    cosines = units.new_zeros(len(norms), len(norms))
    for block in inputs.side_by_side():
        rows = block.to(units).div_(units)
        cosines.addmm_(rows, rows.T)
    sizes = np.array(norms) * np.array(scales) / statistics.median_low(filter(None, norms))
    return np.asarray(cosines.cpu().double().numpy() * np.outer(sizes, sizes))


def _centered_scales(products: np.ndarray, fractions: np.ndarray, leeway: np.ndarray) -> tuple[list[float], set[int]]:
    """Centered clipping (Karimireddy et al.), from the most central input. Also tells which inputs it clipped.

    The centre is always a mixture of the inputs, so the steps need only their inner products.
    """
    squares = products.diagonal()
    counted = squares > 0
    apart = np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))[:, counted]
    # How far each is from the furthest of the nearest majority, itself included.
    spreads = np.where(counted, np.sort(apart, axis=1)[:, apart.shape[1] // 2], np.inf)
    mixture = np.eye(len(squares))[spreads.argmin()]
    # Fixed, or it would grow as outliers drew the centre away. Two inputs lie root 2 times as far apart as from it.
    radii = leeway * max(spreads.min() / math.sqrt(2), _SMALLEST_RADIUS)
    for _ in range(_CENTERING_STEPS):
        towards = products @ mixture
        distances = np.sqrt(np.maximum(squares - 2 * towards + mixture @ towards, 1e-30))
        pulls = np.minimum(1, radii / distances)
        if pulls.min() == 1:
            return [1.0] * len(squares), set()
        mixture = mixture * (1 - fractions @ pulls) + fractions * pulls
    return (mixture / fractions).tolist(), set(np.flatnonzero(pulls < 1).tolist())
