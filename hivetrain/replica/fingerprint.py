"""A few numbers that tell whether two replicas hold the same tensors, up to the rounding of unlike hardware.

The tensors are read as one vector. Each short run of it is multiplied by a random factor, and the runs are summed
into a few thousand columns on the device. The host projects those columns onto random signs. No step is a matmul,
so TF32 and autocast change nothing.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from blake3 import blake3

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
def sketch(tensors: Sequence[torch.Tensor], seed: bytes, roots: bool = False) -> tuple[float, ...]:
    """Return the L2 norm of all the tensors together, then eight random projections of them.

    `distance` measures differences against that norm, so sketch tensors of very different scales (weights, and each of
    an optimizer's moments) separately. With `roots`, each value counts as its square root, with its sign. That suits
    an optimizer's moments, whose small values move the weights as much as their large ones.
    """
    randomness = blake3(seed, derive_key_context="hivetrain fingerprint 1")
    gain = 1.0
    norm, columns = _fold(tensors, randomness, gain, roots)
    if norm == math.inf or (norm < 1e-10 and columns.any()):
        # The squares left fp32's range.
        gain = 2.0**-80 if norm == math.inf else 2.0**64
        norm, columns = _fold(tensors, randomness, gain, roots)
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


def _fold(tensors: Sequence[torch.Tensor], randomness: blake3, gain: float, roots: bool) -> tuple[float, np.ndarray]:
    """Return the norm and the columns of the tensors times `gain`."""
    # Optimizers keep their step counters on the CPU, beside moments on the accelerator.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    totals = np.zeros(_COLUMNS + 1)
    on_device = []
    first_run = 0
    with np.errstate(invalid="ignore"):
        for values in _slices(tensors, device):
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
    return math.sqrt(totals[0]), totals[1:]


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
