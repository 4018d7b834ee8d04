"""The arguments of the commands that act on a run which exists."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from hivetrain.config.addresses import read_initial_peers, read_peer_id, read_token
from hivetrain.config.arguments import Arguments
from hivetrain.config.base import check_line, quote
from hivetrain.config.subnet import NetworkSettings

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class FolderArguments(Arguments):
    output_dir: Path = Field(default=Path("run"), description="The folder of the coordinator that founded the run.")


class OrganiserArguments(FolderArguments):
    identity_path: Path | None = Field(default=None, description="The founder's key, if it is not in that folder.")
    initial_peers: list[str] | None = Field(
        default=None, description="A peer of the run. Needed if the founder is not running from that folder."
    )

    @field_validator("initial_peers", mode="before")
    @classmethod
    def _read_initial_peers(cls, value: Any) -> list[str] | None:
        return None if value is None else read_initial_peers(value)


class RollbackArguments(OrganiserArguments):
    """Take a run back to one of its checkpoints, whether it is running or stopped."""

    step: int = Field(ge=0, description="The checkpoint's step; 0 is the initial weights.")


class SetArguments(OrganiserArguments):
    """Change a run's learning rate, batch size, window or end, or pause it, without stopping it."""

    learning_rate: float | None = Field(default=None, gt=0, le=1e6, description="The rate that the schedule scales.")
    target_batch_size: int | None = Field(default=None, gt=0, lt=2**60, description="Samples that make one step.")
    window_seconds: float | None = Field(default=None, ge=0.01, le=86400, description="The longest that a round is.")
    max_steps: int | None = Field(default=None, gt=0, lt=2**60, description="The step that ends the run.")
    pause: bool = Field(default=False, description="Open no more rounds. Trainers stay, and stop computing.")
    resume: bool = Field(default=False, description="End a pause.")

    def changes(self) -> dict[str, object]:
        names = {"learning_rate", "target_batch_size", "window_seconds", "max_steps"}
        paused = {"paused": self.pause} if self.pause or self.resume else {}
        return self.model_dump(include=names, exclude_none=True) | paused

    @model_validator(mode="after")
    def _check_changes(self) -> Self:
        if self.pause and self.resume:
            raise ValueError("--pause and --resume undo each other; give one of them")
        if not self.changes():
            raise ValueError(
                "there is nothing to set; give --learning_rate, --target_batch_size, --window_seconds, --max_steps, "
                "--pause or --resume"
            )
        return self


class StatusArguments(OrganiserArguments):
    """Show how a run is going, and who is in it."""

    positional: ClassVar[str | None] = "output_dir"

    initial_peers: list[str] | None = Field(default=None, description="Any peer of the run.")
    run_id: str | None = Field(default=None, description="Needed for a plain DHT node, or a stock hivemind run.")
    invite: SecretStr | None = Field(default=None, description="For a run by invitation; this does not use it up.")
    identity_path: Path | None = Field(default=None, description="For a closed run: the key of a peer that it admits.")
    as_json: bool = Field(default=False, description="Print JSON.")

    @field_validator("invite", mode="before")
    @classmethod
    def _read_invite(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, SecretStr) else read_token(value)


class InviteArguments(OrganiserArguments):
    """Make a token that lets one volunteer into a run, or revoke or show invitations."""

    name: str = Field(default="", max_length=100, description="Whom it is for. The run's members can see it.")
    expires_in: str = Field(default="30d", description="How long they may stay, from now: as 90m, 12h or 30d.")
    revoke: bool = Field(default=False, description="End every invitation with that name, used or not.")
    show: bool = Field(default=False, description="List the invitations, and who has used each.")

    @property
    def lifetime_seconds(self) -> float:
        return float(self.expires_in[:-1]) * _SECONDS_IN[self.expires_in[-1]]

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str) -> str:
        return check_line(value)

    @field_validator("expires_in")
    @classmethod
    def _check_expires_in(cls, value: str) -> str:
        if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?[smhd]", value := value.strip().lower()) or not float(value[:-1]):
            raise ValueError(f"{quote(value)} is not a length of time; write it as 90m, 12h or 30d")
        return value

    @model_validator(mode="after")
    def _check_action(self) -> Self:
        if self.show and (self.revoke or self.name):
            raise ValueError("--show lists every invitation; give it alone")
        if not (self.show or self.name):
            raise ValueError("--name is missing; say whom the invitation is for, or pass --show")
        return self


class SecretArguments(OrganiserArguments):
    """Print a run's join line, or change the secret in it without stopping the run."""

    change: bool = Field(default=False, description="Make a new secret. Those who are in the run stay in it.")


class PushArguments(Arguments):
    """Push a run's newest checkpoint, or a given one, to the Hub."""

    positional: ClassVar[str | None] = "checkpoint"

    checkpoint: Path = Field(default=Path("run"), description="A run's folder, or one of its checkpoints.")
    hub_repo: str = Field(description="The repository: owner/name.")
    hub_public: bool = Field(default=False, description="Make that repository public, if it has to be created.")
    continues: str | None = Field(default=None, description="The lineage of an earlier run whose model it replaces.")


class BanArguments(OrganiserArguments):
    """Put a peer out of a run and keep it out, or let it in again."""

    peer: str = Field(description="Its id, as the coordinator's log and `hivetrain scores` give it.")
    reason: str = Field(default="the organiser said so", max_length=500, description="What the peer is told.")
    lift: bool = Field(default=False, description="End its ban, whoever made it.")

    @field_validator("peer")
    @classmethod
    def _read_peer(cls, value: str) -> str:
        return read_peer_id(value)

    @field_validator("reason")
    @classmethod
    def _check_reason(cls, value: str) -> str:
        return check_line(value)


class ScoresArguments(OrganiserArguments, NetworkSettings):
    """Print each peer's score and credit, or export weights that sum to 1."""

    positional: ClassVar[str | None] = "output_dir"

    format: Literal["table", "json", "csv"] = Field(default="table", description="What to print.")
    weigh_by: Literal["verified", "score", "samples"] | None = Field(
        default=None, description="What the weights follow; by default verified samples, if the run has a validator."
    )


class AuditArguments(FolderArguments):
    """Check every signature in a run's folder, recompute the credit, and replay the kept updates."""

    positional: ClassVar[str | None] = "output_dir"

    founder: str | None = Field(default=None, description="Fail unless this peer id founded the run.")
    task: str | None = Field(default=None, description="Let the replay import this task of the run's: module:Class.")

    @field_validator("founder")
    @classmethod
    def _read_founder(cls, value: str | None) -> str | None:
        return None if value is None else read_peer_id(value)
