"""The settings of a run on a Bittensor subnet. docs/bittensor.md is the guide."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from hivetrain.config.base import Settings

BLOCK_SECONDS = 12.0
MAIN_NETWORK = "finney"
_NETWORKS = (MAIN_NETWORK, "test", "archive", "devnet", "local")


class OnSubnet(Settings):
    netuid: int | None = Field(default=None, gt=0, lt=4096, description="The Bittensor subnet that the run is on.")

    def require_netuid_for(self, names: list[str]) -> None:
        changed = [name for name in names if getattr(self, name) != type(self).model_fields[name].default]
        if changed and self.netuid is None:
            raise ValueError(f"{changed[0]} is for a run on a Bittensor subnet; give --netuid too")


class SubnetRules(OnSubnet):
    """What the founder signs."""

    min_stake: float = Field(default=0.0, ge=0, description="The least stake, in alpha, of a hotkey that may join.")
    window_blocks: int | None = Field(
        default=None, gt=0, le=7200, description="End a round at each block whose number is a multiple of this."
    )
    credit_steps: int = Field(
        default=1000, gt=0, le=100_000, description="The weights follow the samples verified in this many last steps."
    )

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        self.require_netuid_for(["min_stake", "window_blocks", "credit_steps"])
        return self


class NetworkSettings(OnSubnet):
    """How one peer reaches the chain."""

    subtensor_network: str = Field(default=MAIN_NETWORK, description="finney, test, local, or a node's ws:// URL.")
    subtensor_chain_endpoint: str | None = Field(default=None, description="A node's URL, in place of the network's.")

    @property
    def network(self) -> str:
        return self.subtensor_chain_endpoint or self.subtensor_network

    @property
    def network_name(self) -> str:
        """For messages. A provider's URL often holds a key, so only its host is shown."""
        return urlsplit(self.network).hostname or self.network

    @field_validator("subtensor_network", "subtensor_chain_endpoint")
    @classmethod
    def _check_network(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if (text := value.strip()).lower() in _NETWORKS:
            return text.lower()
        if not (text.startswith(("ws://", "wss://")) and urlsplit(text).hostname):
            raise ValueError(f"give one of {', '.join(_NETWORKS)}, or a URL such as ws://127.0.0.1:9944")
        return text

    @model_validator(mode="after")
    def _check_chain(self) -> Self:
        self.require_netuid_for(["subtensor_network", "subtensor_chain_endpoint"])
        return self


class ChainSettings(NetworkSettings):
    """Who the peer is on the chain."""

    wallet_name: str = Field(default="default", description="The Bittensor wallet. Its coldkey is never read.")
    wallet_hotkey: str = Field(default="default", description="The hotkey's name in that wallet.")
    wallet_path: Path | None = Field(default=None, description="The folder of wallets, if not ~/.bittensor/wallets.")

    @model_validator(mode="after")
    def _check_wallet(self) -> Self:
        self.require_netuid_for(["wallet_name", "wallet_hotkey", "wallet_path"])
        return self


class WeightsSettings(ChainSettings):
    dry_run: bool = Field(
        default=False, description="Print the subnet's weights in each epoch, and write nothing to the chain."
    )

    @model_validator(mode="after")
    def _check_dry_run(self) -> Self:
        self.require_netuid_for(["dry_run"])
        return self
