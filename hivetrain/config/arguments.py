"""The arguments of each command: the one definition of its YAML keys, flags, variables and help."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from hivetrain.config.addresses import read_initial_peers
from hivetrain.config.base import Settings, quote
from hivetrain.config.job import JobSettings
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings

S = TypeVar("S", bound=Settings)

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class Arguments(Settings):
    """What every command takes."""

    default_config: ClassVar[dict[str, Any]] = {}
    """Stands in for the file when there is no --config."""

    log_level: Literal["debug", "info", "warning", "error"] = Field(default="info", description="How much to log.")

    @field_validator("log_level", mode="before")
    @classmethod
    def _lower_log_level(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    def _select(self, part: type[S]) -> S:
        """The fields of `part`. One whose value is its default stays unset, so that a reader can tell."""
        values = {name: getattr(self, name) for name in part.model_fields}
        return part.parse(
            {
                name: value
                for name, value in values.items()
                if name in self.model_fields_set or value != part.model_fields[name].default
            }
        )


class DeviceSettings(Settings):
    device: str = Field(default="auto", description="Where to train: auto, cpu, mps, cuda or cuda:N.")

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", value.lower()):
            raise ValueError(f"{quote(value)} is not a device; use auto, cpu, mps, cuda or cuda:N")
        return value.lower()


class OutputSettings(Settings):
    """What the coordinator records and publishes."""

    output_dir: Path = Field(
        default=Path("run"), description="Holds the identity, metrics and checkpoints; use it again to resume."
    )
    monitor_only: bool = Field(default=False, description="Only report the metrics of a run that others lead.")
    standby: bool = Field(
        default=False, description="Follow the run at --initial_peers, and take over if its coordinator is lost."
    )
    resume_from: str | None = Field(
        default=None, description="Start from this checkpoint: a folder, a bucket, or hf://OWNER/NAME@TAG on the Hub."
    )
    address_from: str | None = Field(
        default=None, description="Ask this URL for this machine's public IP, in place of --address."
    )
    refresh_period: float = Field(default=3.0, gt=0, description="Seconds between readings of the DHT's metrics.")
    wandb_project: str | None = Field(default=None, description="Also log to this Weights & Biases project.")
    store_checkpoints: bool = Field(default=True, description="Write checkpoints.")
    save_checkpoint_step_interval: int = Field(default=100, gt=0, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(default=3, gt=0, description="How many recent checkpoints stay, beside the best.")
    keep_updates_gb: float = Field(
        default=1.0, gt=0, le=1e6, description="Gigabytes of recent updates to keep, from which peers catch up."
    )
    repo_path: Path | None = Field(default=None, description="A folder that always holds the newest checkpoint.")
    hub_repo: str | None = Field(default=None, description="Push checkpoints to this Hub repository: owner/name.")
    bucket_checkpoints: bool = Field(default=True, description="Copy checkpoints to --bucket, if there is one.")
    upload_interval: float = Field(default=300.0, ge=0, description="Least seconds between uploads to the Hub.")

    @field_validator("output_dir", "repo_path")
    @classmethod
    def _check_folders(cls, value: Path | None) -> Path | None:
        return _check_folder(value)

    @field_validator("address_from")
    @classmethod
    def _check_address_from(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"https?://[!-~]+", value):
            raise ValueError(f"{quote(value)} is not a URL; name a page that holds just the caller's IP address")
        return value

    @field_validator("hub_repo")
    @classmethod
    def _check_hub_repo(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]{0,95}", value, re.ASCII):
            raise ValueError(f"{quote(value)} is not a Hub repository; write owner/name")
        return value


class TrainerArguments(Arguments, DeviceSettings, PeerSettings):
    """Lend this machine to a run. The model, the data and the schedule come from the run."""

    run_id: str | None = Field(
        default=None, description="The run to join. Needed only if the address is a plain DHT node."
    )
    output_dir: Path | None = Field(
        default=None, description="Keep the identity and the run's files here, and not in ~/.local/state/hivetrain."
    )
    batch_size_per_step: int | None = Field(
        default=None, gt=0, le=2**20, description="Samples in a micro-batch; by default, as many as the run suggests."
    )
    resume_from: str | None = Field(
        default=None, description="Take the model from a recent checkpoint: a folder, a bucket or hf://OWNER/NAME@TAG."
    )
    auxiliary: bool = Field(default=False, description="Train nothing: only reduce, and relay for peers behind NAT.")

    @field_validator("output_dir")
    @classmethod
    def _check_output_dir(cls, value: Path | None) -> Path | None:
        return _check_folder(value)

    @model_validator(mode="after")
    def _check_initial_peers(self) -> Self:
        if self.initial_peers is None:
            raise ValueError("--initial_peers is missing; pass the address that the run's coordinator printed")
        if self.auxiliary and self.client_mode:
            raise ValueError("an auxiliary peer is of use only if others can dial it; drop --client_mode")
        if self.auxiliary and self.resume_from is not None:
            raise ValueError("an auxiliary peer holds no model; drop --resume_from")
        return self

    def peer_settings(self) -> PeerSettings:
        return self._select(PeerSettings)


class CoordinatorArguments(Arguments, OutputSettings, PeerSettings, JobSettings, RunSettings):
    """Found a run, or resume one, and track, checkpoint and publish it."""

    # A standby needs none, so it is required below instead.
    run_id: str = Field(default="", min_length=1, max_length=200, description="The run's name.")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not (self.run_id or self.standby):
            raise ValueError("run_id is missing; pass --run_id, or a file that sets it, as --config configs/tiny.yaml")
        if self.address and self.address_from:
            raise ValueError("address and address_from both say what to announce; keep one of them")
        if self.monitor_only:
            if self.initial_peers is None:
                raise ValueError("--monitor_only has no run to watch; pass --initial_peers with one peer's address")
            if self.standby or self.resume_from is not None:
                raise ValueError("--monitor_only holds no model; drop it, or else --standby and --resume_from")
            return self
        if self.standby and self.initial_peers is None:
            raise ValueError("--standby has no run to follow; pass --initial_peers with the coordinator's address")
        if self.target_batch_size is None and self.window_seconds is None and not self.standby:
            raise ValueError(
                "target_batch_size is missing; pass --target_batch_size with the samples in one step, "
                "or --window_seconds with its length"
            )
        if self.model is None and self.model_config_path is None and not self.standby:
            raise ValueError("there is no model; pass --model_config_path, --model, or a --config that has one")
        if self.client_mode:
            raise ValueError("trainers could not dial a coordinator in client_mode; use it only with --monitor_only")
        if not self.store_checkpoints and (self.hub_repo or self.repo_path):
            raise ValueError("hub_repo and repo_path publish checkpoints; turn store_checkpoints on, or leave them out")
        if self.repo_path and isinstance(self.model, str) and self.repo_path.resolve() == Path(self.model).resolve():
            raise ValueError("repo_path would replace the weights that the run starts from; name another folder")
        return self

    def run_settings(self) -> RunSettings:
        settings = self._select(RunSettings)
        if self.strategy == "slices" and self.dense_interval is None and self.store_checkpoints:
            return settings.model_copy(update={"dense_interval": self.save_checkpoint_step_interval})
        return settings

    def peer_settings(self) -> PeerSettings:
        return self._select(PeerSettings)

    def job_settings(self) -> JobSettings:
        return self._select(JobSettings)


class DemoArguments(DeviceSettings, CoordinatorArguments):
    """Train a small language model with a coordinator and a few trainers, all on this machine."""

    # configs/tiny.yaml, which an installed package lacks. A test keeps the two equal.
    default_config: ClassVar[dict[str, Any]] = {
        "run_id": "tiny",
        "model": {
            "model_type": "llama",
            "vocab_size": 256,
            "hidden_size": 128,
            "intermediate_size": 384,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        },
        "sequence_length": 64,
        "batch_size_per_step": 16,
        "target_batch_size": 64,
        "max_steps": 250,
        "optimizer": "adamw",
        "learning_rate": 2e-3,
        "adam_beta1": 0.6,
        "adam_beta2": 0.95,
        "warmup_steps": 20,
        "max_grad_norm": 1.0,
    }

    peers: int = Field(default=3, gt=0, le=64, description="How many trainers to start.")
    host_maddrs: list[str] = Field(default=[LOOPBACK], description="Addresses for the coordinator to listen on.")
    output_dir: Path | None = Field(  # type: ignore[assignment]
        default=None, description="Holds the metrics and checkpoints; by default, a new folder under runs/."
    )

    @model_validator(mode="after")
    def _check_demo(self) -> Self:
        if self.monitor_only or self.standby or self.initial_peers:
            raise ValueError("the demo founds a run of its own; leave out monitor_only, standby and initial_peers")
        if self.min_peers > self.peers:
            raise ValueError(f"the run would wait for {self.min_peers} trainers of {self.peers}; raise --peers")
        return self


class RollbackArguments(Arguments):
    """Take a run back to one of its checkpoints, whether it is running or stopped."""

    step: int = Field(ge=0, description="The checkpoint's step; 0 is the initial weights.")
    output_dir: Path = Field(default=Path("run"), description="The folder of the coordinator that founded the run.")
    identity_path: Path | None = Field(default=None, description="The founder's key, if it is not in that folder.")
    initial_peers: list[str] | None = Field(
        default=None, description="A peer of the run. Needed if the founder is not running from that folder."
    )

    @field_validator("initial_peers", mode="before")
    @classmethod
    def _read_initial_peers(cls, value: Any) -> list[str] | None:
        return None if value is None else read_initial_peers(value)


def _check_folder(path: Path | None) -> Path | None:
    if path is not None and path.is_file():
        raise ValueError(f"{quote(path)} is a file; name a folder")
    return path
