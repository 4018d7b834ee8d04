"""A few numbers that tell whether two replicas hold the same tensors, up to the rounding of unlike hardware.

The tensors are read as one vector. Each short run of it is multiplied by a random factor, and the runs are summed
into a few thousand columns on the device. The host projects those columns onto random signs. No step is a matmul,
so TF32 and autocast change nothing.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from blake3 import blake3

from hivetrain.strategies.layout import Shape
from hivetrain.strategies.shards import WHOLE, Shards

# This is relative to the norm. Two kernels' sketches of the same values differ by about a tenth of it.
TOLERANCE = 5e-6
# Some devices flush denormal numbers to zero, so differences this small mean nothing.
_NEGLIGIBLE = 1e-30

_COLUMNS = 4096
# Many runs lie side by side in the columns, so that no single unlucky sum of factors hides a uniform shift.
_RUN_VALUES = 256
_CPU_SLICE_VALUES = 2**19
_ACCELERATOR_SLICE_VALUES = 2**23
# Row i holds the sign that each random byte gives its column in projection i.
_SIGNS = 2.0 * (np.arange(256) >> np.arange(8)[:, None] & 1) - 1.0


@torch.inference_mode()
def sketch(
    tensors: Sequence[torch.Tensor],
    seed: bytes,
    roots: bool = False,
    shards: Shards = WHOLE,
    shapes: Sequence[Shape] = (),
) -> tuple[float, ...]:
    """Return the L2 norm of all the tensors together, then eight random projections of them.

    `distance` measures differences against that norm, so sketch tensors of very different scales (weights, and each of
    an optimizer's moments) separately. With `roots`, each value counts as its square root, with its sign. That suits
    an optimizer's moments, whose small values move the weights as much as their large ones.

    A rank of a sharded peer gives its rows of tensors that have these `shapes`, and gets the sketch of the whole.
    """
    randomness = blake3(seed, derive_key_context="hivetrain fingerprint 1")
    stretches = [(0, tensors)] if shards.count == 1 else _place_rows(tensors, shapes, shards)

    def fold(gain: float) -> tuple[float, np.ndarray]:
        totals = np.zeros(_COLUMNS + 1)
        with np.errstate(invalid="ignore"):
            for start, stretch in stretches:
                totals += _fold(stretch, start, randomness, gain, roots)
        totals = shards.total(torch.from_numpy(totals)).numpy()
        return math.sqrt(totals[0]), totals[1:]

    norm, columns = fold(1.0)
    # The squares may have left fp32's range.
    gain = 2.0**-80 if norm == math.inf else 2.0**64 if norm < 1e-10 and columns.any() else 1.0
    if not shards.everywhere(gain == 1):
        norm, columns = fold(gain)
    by_byte = np.bincount(np.frombuffer(randomness.digest(_COLUMNS), np.uint8), weights=columns, minlength=256)
    with np.errstate(invalid="ignore"):
        return (norm / gain, *(_SIGNS * by_byte / gain).sum(axis=1).tolist())


def distance(mine: Sequence[float], theirs: Sequence[float], negligible: float = _NEGLIGIBLE) -> float:
    """Estimate how far apart two sketches' tensors are, relative to their norm. The sketches must have one seed.

    It is infinite if either sketch is malformed or not finite.
    """
    if not mine or len(mine) != len(theirs) or not all(map(math.isfinite, (*mine, *theirs))):
        return math.inf
    # Each number differs by about the distance between the two vectors, so their root mean square estimates it.
    apart, norm = math.dist(mine, theirs) / math.sqrt(len(mine)), min(mine[0], theirs[0])
    if apart <= negligible:
        return 0.0
    return apart / norm if norm > 0 else math.inf


def agree(mine: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether two sketches are of the same values, as far as rounding lets them tell."""
    return distance(mine, theirs) <= TOLERANCE


def _place_rows(
    tensors: Sequence[torch.Tensor], shapes: Sequence[Shape], shards: Shards
) -> list[tuple[int, Sequence[torch.Tensor]]]:
    """Pair each of a shard's tensors with the place of its first value in the whole vector."""
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    triples = zip(tensors, shapes, starts, strict=False)
    return [(start + shards.own_values(shape).start, [tensor]) for tensor, shape, start in triples if tensor.numel()]


def _fold(tensors: Sequence[torch.Tensor], start: int, randomness: blake3, gain: float, roots: bool) -> np.ndarray:
    """Return the squared norm and then the columns of the tensors times `gain`. They lie in the vector from `start`."""
    # Optimizers keep their step counters on the CPU, beside moments on the accelerator.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    totals = np.zeros(_COLUMNS + 1)
    on_device = []
    first_run = start // _COLUMNS * _COLUMNS // _RUN_VALUES
    before = torch.zeros(start % _COLUMNS, dtype=torch.float32, device=device)
    with np.errstate(invalid="ignore"):
        for values in _slices([before, *tensors], device):
            if roots:
                torch.copysign(values.abs().sqrt_(), values, out=values)
            runs = (values if gain == 1 else values.mul_(gain)).view(-1, _RUN_VALUES)
            squared_norm = torch.linalg.vector_norm(runs, dim=1).square_().sum(dim=0, keepdim=True)
            runs.mul_(_moved(_factors(randomness, first_run, runs.shape[0]), device))
            first_run += runs.shape[0]
            sums = torch.cat([squared_norm, values.view(-1, _COLUMNS).sum(dim=0)])
            # Slices are added in float64, so that rounding does not grow with the model.
            if sums.is_cpu:
                totals += sums.numpy()
            else:
                on_device.append(sums)
        if on_device:
            totals += torch.stack(on_device).cpu().numpy().sum(axis=0, dtype=np.float64)
    return totals


def _factors(randomness: blake3, first_run: int, count: int) -> torch.Tensor:
    """A column of factors, 0.5 to 1.5 in size and of either sign. None is near zero, so every value counts."""
    draws = np.frombuffer(randomness.digest(2 * count, seek=_COLUMNS + 2 * first_run), "<i2").astype(np.float32)
    return torch.from_numpy((draws / 2**15 + np.copysign(0.5, draws))[:, None])


def _slices(tensors: Sequence[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    """Copy the vector, slice by slice, into one fp32 buffer. Zeros pad the last slice to whole rows of columns."""
    limit = _CPU_SLICE_VALUES if device.type == "cpu" else _ACCELERATOR_SLICE_VALUES
    count = sum(tensor.numel() for tensor in tensors)
    padding = torch.zeros(-count % _COLUMNS, dtype=torch.float32, device=device)
    size = min(limit, count + padding.numel())
    buffer = torch.empty(size, dtype=torch.float32, device=device)
    pending: list[torch.Tensor] = []
    room = size
    for tensor in (*tensors, padding):
        for piece in _flat_pieces(tensor, limit):
            while piece.numel() > room:
                yield torch.cat([*pending, _moved(piece[:room], device)], out=buffer)
                piece, pending, room = piece[room:], [], size
            pending.append(_moved(piece, device))
            room -= piece.numel()
    if room < size:
        yield torch.cat(pending, out=buffer[: size - room])


def _flat_pieces(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """The values in row-major order, whatever the strides, copying at most `limit` of them at a time."""
    if tensor.is_contiguous() or tensor.numel() <= limit:
        yield tensor.flatten()
    else:
        for half in tensor.squeeze().chunk(2):
            yield from _flat_pieces(half, limit)


def _moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    values = values.float()
    return values if values.device == device else values.to(device, non_blocking=device.type == "cuda")
