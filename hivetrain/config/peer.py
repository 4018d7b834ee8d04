"""The settings of one peer's connection."""

from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, field_validator

from hivetrain.config.addresses import (
    read_announce_maddrs,
    read_host,
    read_host_maddrs,
    read_initial_peers,
    read_peer_id,
    read_token,
)
from hivetrain.config.base import MAX_PEER_NAME, check_line
from hivetrain.config.bucket import BucketSettings


class PeerSettings(BucketSettings):
    initial_peers: list[str] | None = Field(default=None, description="Addresses of peers that are in the run.")
    name: str | None = Field(
        default=None, max_length=MAX_PEER_NAME, description="Shown on the run's leaderboard and its model card."
    )
    founder: str | None = Field(default=None, description="Join only a run that this peer id has founded.")
    invite: SecretStr | None = Field(default=None, description="The token of an invitation, if the run needs one.")
    host_maddrs: list[str] = Field(default=["/ip4/0.0.0.0/tcp/0"], description="Addresses to listen on.")
    announce_maddrs: list[str] | None = Field(default=None, description="Addresses that others should dial.")
    address: str | None = Field(default=None, description="This machine's public IP or host name, to announce.")
    identity_path: Path | None = Field(default=None, description="This peer's key file; made if it is missing.")
    client_mode: bool = Field(default=False, description="Accept no connections, as behind NAT or a firewall.")
    bandwidth: float | None = Field(default=None, gt=0, description="This peer's link in Mbit/s.")
    max_upload_mbps: float | None = Field(
        default=None, ge=1, le=1e6, description="Send no more than this many Mbit/s to the run."
    )
    port_mapping: bool = Field(default=True, description="Ask the router to forward the port (UPnP, NAT-PMP).")
    join_timeout: float = Field(default=60.0, gt=0, description="Seconds to keep trying the initial peers.")
    leader_timeout: float = Field(default=600.0, gt=0, description="Seconds to wait for a lost leader to return.")

    @property
    def usable_bandwidth(self) -> float | None:
        return min(filter(None, (self.bandwidth, self.max_upload_mbps)), default=None)

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str | None) -> str | None:
        return None if value is None else check_line(value.strip())

    @field_validator("initial_peers", mode="before")
    @classmethod
    def _read_initial_peers(cls, value: Any) -> list[str] | None:
        return None if value is None else read_initial_peers(value)

    @field_validator("founder")
    @classmethod
    def _read_founder(cls, value: str | None) -> str | None:
        return None if value is None else read_peer_id(value)

    @field_validator("invite", mode="before")
    @classmethod
    def _read_invite(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, SecretStr) else read_token(value)

    @field_validator("host_maddrs", mode="before")
    @classmethod
    def _read_host_maddrs(cls, value: Any) -> list[str]:
        return read_host_maddrs(value)

    @field_validator("announce_maddrs", mode="before")
    @classmethod
    def _read_announce_maddrs(cls, value: Any) -> list[str] | None:
        return None if value is None else read_announce_maddrs(value)

    @field_validator("address")
    @classmethod
    def _read_address(cls, value: str | None) -> str | None:
        return None if value is None else read_host(value)
