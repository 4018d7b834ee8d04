"""The arguments of `hivetrain doctor`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hivetrain.config.arguments import TrainerArguments


class DoctorArguments(TrainerArguments):
    """Check that this machine can take part in a run, and say what it would contribute."""

    # The findings say what the log would.
    log_level: Literal["debug", "info", "warning", "error"] = Field(default="error", description="How much to log.")
    join_timeout: float = Field(default=15.0, gt=0, description="Seconds to keep trying the initial peers.")
    trial_seconds: float = Field(
        default=3.0, ge=0, le=3600, description="Time the run's task for this long; 0 downloads and builds nothing."
    )

    @model_validator(mode="after")
    def _check_initial_peers(self) -> Self:
        """Without an address, only the machine is checked."""
        return self
