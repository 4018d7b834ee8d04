"""The settings that the founder signs and every member follows."""

import math
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from hivetrain.config.addresses import read_standbys
from hivetrain.config.base import check_line, quote
from hivetrain.config.registry import REGISTRIES
from hivetrain.config.strategy import StrategySettings
from hivetrain.config.trust import TrustSettings
from hivetrain.errors import ConfigError

_STEPS_LATE_WITH_QUOTAS = 8


class RunSettings(TrustSettings, StrategySettings):
    run_id: str = Field(min_length=1, max_length=200, description="The run's name.")
    target_batch_size: int | None = Field(
        default=None, gt=0, description="Samples, over all peers, that make one step."
    )
    window_seconds: float | None = Field(
        default=None, ge=0.01, le=86400, description="End a round after this long, even if it is short of its samples."
    )
    batch_size_lead: int = Field(default=0, ge=0, description="Close a round this many samples before the target.")
    max_grad_norm: float | None = Field(
        default=None, gt=0, description="Clip the averaged gradient, or that of each local step, to this norm."
    )
    max_staleness: int | None = Field(
        default=None, ge=0, description="Most steps by which a micro-batch may be late; by default it suits the run."
    )
    overlap: bool = Field(default=False, description="Go on computing during the exchange; updates come a step late.")
    min_peers: int = Field(default=1, ge=1, description="Training peers that must join before the first step.")
    max_steps: int | None = Field(default=None, gt=0, description="The step that ends the run.")
    max_tokens: int | None = Field(default=None, gt=0, lt=2**60, description="End the run after this many tokens.")
    num_train_epochs: float | None = Field(
        default=None, gt=0, le=1e9, description="End the run after this many passes over the data."
    )
    samples_per_epoch: int | None = Field(
        default=None,
        gt=0,
        lt=2**50,
        description="For a loop of your own: the samples in its data. A task counts its own.",
    )
    tokens_per_sample: int | None = Field(
        default=None,
        gt=0,
        description="The tokens that a sample counts for; by default, a text task's sequence_length.",
    )
    averaging_timeout: float = Field(
        default=120.0, gt=0, description="Most seconds that a round waits for a peer's next part."
    )
    standbys: list[str] | None = Field(
        default=None, description="Who takes over from a lost leader: peer ids in order, all, or none."
    )

    def is_standby(self, peer: str) -> bool:
        return self.standbys is not None and (peer in self.standbys or self.standbys == ["all"])

    @property
    def has_rounds_that_end(self) -> bool:
        return bool(self.target_batch_size or self.window_seconds or self.window_blocks)

    @property
    def overlaps(self) -> bool:
        return self.overlap or self.streams

    @property
    def looks_ahead(self) -> bool:
        """Whether gradients that will be late are computed at weights that are a step ahead."""
        return self.overlaps and not self.steps_locally

    @property
    def has_quotas(self) -> bool:
        """Whether the leader divides each step's samples among the trainers, so that their gradients are on time."""
        return not (self.steps_locally or self.overlaps)

    @property
    def staleness_limit(self) -> int:
        """The most steps by which a micro-batch may be late. Overlap makes each a step late, so it adds one."""
        # Quotas keep late work to a small share, but a validator has to keep the weights of each step allowed.
        default = _STEPS_LATE_WITH_QUOTAS if self.has_quotas and not self.is_validated else 1
        return (default if self.max_staleness is None else self.max_staleness) + self.overlaps

    @property
    def takes_async_uploads(self) -> bool:
        """Whether an async upload can join a later round, which it cannot if that round covers other values."""
        return self.staleness_limit > 0 and not self.takes_turns

    @property
    def round_samples(self) -> float:
        """The samples at which a round opens."""
        return math.inf if self.target_batch_size is None else self.target_batch_size - self.batch_size_lead

    def is_dense(self, step: int, last_step: int | None) -> bool:
        """Whether this step covers every value, in a run whose other rounds cover only some."""
        at_interval = self.dense_round_interval is not None and step % self.dense_round_interval == 0
        return self.takes_turns and (at_interval or step == last_step)

    @property
    def flushes_densely(self) -> bool:
        """Whether a flush is a dense round. A validator can read only what the strategy's own codec wrote."""
        return self.takes_turns or (bool(self.traits.dense_round_settings) and not self.is_validated)

    @property
    def in_dense_rounds(self) -> Self:
        """The settings that decide a dense round's codec."""
        changes = self.traits.dense_round_settings
        return self.model_copy(update=changes) if changes else self

    def tokens_in(self, samples: int) -> int | None:
        return None if self.tokens_per_sample is None else samples * self.tokens_per_sample

    def epoch_at(self, samples: int) -> float | None:
        return None if self.samples_per_epoch is None else samples / self.samples_per_epoch

    @property
    def max_samples(self) -> int | None:
        if self.num_train_epochs is None or self.samples_per_epoch is None:
            return None
        return max(1, round(self.num_train_epochs * self.samples_per_epoch))

    def is_spent(self, samples: int, tokens: int) -> bool:
        """Whether the run has trained on all the epochs or the tokens that it was to."""
        return samples >= (self.max_samples or math.inf) or tokens >= (self.max_tokens or math.inf)

    @property
    def expected_steps(self) -> int | None:
        """About how long the run is, if its settings tell."""
        step_samples = self.target_batch_size or 0
        ends = (self.max_tokens, self.tokens_in(step_samples)), (self.max_samples, step_samples), (self.max_steps, 1)
        return min((-(-end // each_step) for end, each_step in ends if end and each_step), default=None)

    @property
    def most_samples(self) -> int | None:
        """About how many samples the run trains on, if that is known before its data is."""
        by_tokens = self.max_tokens and self.tokens_per_sample and self.max_tokens // self.tokens_per_sample
        by_steps = self.max_steps and self.target_batch_size and self.max_steps * self.target_batch_size
        return None if self.num_train_epochs else min(filter(None, (by_tokens, by_steps)), default=None)

    def with_epoch(self, samples: int | None) -> Self:
        """Return these settings with the task's epoch length, if it has one."""
        return self if samples is None else self.model_copy(update={"samples_per_epoch": samples})

    def require_countable_end(self) -> None:
        if self.max_tokens is not None and self.tokens_per_sample is None:
            raise ConfigError("max_tokens needs to know how many tokens a sample has; set tokens_per_sample")
        if self.num_train_epochs is not None and self.samples_per_epoch is None:
            raise ConfigError(
                "num_train_epochs needs to know how many samples the data has; "
                "set num_samples in a task of your own, or samples_per_epoch for a loop of your own"
            )

    def require_checkable_work(self) -> None:
        """A validator's thresholds were measured on the built-in methods, and might ban honest users of another."""
        for setting, registry in REGISTRIES.items():
            if self.is_validated and (name := getattr(self, setting)) not in registry.built_in:
                raise ConfigError(
                    f"a validator cannot check work under the {registry.noun} {quote(name)}; "
                    "use a built-in one, or set validators to none"
                )

    @field_validator("run_id")
    @classmethod
    def _check_run_id(cls, value: str) -> str:
        return check_line(value)

    @field_validator("standbys", mode="before")
    @classmethod
    def _read_standbys(cls, value: Any) -> list[str] | None:
        return None if value is None else read_standbys(value)

    @model_validator(mode="after")
    def _check_lead(self) -> Self:
        if self.target_batch_size and self.batch_size_lead >= self.target_batch_size:
            raise ValueError(
                f"batch_size_lead ({self.batch_size_lead}) would close each round before its first sample; "
                f"make it less than target_batch_size ({self.target_batch_size})"
            )
        return self
