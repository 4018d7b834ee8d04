"""A recipe's learning rate, as a function of how far the run has come in steps, epochs or tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch

from hivetrain.config.run import RunSettings
from hivetrain.config.schedule import ScheduleSettings
from hivetrain.protocol.dataset import DataProgress, PhaseStart
from hivetrain.replica.lr_schedule import SampleScheduler

# So that rounding does not put a stage's first step in the stage before.
_NUDGE = 1e-9


class Ends(NamedTuple):
    """Where the run ends. These are run settings and not part of the job, so that a restart can change them."""

    max_steps: int | None = None
    max_tokens: int | None = None
    tokens_per_sample: int | None = None
    target_batch_size: int | None = None
    max_samples: int | None = None

    @classmethod
    def of(cls, settings: RunSettings) -> Self:
        return cls(*(getattr(settings, name) for name in cls._fields))


def build_scheduler(
    optimizer: torch.optim.Optimizer, settings: ScheduleSettings, ends: Callable[[], Ends]
) -> SampleScheduler:
    return SampleScheduler(
        optimizer,
        lambda steps, last: rate_factor(settings, ends(), steps, last.total_samples, last.data),
        settings.model_dump(include=set(ScheduleSettings.model_fields)),
    )


def rate_factor(
    settings: ScheduleSettings, ends: Ends, steps: int, samples: int, data: DataProgress | None = None
) -> float:
    """Return the factor on the learning rate for the next step. With several ends, the nearest sets the schedule."""
    data = data or DataProgress(samples=samples, tokens=samples * (ends.tokens_per_sample or 0))
    start = data.phase or PhaseStart()
    steps, samples, tokens = steps - start.step, data.samples - start.samples, data.tokens - start.tokens
    if settings.warmup_tokens:
        step_tokens = tokens / steps if steps else (ends.target_batch_size or 1) * (ends.tokens_per_sample or 0)
        done, stride, warmup = tokens, step_tokens, settings.warmup_tokens
    else:
        done, stride, warmup = steps, 1, settings.warmup_steps
    if done < warmup:
        return min(1.0, (done + stride) / warmup)
    of_the_run = max(
        count / max(1, (end or math.inf) - first)
        for count, end, first in zip(
            (steps, samples, tokens), (ends.max_steps, ends.max_samples, ends.max_tokens), start, strict=True
        )
    )
    warmup_share = of_the_run * warmup / done if warmup else 0.0
    return _decayed(settings, 1.0 if of_the_run >= 1 else (of_the_run - warmup_share) / (1 - warmup_share))


def _decayed(settings: ScheduleSettings, progress: float) -> float:
    floor, cycles = settings.min_lr_ratio, settings.cycles
    stage = min(math.floor(progress * cycles + _NUDGE), cycles - 1)
    match settings.schedule:
        case "constant":
            return 1.0
        case "step":
            return floor ** (stage / max(1, cycles - 1))
        case "linear":
            left = 1 - progress
        case "wsd":
            left = min(1.0, (1 - progress) / settings.decay_share)
        case "cosine":
            left = (1 + math.cos(math.pi * progress)) / 2
        case "cosine_restarts":
            left = (1 + math.cos(math.pi * (progress * cycles - stage))) / 2
    return floor + (1 - floor) * left
