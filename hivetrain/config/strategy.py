"""What peers contribute to a round, and how the result is applied. docs/strategies.md says how to choose."""

import math
from typing import Any, Literal

from pydantic import Field, field_validator

from hivetrain.config.base import Settings

# hivemind's names for its codecs.
_CODEC_ALIASES = {"float16": "fp16", "meanstd_16bit": "fp16", "bfloat16": "bf16", "blockwise_8bit": "int8"}

# The settings that only some strategies read.
_READ_BY = {
    "compression": ("gradients", "diloco", "slices"),
    "local_batch_size": ("diloco", "sparse", "slices"),
    "outer_learning_rate": ("diloco", "sparse"),
    "outer_momentum": ("diloco", "sparse"),
    "fragments": ("diloco",),
    "top_k": ("sparse",),
    "error_decay": ("sparse",),
    "error_lookahead": ("sparse",),
    "slice_fraction": ("slices",),
    "dense_interval": ("slices",),
}
_MEAN_TOP_K_FACTOR = 8

# DiLoCo's defaults, by the outer steps in the run. Two were tuned on the reference job; the last is published.
_OUTER_STEPS = ((30, 1.0, 0.0), (120, 1.0, 0.3), (3000, 0.7, 0.9))


class StrategySettings(Settings):
    strategy: Literal["gradients", "diloco", "sparse", "slices"] = Field(
        default="gradients", description="What peers contribute to a round."
    )
    compression: Literal["none", "fp16", "bf16", "int8", "int4"] = Field(
        default="int8", description="How updates travel; sparse has its own form."
    )
    local_batch_size: int | None = Field(
        default=None, gt=0, description="Samples in one of a peer's local steps; by default, one micro-batch."
    )
    outer_learning_rate: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="diloco and sparse: scales the mean update; by default it suits the run.",
    )
    outer_momentum: float | None = Field(
        default=None, ge=0, lt=1, description="diloco and sparse: Nesterov momentum; by default it suits the run."
    )
    fragments: int = Field(
        default=1, ge=1, le=1024, description="diloco: stream the model in this many pieces, which take turns."
    )
    top_k: int = Field(default=128, ge=1, le=4096, description="sparse: how many of each 4,096 values a peer sends.")
    error_decay: float = Field(
        default=0.95, ge=0, le=1, description="sparse: the share of unsent progress that outlasts a round."
    )
    error_lookahead: float = Field(
        default=0.4, ge=0, le=1, description="sparse: the share of unsent progress that stays in a peer's own weights."
    )
    slice_fraction: float = Field(
        default=0.01, gt=0, le=1, description="slices: the share of each tensor that a round averages."
    )
    dense_interval: int | None = Field(
        default=None,
        gt=0,
        description="slices: steps between rounds that average everything; by default, checkpoints'.",
    )

    @property
    def steps_locally(self) -> bool:
        return self.strategy != "gradients"

    @property
    def streams(self) -> bool:
        return self.strategy == "diloco" and self.fragments > 1

    @property
    def takes_turns(self) -> bool:
        """Whether a round covers only some of the values, and another round others."""
        return self.streams or self.strategy == "slices"

    @property
    def mean_top_k(self) -> int:
        """A reducer's second top-k, which bounds the download however many peers there are."""
        return min(4096, _MEAN_TOP_K_FACTOR * self.top_k)

    def outer_step(self, max_steps: int | None) -> tuple[float, float]:
        """The outer learning rate and momentum. High momentum pays off only over many steps."""
        if self.strategy not in _READ_BY["outer_momentum"]:
            return 1.0, 0.0
        rate, momentum = _diloco_defaults(max_steps, self.fragments) if self.strategy == "diloco" else (1.0, 0.0)
        return self.outer_learning_rate or rate, momentum if self.outer_momentum is None else self.outer_momentum

    def unread(self) -> list[str]:
        """The settings that were changed from their defaults in vain."""
        changed = (name for name in _READ_BY if getattr(self, name) != StrategySettings.model_fields[name].default)
        return [name for name in changed if self.strategy not in _READ_BY[name]]

    @field_validator("strategy", "compression", mode="before")
    @classmethod
    def _read_name(cls, value: Any) -> Any:
        return _CODEC_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _diloco_defaults(max_steps: int | None, fragments: int) -> tuple[float, float]:
    """A run with no stated end counts as fairly short, since that is safe in a long one and not the reverse."""
    shortest, short, long = _OUTER_STEPS
    steps = short[0] if max_steps is None else min(max(max_steps / fragments, shortest[0]), long[0])
    low, high = (shortest, short) if steps < short[0] else (short, long)
    along = math.log(steps / low[0]) / math.log(high[0] / low[0])
    return round(low[1] + along * (high[1] - low[1]), 3), round(low[2] + along * (high[2] - low[2]), 3)
