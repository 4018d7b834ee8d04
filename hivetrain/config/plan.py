"""The arguments of `hivetrain plan`."""

from typing import Any, Self

from pydantic import Field, model_validator

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.base import Settings
from hivetrain.config.hardware import DeviceSettings, HardwareSettings

_FROM_A_CONFIG = {
    "peers": "expected_peers",
    "bandwidth": "expected_mbps",
    "upload_mbps": "expected_upload_mbps",
    "clients": "expected_clients",
}


class PlanSettings(Settings):
    """The peers that an organiser expects."""

    peers: int = Field(gt=0, le=10_000, description="How many peers train.")
    bandwidth: float = Field(ge=0.01, le=1e6, description="Each peer's link in Mbit/s, each way.")
    upload_mbps: float | None = Field(
        default=None, ge=0.01, le=1e6, description="Each peer's upload, if it differs from --bandwidth."
    )
    coordinator_mbps: float | None = Field(
        default=None, ge=0.01, le=1e6, description="The coordinator's link, each way; by default, --bandwidth."
    )
    round_trip_ms: float = Field(default=50.0, ge=0, le=10_000, description="The ping time between two peers.")
    clients: int = Field(default=0, ge=0, description="How many of the peers are behind NAT, and so cannot reduce.")
    cards: int = Field(default=1, gt=0, le=10_000, description="The cards over which each peer shards its model.")
    samples_per_second: float | None = Field(
        default=None, ge=1e-6, le=1e12, description="One peer's speed; by default it is timed here, or else estimated."
    )
    tflops: float | None = Field(
        default=None, ge=1e-6, le=1e6, description="One peer's speed as the TFLOP/s that it sustains in training."
    )
    measure: bool | None = Field(
        default=None, description="Time a micro-batch on this machine; by default, if that takes only seconds."
    )
    gradient_checkpointing: bool = Field(default=False, description="Recompute activations, to save memory.")
    as_json: bool = Field(default=False, description="Print JSON.")


class PlanArguments(PlanSettings, DeviceSettings, CoordinatorArguments):  # type: ignore[misc]
    """Predict a config's traffic, round time and memory under each strategy, and recommend settings."""

    @model_validator(mode="before")
    @classmethod
    def _require_peers_and_links(cls, values: Any) -> Any:
        expected = {name: values[key] for name, key in _FROM_A_CONFIG.items() if values.get(key) is not None}
        values = dict(values)
        if "bandwidth" in expected and "bandwidth" in values:
            # A config that states its peers' links means its coordinator's own by this.
            values.setdefault("coordinator_mbps", values.pop("bandwidth"))
        values = expected | values
        for name, meaning in (("peers", "how many will train"), ("bandwidth", "each one's link in Mbit/s")):
            if name not in values:
                raise ValueError(f"--{name} is missing; say {meaning}, as in --peers 8 --bandwidth 20")
        return values

    @model_validator(mode="after")
    def _check_plan(self) -> Self:
        if self.monitor_only or self.standby:
            raise ValueError("a plan is for the config that founds a run; leave out monitor_only and standby")
        if self.clients > self.peers:
            raise ValueError(f"--clients counts some of the {self.peers} peers; lower it, or raise --peers")
        if self.min_peers > self.peers:
            raise ValueError(f"the run would wait for {self.min_peers} trainers of {self.peers}; raise --peers")
        if sum(map(bool, (self.samples_per_second, self.tflops, self.measure))) > 1:
            raise ValueError("samples_per_second, tflops and measure each say how fast a peer is; keep one of them")
        return self

    @classmethod
    def for_coordinator(cls, arguments: CoordinatorArguments) -> Self:
        """Plan for the peers that a coordinator expects."""
        return cls.parse(arguments.stated(cls.model_fields))

    def hardware_settings(self) -> HardwareSettings:
        return HardwareSettings(
            **self._select(DeviceSettings).model_dump(), gradient_checkpointing=self.gradient_checkpointing
        )

    def coordinator_arguments(self) -> CoordinatorArguments:
        """Without `bandwidth`, which to a coordinator would be an offer to reduce."""
        return CoordinatorArguments.parse(self.stated(CoordinatorArguments.model_fields.keys() - {"bandwidth"}))
