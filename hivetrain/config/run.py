"""The settings that the founder signs and every member follows."""

from typing import Literal

from pydantic import Field

from hivetrain.config.base import Settings


class RunSettings(Settings):
    run_id: str = Field(min_length=1, max_length=200, description="The run's name.")
    target_batch_size: int = Field(gt=0, description="Samples, over all peers, that make one step.")
    batch_size_lead: int = Field(default=0, ge=0, description="Close a round this many samples before the target.")
    compression: Literal["none", "fp16", "bf16", "int8"] = Field(default="int8", description="How gradients travel.")
    strategy: Literal["gradients"] = Field(default="gradients", description="What peers contribute to a round.")
    max_grad_norm: float | None = Field(default=None, gt=0, description="Clip the averaged gradient to this norm.")
    max_staleness: int = Field(default=1, ge=0, description="Steps by which a micro-batch may be late.")
    min_peers: int = Field(default=1, ge=1, description="Training peers that must join before the first step.")
    max_steps: int | None = Field(default=None, gt=0, description="The step that ends the run.")
    averaging_timeout: float = Field(
        default=120.0, gt=0, description="Most seconds that a round waits for a peer's next part."
    )
