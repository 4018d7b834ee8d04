"""The check for `gradients`: compute the peer's gradient again, and compare the two."""

import functools
import itertools
import secrets
from collections.abc import Callable, Iterator

import torch

from hivetrain.compression import Codec
from hivetrain.errors import HivetrainError
from hivetrain.protocol.commit import Share
from hivetrain.strategies.gradients import GradientAccumulator
from hivetrain.strategies.look_ahead import ahead_of
from hivetrain.validator.scratch_model import ScratchModel
from hivetrain.validator.step_record import PASSED, UNCHECKED, Result, StepRecord, Weights

# An error within this share of the gradient's norm passes at once, since bf16 and other kernels explain it.
_ROUNDING = 0.03
_CODEC_MARGIN = 1.5
# The error may be this multiple of the dropout noise, or this share of the way from that to other batches' gradient.
_NOISE_MARGIN, _WAY_TO_OTHER_DATA = 1.3, 0.35
_LARGEST_SIZE_RATIO = 2.0
_WEIGHT_MARGIN = 1.01


class Replay:
    def __init__(self, scratch: ScratchModel, codec: Codec, looks_ahead: Callable[[], bool]) -> None:
        """A restarted founder may turn `overlap` on or off, so `looks_ahead` is asked at each check."""
        self._scratch, self._codec, self._looks_ahead = scratch, codec, looks_ahead
        self._accumulator = GradientAccumulator(scratch.trained)

    def check(self, record: StepRecord, share: Share) -> Result:
        steps = {each.step for each in share.batches}
        if not _is_consistent(share) or not steps <= set(range(share.base_step, record.entry.commit.step)):
            return Result("wrong", "its micro-batches do not add up to the samples that it claims")
        if share.ahead and not self._looks_ahead():
            return Result("wrong", "it claims to have looked ahead, in a run that does not")
        steps |= {each.step - 1 for place, each in enumerate(share.batches) if place in share.ahead}
        if not steps <= record.weights.keys():
            return UNCHECKED
        sent, work = record.update_of(share.peer, self._codec), record.work[share.peer]
        try:
            own, weight = self._gradient(record, share)
        except (ValueError, RuntimeError) as failure:
            if isinstance(failure, HivetrainError):
                raise
            return Result("weak", f"its micro-batches cannot be computed as it states them ({type(failure).__name__})")
        if not own.isfinite().all():
            return UNCHECKED
        if max(contribution.weight for contribution, _ in work.values()) > _WEIGHT_MARGIN * weight:
            return Result("wrong", f"it claimed more weight than the {weight:g} that its batches have")
        size, error = _norm(own), _norm(sent - own)
        if error <= _ROUNDING * size:
            return PASSED
        allowed = _CODEC_MARGIN * _norm(self._as_sent(record, share, own) - own)
        if error <= allowed + _ROUNDING * size:
            return PASSED
        if not size / _LARGEST_SIZE_RATIO <= _norm(sent) <= size * _LARGEST_SIZE_RATIO:
            return Result(
                "wrong", f"its gradient is {_norm(sent) / max(size, 1e-30):.3g} times the size of its batches'"
            )
        # Another kind of device draws other dropout, so the yardstick is how far apart two honest results can be.
        noise = _norm(self._gradient(record, share, salt=1 + secrets.randbits(60))[0] - own)
        spread = _norm(self._gradient(record, share, shift=share.claimed_samples)[0] - own)
        if error <= allowed + max(_NOISE_MARGIN * noise, noise + _WAY_TO_OTHER_DATA * (spread - noise)):
            return PASSED
        cosine = float(torch.cosine_similarity(sent.double(), own.double(), dim=0, eps=1e-60))
        return Result("wrong", f"its gradient is not that of its batches (cosine {cosine:.2f})")

    def _gradient(self, record: StepRecord, share: Share, salt: int = 0, shift: int = 0) -> tuple[torch.Tensor, float]:
        """Compute the peer's gradient again, zeroed in the parts that the validator lacks, and return it with its
        weight.
        """
        total = 0.0
        self._accumulator.flat.zero_()
        self._scratch.unload()
        weights_at = functools.lru_cache(1)(functools.partial(self._weights_at, record))
        for indices, step, is_ahead in _micro_batches(share):
            self._scratch.load(weights_at(step, is_ahead))
            while indices:
                gradients, weight, done = self._scratch.gradients([index + shift for index in indices], salt)
                if weight:
                    self._accumulator.add(gradients, weight / (total + weight), first=not total)
                indices, total = indices[done:], total + weight
        flat = self._accumulator.flat.to("cpu", copy=True)
        for part, positions in enumerate(record.parts):
            if part not in record.work[share.peer]:
                flat[positions.start : positions.stop] = 0
        return flat, total

    def _weights_at(self, record: StepRecord, step: int, is_ahead: bool) -> Weights:
        weights, trained = record.weights[step], len(self._scratch.trained)
        if not is_ahead:
            return weights
        return [*map(ahead_of, weights[:trained], record.weights[step - 1]), *weights[trained:]]

    def _as_sent(self, record: StepRecord, share: Share, gradient: torch.Tensor) -> torch.Tensor:
        rounded = gradient.clone()
        for part in record.work[share.peer]:
            values = rounded[record.parts[part].start : record.parts[part].stop]
            self._codec.decode(self._codec.encode(values), values)
        return rounded


def _norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _is_consistent(share: Share) -> bool:
    return sum(each.number * each.size for each in share.batches) == share.claimed_samples


def _micro_batches(share: Share) -> Iterator[tuple[list[int], int, bool]]:
    """Yield each micro-batch's sample indices, the step of its weights, and whether it looked ahead."""
    indices = share.indices()
    for place, (number, size, step) in enumerate(share.batches):
        for _ in range(number):
            yield list(itertools.islice(indices, size)), step, place in share.ahead
