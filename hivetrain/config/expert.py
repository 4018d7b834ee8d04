"""The arguments of `hivetrain expert`."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from hivetrain.config.addresses import read_peer_ids
from hivetrain.config.arguments import Arguments
from hivetrain.config.hardware import check_device
from hivetrain.config.job import JobSettings
from hivetrain.config.loggers import LogFileSettings, LoggerSettings
from hivetrain.config.output import check_folder
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.config.trust import Admission

EXPERT_TASKS = ("causal_lm", "masked_lm", "image_classification")


class ExpertArguments(Arguments, LogFileSettings, LoggerSettings, PeerSettings, JobSettings):
    """Serve a model of your own to other peers, and learn from theirs."""

    run_id: str = Field(min_length=1, max_length=200, description="The run's name.")
    output_dir: Path = Field(
        default=Path("expert"), description="Holds the identity, metrics and checkpoints; use it again to resume."
    )
    width: int = Field(default=128, gt=0, le=16384, description="The founder's: of the hidden states that travel.")
    max_call_samples: int = Field(default=256, gt=0, le=65536, description="The founder's: most samples in a call.")
    admission: Admission = Field(default="secret", description="The founder's: who may join.")
    allowed_peers: list[str] | None = Field(default=None, description="Peer ids that a closed run lets in.")
    serve_only: bool = Field(default=False, description="Have no data, and learn only from callers' gradients.")
    learn_from_callers: bool | None = Field(
        default=None, description="Apply the gradients that callers send; by default, only with --serve_only."
    )
    image_shape: str | None = Field(
        default=None,
        pattern=r"^[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}$",
        description="As 28x28, to found without data.",
    )
    top_k: int = Field(default=4, ge=2, le=64, description="How many peers the gate asks about each batch.")
    call_timeout: float = Field(default=10.0, gt=0, le=3600, description="Seconds after which a peer is left out.")
    min_experts: int = Field(
        default=0, ge=0, description="Other experts that must be serving at once, before the first step."
    )
    distillation_weight: float = Field(default=1.0, ge=0, description="How strongly the model imitates the mixture.")
    labelled_samples: int | None = Field(
        default=None, gt=0, description="Images: use only this many labels, and the other images for distillation."
    )
    max_steps: int | None = Field(default=None, gt=0, description="The step after which this peer leaves.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="Clip its own gradients, and callers', to this norm.")
    save_checkpoint_step_interval: int = Field(default=100, gt=0, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(default=3, gt=0, description="How many recent checkpoints stay, beside the best.")
    eval_samples: int = Field(default=256, gt=0, description="Most held-out samples in an evaluation.")
    device: str = Field(default="auto", description="Where the model is: auto, cpu, mps, cuda or cuda:N.")

    @property
    def applies_gradients(self) -> bool:
        return self.serve_only if self.learn_from_callers is None else self.learn_from_callers

    def job_settings(self) -> JobSettings:
        return self._select(JobSettings)

    def peer_settings(self) -> PeerSettings:
        return self._select(PeerSettings)

    def run_settings(self) -> RunSettings:
        given = self.model_fields_set & {"run_id", "admission", "allowed_peers"}
        return RunSettings.parse(self.model_dump(include=given) | {"standbys": "none"})

    @field_validator("allowed_peers", mode="before")
    @classmethod
    def _read_peers(cls, value: Any) -> list[str] | None:
        return None if value is None else read_peer_ids(value, ()) or None

    @field_validator("output_dir")
    @classmethod
    def _check_output_dir(cls, value: Path) -> Path | None:
        return check_folder(value)

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        return check_device(value)

    @model_validator(mode="after")
    def _check_expert(self) -> Self:
        if self.task not in EXPERT_TASKS:
            raise ValueError(f"an expert's task must be one of {', '.join(EXPERT_TASKS)}; choose one of them")
        self.require_model()
        self.run_settings()
        if self.labelled_samples and self.task != "image_classification":
            raise ValueError("labelled_samples is for images, since text labels itself; leave it out")
        if self.bucket or self.max_upload_mbps:
            raise ValueError("calls to experts use no bucket and cannot be capped; drop bucket and max_upload_mbps")
        if self.client_mode and (self.serve_only or self.initial_peers is None):
            raise ValueError("nobody can dial a peer in client_mode, so it cannot found a run or only serve; drop it")
        return self
