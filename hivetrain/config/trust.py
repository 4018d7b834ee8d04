"""Who may join a run, and how far a contribution is believed. docs/security.md says how to choose."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from hivetrain.config.addresses import read_peer_ids
from hivetrain.config.subnet import SubnetRules

COORDINATOR = "coordinator"


Admission = Literal["secret", "open", "listed", "invite"]


class TrustSettings(SubnetRules):
    admission: Literal[Admission, "metagraph"] = Field(
        default="secret",
        description="Who may join: whoever has the join line, anyone, allowed_peers, the invited, or netuid's hotkeys.",
    )
    allowed_peers: list[str] | None = Field(default=None, description="Peer ids that a closed run lets in.")
    max_peer_weight: float | None = Field(
        default=None,
        ge=1,
        le=1e6,
        description="Most that one peer counts for, as a multiple of a typical one; by default 16 among strangers.",
    )
    min_contributors: int = Field(
        default=1, ge=1, description="A round waits for this many peers' work, or for most peers' if that is fewer."
    )
    clipping: Literal["extreme", "median", "centered", "none"] = Field(
        default="extreme",
        description="How a reducer limits each part, from three contributors on; by default median among strangers.",
    )
    clip_factor: float = Field(
        default=10.0, ge=1, le=1e6, description="The multiple of the median at which a part is clipped."
    )
    reducers: Literal["all", "trusted"] = Field(
        default="all", description="Who reduces: any reachable peer, or named ones and those with a good record."
    )
    trusted_peers: list[str] | None = Field(default=None, description="Peer ids that may reduce without a record.")
    validators: list[str] | None = Field(
        default=None, description="Who checks the peers' work: the word coordinator, peer ids, or both."
    )
    checks_per_round: int = Field(
        default=2, ge=1, le=64, description="Contributors, and also reducers, that a validator picks in a round."
    )

    @property
    def is_validated(self) -> bool:
        return bool(self.validators)

    @property
    def is_public(self) -> bool:
        """Whether strangers can join, so that the run's address has no secret."""
        return self.admission == "open" or self.netuid is not None

    @property
    def defaults_for_strangers(self) -> dict[str, Any]:
        """The defences to turn on by default. They alter honest steps too, so only a run for strangers gets them."""
        given = self.model_fields_set
        has_strangers = self.is_validated or self.is_public
        defences: dict[str, Any] = {"max_peer_weight": 16.0} if has_strangers else {}
        if has_strangers or "clip_factor" in given:
            defences["clipping"] = "median"
        if self.is_public:
            defences["reducers"] = "trusted"
        return {name: value for name, value in defences.items() if name not in given}

    @field_validator("allowed_peers", "trusted_peers", "validators", mode="before")
    @classmethod
    def _read_peers(cls, value: Any, info: ValidationInfo) -> list[str] | None:
        words = (COORDINATOR,) if info.field_name == "validators" else ()
        return None if value is None else read_peer_ids(value, words) or None

    @model_validator(mode="after")
    def _check_admission(self) -> Self:
        if self.admission == "metagraph" and self.netuid is None:
            raise ValueError("admission is metagraph, which admits a Bittensor subnet's hotkeys; give its --netuid")
        if self.netuid is not None and self.admission != "metagraph" and "admission" in self.model_fields_set:
            raise ValueError("a run with a netuid admits the subnet's hotkeys; set admission to metagraph")
        if self.netuid is not None and not self.validators and "validators" in self.model_fields_set:
            raise ValueError("a subnet's weights follow verified work; name validators, or leave the setting out")
        if self.admission == "listed" and not self.allowed_peers:
            raise ValueError("admission is listed, and nobody is; give their peer ids as allowed_peers")
        if self.admission in ("secret", "open") and self.allowed_peers and "admission" in self.model_fields_set:
            raise ValueError("allowed_peers keeps nobody out of such a run; set admission to listed, or to invite")
        return self
