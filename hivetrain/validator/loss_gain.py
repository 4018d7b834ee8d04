"""The check for local steps, which cannot be replayed: does the update help the peer's own batches more than others?"""

import math
import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hivetrain.compression import Codec
from hivetrain.protocol.commit import Share
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.strategies.layout import Layout
from hivetrain.validator.scratch_model import ScratchModel
from hivetrain.validator.step_record import PASSED, UNCHECKED, VOID, Result, StepRecord, Weights

# The trial step, as a share of the outer step. A whole one can overshoot with a single peer's update.
_STEP = 0.2
_FIRST_BATCHES, _MOST_SAMPLES, _LARGEST_BATCH = 10, 2048, 8
# Thresholds of significance, in standard errors.
_NONE, _CLEAR, _BEYOND_DOUBT = 1.5, 2.5, 3.5
# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = 1.25
_KEPT, _USUAL = 0.7, 0.7
# With no other peer to compare with, this many first checks do not count, since a second peer may yet be picked.
_FIRST_CHECKS = 4
_CHECKS_FOR_A_STANDARD = 12


class Gains(NamedTuple):
    """The fall in loss that a small step along an update brings: the medians over batches."""

    own: float
    other: float
    # In standard errors: by how much `own` is above `other`, and above zero.
    advantage: float
    benefit: float
    is_exhaustive: bool

    @property
    def shows_own_data(self) -> bool:
        return self.advantage > _CLEAR and self.own > 0


class LossGain:
    """Compares each peer with the others, since how clearly honest work shows depends on the job and its progress."""

    def __init__(self, scratch: ScratchModel, codec: Codec, layout: Layout, local_batch_size: int) -> None:
        self._local_batch_size = local_batch_size
        self._checks = 0
        self._scratch, self._codec, self._layout = scratch, codec, layout
        self._random = random.SystemRandom()
        # For each peer, moving averages of whether its own data showed, and of whether its update helped.
        self._habits: dict[str, tuple[float, float]] = {}

    def check(self, record: StepRecord, share: Share) -> Result:
        # A flush may take earlier progress with no new samples.
        if not share.samples or (weights := record.weights.get(share.base_step)) is None:
            return UNCHECKED
        gains = self.measure(share, weights, self._stepped(record, share, weights))
        others = [habits for peer, habits in self._habits.items() if peer != share.peer]
        # A peer with far less work than the others sends mostly what it has saved up from earlier batches.
        is_small = share.samples < max(record.typical_samples / 2, 2 * self._local_batch_size)
        # A small share does not set the standard for others, since a sample or two show far more clearly than many.
        if share.samples >= record.typical_samples / 2:
            self._note(share.peer, gains)
        self._checks += 1
        if gains.shows_own_data:
            return PASSED
        if not others:
            return VOID if self._checks > _FIRST_CHECKS else UNCHECKED
        others_show, others_help = (statistics.median(each) >= _USUAL for each in zip(*others, strict=True))
        if others_help and (gains.benefit < -_CLEAR or (gains.own == 0 and share.samples >= self._local_batch_size)):
            return Result("wrong", f"its update does not lower the loss on its own batches ({-gains.own:+.2g})")
        # Where honest work shows only now and then, a few lucky checks of a few peers are no standard.
        is_settled = self._checks > _CHECKS_FOR_A_STANDARD and statistics.median_low(s for s, _ in others) >= _USUAL
        if is_settled and gains.advantage < _NONE and gains.is_exhaustive and not is_small:
            return Result(
                "weak", f"its update helps its own batches ({gains.own:.2g}) no more than others ({gains.other:.2g})"
            )
        return PASSED if gains.benefit > _CLEAR and not others_show else VOID

    def _note(self, peer: str, gains: Gains) -> None:
        now = float(gains.shows_own_data), float(gains.own > 0)
        show, helped = (
            _KEPT * old + (1 - _KEPT) * new for old, new in zip(self._habits.pop(peer, now), now, strict=True)
        )
        self._habits[peer] = show, helped
        if len(self._habits) > MAX_MEMBERS:
            del self._habits[next(iter(self._habits))]

    def _stepped(self, record: StepRecord, share: Share, weights: Weights) -> Weights:
        commit, update = record.entry.commit, record.update_of(share.peer, self._codec)
        rate = _STEP * (commit.outer.learning_rate if commit.outer else 1)
        stepped = [tensor.clone() for tensor in weights]
        for piece in self._layout.pieces(commit.parent_head, commit.dense):
            with piece.editing(stepped[piece.parameter]) as values:
                values -= rate * piece.from_round_order(update[piece.span])
        return stepped

    def measure(self, share: Share, before: Weights, after: Weights) -> Gains:
        """Measure the gains on twice as many batches each time, until the answer is clear.

        The other batches follow the peer's own in the run's order, so they come from the same shards.
        """
        indices = list(share.indices())
        size = max(1, min(_LARGEST_BATCH, share.samples // (2 * _FIRST_BATCHES)))
        starts = range(0, len(indices) - size + 1, size)
        tested = [
            indices[at : at + size] for at in self._random.sample(starts, min(len(starts), _MOST_SAMPLES // size))
        ]
        ahead = max(indices) + 1 + self._random.randrange(4 * share.samples)
        own = other = torch.empty(0, dtype=torch.float64)
        while True:
            batches = max(_FIRST_BATCHES, len(other))
            theirs = tested[len(own) : len(own) + batches]
            unseen = range(ahead + len(other) * size, ahead + (len(other) + batches) * size, size)
            gains = self._gains([*theirs, *(range(first, first + size) for first in unseen)], before, after)
            own, other = torch.cat([own, gains[: len(theirs)]]), torch.cat([other, gains[len(theirs) :]])
            result = _summed_up(own, other, is_exhaustive=share.samples <= _MOST_SAMPLES)
            if len(own) == len(tested) or result.advantage > _BEYOND_DOUBT or result.benefit < -_BEYOND_DOUBT:
                return result

    def _gains(self, samples: Sequence[Sequence[int]], before: Weights, after: Weights) -> torch.Tensor:
        batches = [self._scratch.batch(indices) for indices in samples]
        self._scratch.load(before)
        losses = self._scratch.losses(batches)
        self._scratch.load(after)
        # An update that makes the loss overflow has raised it.
        return (losses - self._scratch.losses(batches)).nan_to_num(-1e9).clamp(-1e9, 1e9) * losses.isfinite()


def _summed_up(own: torch.Tensor, other: torch.Tensor, is_exhaustive: bool) -> Gains:
    """Summarise by medians, so that a few batches that were really trained on do not vouch for many that were not."""
    middle, others_middle = float(own.quantile(0.5)), float(other.quantile(0.5))
    error = _MEDIAN_ERROR * max(float(other.std()), 1e-3 * abs(middle), 1e-12)
    advantage = (middle - others_middle) / (error * math.sqrt(1 / len(own) + 1 / len(other)))
    return Gains(middle, others_middle, advantage, middle / (error / math.sqrt(len(own))), is_exhaustive)
