"""How the learning rate moves over a run."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hivetrain.config.base import Settings


class ScheduleSettings(Settings):
    schedule: Literal["cosine", "linear", "cosine_restarts", "step", "wsd", "constant"] = Field(
        default="cosine", description="How the learning rate falls toward the run's end."
    )
    warmup_steps: int = Field(default=0, ge=0, description="Steps over which the learning rate rises.")
    warmup_tokens: int = Field(default=0, ge=0, description="Tokens over which it rises, in place of warmup_steps.")
    min_lr_ratio: float = Field(
        default=0.1, ge=0, le=1, description="The share of the learning rate that is left at the run's end."
    )
    cycles: int = Field(default=3, gt=0, description="cosine_restarts and step: the equal stages after the warm-up.")
    decay_share: float = Field(
        default=0.2, gt=0, le=1, description="wsd: the share of the run after the warm-up in which the rate falls."
    )

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.warmup_steps and self.warmup_tokens:
            raise ValueError("warmup_steps and warmup_tokens both say how long to warm up; set one of them to 0")
        if self.schedule == "step" and not self.min_lr_ratio:
            raise ValueError("the step schedule falls to min_lr_ratio by equal factors; set it above 0")
        return self
