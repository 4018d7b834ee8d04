"""What peers contribute to a round, and how the result is applied. docs/strategies.md says how to choose."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator

from hivetrain.config.base import Settings, quote
from hivetrain.config.registry import CODECS, REGISTRIES, STRATEGIES, MissingNameError, traits_of
from hivetrain.config.strategy_traits import StrategyTraits
from hivetrain.errors import ConfigError

# hivemind's names for its codecs.
_CODEC_ALIASES = {"float16": "fp16", "meanstd_16bit": "fp16", "bfloat16": "bf16", "blockwise_8bit": "int8"}

AUTO = "auto"
_DEFAULT_OUTER_OPTIMIZER = "nesterov"
_MEAN_TOP_K_FACTOR = 8

# DiLoCo's defaults, by the outer steps in the run. Two were tuned on the reference job; the last is published.
_OUTER_STEPS = ((30, 1.0, 0.0), (120, 1.0, 0.3), (3000, 0.7, 0.9))
# Muon gains from this much even in 30 outer steps, where AdamW loses by it.
_LEAST_MOMENTUM_WITH_MUON = 0.6
_LOOKAHEAD, _LOOKAHEAD_WITH_MUON = 0.4, 0.7
# Past about this many peers, most positions have several senders, whose values are averaged and so add up no further.
_MOST_SPARSE_SENDERS = 24


class StrategySettings(Settings):
    strategy: str = Field(
        default="gradients", description=f"What peers contribute to a round: {', '.join(STRATEGIES.built_in)} or auto."
    )
    compression: str = Field(
        default="int8", description=f"How updates travel: {', '.join(CODECS.built_in)}; sparse has its own form."
    )
    local_batch_size: int | None = Field(
        default=None, gt=0, description="Samples in one of a peer's local steps; by default, one micro-batch."
    )
    outer_optimizer: str = Field(
        default=_DEFAULT_OUTER_OPTIMIZER,
        exclude_if=lambda name: name == _DEFAULT_OUTER_OPTIMIZER,
        description="diloco and sparse: steps the shared weights on the mean update.",
    )
    outer_learning_rate: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="diloco and sparse: scales the mean update; by default it suits the run.",
    )
    outer_momentum: float | None = Field(
        default=None, ge=0, lt=1, description="diloco and sparse: the outer momentum; by default it suits the run."
    )
    fragments: int = Field(
        default=1, ge=1, le=1024, description="diloco: stream the model in this many pieces, which take turns."
    )
    top_k: int = Field(default=128, ge=1, le=4096, description="sparse: how many of each 4,096 values a peer sends.")
    error_decay: float = Field(
        default=0.95, ge=0, le=1, description="sparse: the share of unsent progress that outlasts a round."
    )
    error_lookahead: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="sparse: the share of unsent progress that stays in a peer's weights; by default it suits the run.",
    )
    slice_fraction: float = Field(
        default=0.01, gt=0, le=1, description="slices: the share of each tensor that a round averages."
    )
    dense_interval: int | None = Field(
        default=None,
        gt=0,
        description="slices: steps between rounds that average everything; by default, checkpoints'.",
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], labels: Mapping[str, str] | None = None) -> Self:
        """An unknown name in a manifest is a mismatch with the run. Here the user typed it, so list the choices."""
        try:
            return super().parse(values, labels)
        except MissingNameError as error:
            setting = error.registry.setting
            *others, last = map(quote, error.registry.names())
            choices = f"{', '.join(others)} or {last}" if others else last
            raise ConfigError(
                f"{(labels or {}).get(setting, setting)}: {quote(error.name)} will not do; "
                f"it should be {choices}; to add your own, see docs/extending.md"
            ) from None

    @property
    def traits(self) -> StrategyTraits:
        return traits_of(self.strategy)

    @property
    def steps_locally(self) -> bool:
        return self.traits.steps_locally

    @property
    def streams(self) -> bool:
        """Whether each round exchanges the next fragment of the model while the peers go on computing."""
        return self.fragments > 1 and "fragments" in self.traits.reads

    @property
    def takes_turns(self) -> bool:
        """Whether a round covers only some of the values, and another round others."""
        return self.streams or self.traits.takes_turns

    @property
    def dense_round_interval(self) -> int | None:
        """The steps between rounds that cover every value, if the strategy has such rounds at an interval."""
        return self.dense_interval if "dense_interval" in self.traits.reads else None

    @property
    def codec_name(self) -> str:
        """How updates travel, for people to read. A strategy that has its own codec gives it its name."""
        return self.compression if "compression" in self.traits.reads else self.strategy

    @property
    def mean_top_k(self) -> int:
        """A reducer's second top-k, which bounds the download however many peers there are."""
        return min(4096, _MEAN_TOP_K_FACTOR * self.top_k)

    def outer_step(
        self, max_steps: int | None, optimizer: str = "", samples: Sequence[int] = ()
    ) -> tuple[float, float]:
        """The outer learning rate and momentum, given the inner optimizer's class and each peer's samples in the round.

        High momentum pays off only over many steps.
        """
        if "outer_momentum" not in self.traits.reads:
            return 1.0, 0.0
        rate, momentum = _diloco_defaults(max_steps, self.fragments) if self.traits.tunes_outer_step else (1.0, 0.0)
        if self.traits.tunes_outer_step and optimizer == "Muon":
            momentum = max(momentum, _LEAST_MOMENTUM_WITH_MUON)
        if self.traits.is_sparse:
            rate = _sparse_rate(samples)
        return self.outer_learning_rate or rate, momentum if self.outer_momentum is None else self.outer_momentum

    def flush_rate(self, samples: Sequence[int], dense: bool) -> float:
        """A flush applies the plain mean, unless it travels in the sparse form."""
        return _sparse_rate(samples) if self.traits.is_sparse and not dense else 1.0

    def lookahead(self, optimizer: str) -> float:
        """`error_lookahead`, given the name of the inner optimizer's class."""
        default = _LOOKAHEAD_WITH_MUON if optimizer == "Muon" else _LOOKAHEAD
        return default if self.error_lookahead is None else self.error_lookahead

    def unread(self) -> list[str]:
        """The settings that were changed from their defaults, although the strategy does not use them."""
        fields, used = StrategySettings.model_fields, {"strategy", *self.traits.reads}
        return [name for name, field in fields.items() if name not in used and getattr(self, name) != field.default]

    @field_validator(*REGISTRIES)
    @classmethod
    def _read_name(cls, value: str, info: ValidationInfo) -> str:
        registry, name = REGISTRIES[str(info.field_name)], value.lower()
        if registry is CODECS:
            name = _CODEC_ALIASES.get(name, name)
        if registry is STRATEGIES and name == AUTO:
            raise ValueError(
                "only a coordinator with a config can choose one; name a strategy, as `hivetrain plan` advises"
            )
        if name not in registry:
            # This is not a ValueError, so pydantic lets it reach whoever is reading the manifest.
            raise MissingNameError(registry, name)
        return name


def _sparse_rate(samples: Sequence[int]) -> float:
    """Peers mostly send different positions, so their noise adds up, and the more of them the smaller the step."""
    # A peer with few samples adds little noise, and counts as a fraction of one.
    peers = sum(samples) ** 2 / sum(each**2 for each in samples) if any(samples) else 1
    return round(1 / math.cbrt(min(peers, _MOST_SPARSE_SENDERS)), 3)


def _diloco_defaults(max_steps: int | None, fragments: int) -> tuple[float, float]:
    """Interpolate the defaults by the run's length. With no stated end, assume a short run, which is the safe error."""
    shortest, short, long = _OUTER_STEPS
    steps = short[0] if max_steps is None else min(max(max_steps / fragments, shortest[0]), long[0])
    low, high = (shortest, short) if steps < short[0] else (short, long)
    along = math.log(steps / low[0]) / math.log(high[0] / low[0])
    return round(low[1] + along * (high[1] - low[1]), 3), round(low[2] + along * (high[2] - low[2]), 3)
