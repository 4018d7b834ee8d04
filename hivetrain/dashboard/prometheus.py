"""The dashboard's state in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hivetrain.dashboard.state import Stage
from hivetrain.dashboard.views import Views
from hivetrain.protocol.overview import PeerState, Phase

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Each metric's key in the API, and its help. All are gauges, because a rollback lowers even the sums.
_OF_THE_RUN = {
    "step": ("step", "The last committed step."),
    "last_step": ("last_step", "The step at which the run ends."),
    "remaining_seconds": ("seconds_left", "Until the run's end, at its recent pace."),
    "step_timestamp_seconds": ("last_step_time", "When the last step was committed."),
    "loss": ("loss", "The training loss of the last step."),
    "held_out_loss": ("held_out_loss", "The loss of the last evaluation."),
    "learning_rate": ("learning_rate", "The learning rate of the last step."),
    "samples": ("total_samples", "Samples committed in the whole run."),
    "tokens": ("total_tokens", "Tokens committed in the whole run."),
    "samples_per_second": ("samples_per_second", "Committed samples a second, lately."),
    "round_samples": ("round_samples", "Samples computed toward the next step."),
    "target_batch_size": ("target_batch_size", "Samples that a step needs."),
    "trainers": ("trainers", "Trainers that are in sync with the run."),
    "sent_bytes": ("total_bytes_sent", "Bytes that rounds have moved."),
    "saved_bytes": ("total_bytes_saved", "Bytes that compression has spared."),
    "term": ("term", "Rises whenever a peer starts to lead."),
    "rollbacks": ("rollbacks", "Rollbacks in the whole run."),
}
_OF_A_PEER = {
    "peer_samples": ("samples", "A peer's committed samples."),
    "peer_verified_samples": ("verified", "A peer's samples that a validator has verified."),
    "peer_samples_per_second": ("samples_per_second", "A peer's committed samples a second, lately."),
}
_PHASES = [phase for phase in (*get_args(Phase), *get_args(Stage)) if phase != "following"]


class Exporter(Collector):
    def __init__(self, views: Views) -> None:
        self._views = views
        # Use a private registry, since a process may hold several coordinators, and other metrics of its own.
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        run, peers = self._views.run(), self._views.every_peer()
        about = {name: run[name] or "" for name in ("run_id", "strategy", "compression", "version")}
        yield _gauge("run_info", "What the run is.", [(about, 1)])
        yield _gauge("phase", "1 for what it is doing.", (({"phase": each}, each == run["phase"]) for each in _PHASES))
        leads = None if run["leader"] is None else run["leader"] == run["coordinator"]
        yield _gauge("leading", "1 if this coordinator leads the run.", [({}, leads)])
        for name, (key, meaning) in _OF_THE_RUN.items():
            yield _gauge(name, meaning, [({}, run[key])])
        scores = (({"name": name}, score["value"]) for name, score in run["held_out_scores"].items())
        yield _gauge("held_out_score", "The last value of each held-out score.", scores)
        times = (({"phase": key.removesuffix("_seconds")}, seconds) for key, seconds in run["last_round"].items())
        yield _gauge("round_seconds", "Where the last round's time went.", times)
        states = Counter(peer["state"] for peer in peers)
        yield _gauge("peers", "Peers by state.", (({"state": s}, states[s]) for s in get_args(PeerState) if peers))
        # List only present peers, and put names in one series only, since strangers can multiply both ids and names.
        here = [peer for peer in peers if peer["state"] not in ("left", "banned")]
        labels = ({key: peer[key] for key in ("peer", "name", "role")} for peer in here)
        yield _gauge("peer_info", "What a peer calls itself.", ((each, 1) for each in labels))
        for name, (key, meaning) in _OF_A_PEER.items():
            yield _gauge(name, meaning, (({"peer": peer["peer"]}, peer[key]) for peer in here))


def _gauge(name: str, meaning: str, samples: Iterable[tuple[dict[str, str], float | None]]) -> GaugeMetricFamily:
    """Build a gauge, leaving out the samples whose value is unknown."""
    family = GaugeMetricFamily(f"hivetrain_{name}", meaning)
    for labels, value in samples:
        if value is not None:
            family.add_sample(family.name, labels, float(value))
    return family
