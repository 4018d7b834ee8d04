"""The settings of one peer's connection."""

from pathlib import Path

from pydantic import Field

from hivetrain.config.base import Settings


class PeerSettings(Settings):
    initial_peers: list[str] | None = Field(default=None, description="Addresses of peers that are in the run.")
    host_maddrs: list[str] = Field(default=["/ip4/0.0.0.0/tcp/0"], description="Addresses to listen on.")
    announce_maddrs: list[str] | None = Field(default=None, description="Addresses that others should dial.")
    address: str | None = Field(default=None, description="This machine's public IP or host name, to announce.")
    identity_path: Path | None = Field(default=None, description="This peer's key file; made if it is missing.")
    client_mode: bool = Field(default=False, description="Accept no connections, as behind NAT or a firewall.")
    bandwidth: float | None = Field(default=None, gt=0, description="This peer's link in Mbit/s.")
    port_mapping: bool = Field(default=True, description="Ask the router to forward the port (UPnP, NAT-PMP).")
    join_timeout: float = Field(default=60.0, gt=0, description="Seconds to keep trying the initial peers.")
    leader_timeout: float = Field(default=600.0, gt=0, description="Seconds to wait for a lost leader to return.")
