"""What the coordinator records and publishes."""

import re
from pathlib import Path

from pydantic import Field, field_validator

from hivetrain.config.base import quote
from hivetrain.config.dashboard import DashboardSettings
from hivetrain.config.hardware import check_device
from hivetrain.config.loggers import LoggerSettings


class OutputSettings(DashboardSettings, LoggerSettings):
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
    eval_interval: int | None = Field(
        default=None, ge=0, description="Steps between evaluations, beside those of checkpoints; 0 turns all off."
    )
    eval_samples: int = Field(default=256, gt=0, description="Most held-out samples in an evaluation.")
    eval_device: str = Field(
        default="cpu", description="Where the coordinator evaluates and validates: cpu, mps, cuda or cuda:N."
    )
    store_checkpoints: bool = Field(default=True, description="Write checkpoints.")
    save_checkpoint_step_interval: int = Field(default=100, gt=0, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(default=3, gt=0, description="How many recent checkpoints stay, beside the best.")
    keep_updates_gb: float = Field(
        default=1.0, gt=0, le=1e6, description="Gigabytes of recent updates to keep, from which peers catch up."
    )
    repo_path: Path | None = Field(default=None, description="A folder that always holds the newest checkpoint.")
    hub_repo: str | None = Field(default=None, description="Push checkpoints to this Hub repository: owner/name.")
    hub_public: bool = Field(default=False, description="Make that repository public, if it has to be created.")
    keep_hub_checkpoints: int = Field(
        default=3, ge=0, description="How many of the run's checkpoints stay on the Hub; 0 keeps all."
    )
    bucket_checkpoints: bool = Field(default=True, description="Copy checkpoints to --bucket, if there is one.")
    upload_interval: float = Field(default=300.0, ge=0, description="Least seconds between uploads to the Hub.")

    @field_validator("output_dir", "repo_path")
    @classmethod
    def _check_folders(cls, value: Path | None) -> Path | None:
        return check_folder(value)

    @field_validator("eval_device")
    @classmethod
    def _check_eval_device(cls, value: str) -> str:
        return check_device(value)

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


def check_folder(path: Path | None) -> Path | None:
    if path is not None and path.is_file():
        raise ValueError(f"{quote(path)} is a file; name a folder")
    return path
