"""What a seed stands for: a run's settings, its peers, and the faults that they will meet."""

import random
from dataclasses import dataclass

from hivetrain.config.run import RunSettings
from hivetrain.protocol.partition import Partition

FOUNDER = "F"
_NAMES = "abcdeg"
_SMALLEST_PART = 16384

FAULT_WEIGHTS = {
    "kill": 5,
    "power_cut": 2,
    "close": 2,
    "pause": 3,
    "partition": 4,
    "one_way": 1,
    "partial": 2,
    "break": 2,
    "black_hole": 1,
    "slow": 2,
    "lag": 1,
    "join": 2,
    "rollback": 2,
}


@dataclass(frozen=True)
class PeerSpec:
    name: str
    trains: bool
    client_mode: bool
    # Whether it keeps the run on disk, as a coordinator does.
    has_disk: bool
    batch_seconds: float
    batch_size: int


@dataclass(frozen=True)
class Fault:
    kind: str
    # Seconds after the fault before it.
    gap: float
    # If set, it then waits a little for this to happen, since a moment drawn at random is seldom inside a round.
    trigger: str | None
    hits_leader: bool
    # How long it acts, or how long until the peer restarts.
    seconds: float
    restarts: bool


@dataclass(frozen=True)
class Scenario:
    settings: RunSettings
    partition: Partition
    latency: float
    # Steps whose bytes a peer keeps.
    history: int
    # The founder first.
    peers: tuple[PeerSpec, ...]
    latecomers: tuple[PeerSpec, ...]
    faults: tuple[Fault, ...]

    def may_lead(self, peer: str) -> bool:
        return peer == FOUNDER or self.settings.is_standby(peer)


def draw_scenario(chance: random.Random) -> Scenario:
    names = chance.sample(_NAMES, len(_NAMES))
    count = chance.choice((1, 2, 2, 2, 3, 3, 4))
    named = chance.sample(names[:count], min(count, chance.randint(1, 2)))
    standbys = chance.choice((["all"], ["all"], ["all"], named, named, ["none"]))
    pace = chance.uniform(1.5, 3.0)

    def draw_peer(name: str) -> PeerSpec:
        has_disk = name == FOUNDER or (name in standbys and chance.random() < 0.6)
        return PeerSpec(
            name=name,
            trains=not has_disk or chance.random() < 0.5,
            client_mode=not has_disk and name not in standbys and chance.random() < 0.25,
            has_disk=has_disk,
            batch_seconds=pace * chance.uniform(0.7, 1.3),
            batch_size=chance.randint(1, 2),
        )

    specs = [draw_peer(name) for name in (FOUNDER, *names)]
    peers = specs[: count + 1]
    samples = max(1, sum(spec.batch_size for spec in peers if spec.trains))
    settings = RunSettings(
        run_id="simulated",
        target_batch_size=chance.randint((samples + 1) // 2, samples),
        max_staleness=chance.choice((0, 1, 1, 2, 3)),
        overlap=chance.random() < 0.4,
        window_seconds=chance.choice((None, None, None, 0.5, 2.0)),
    )
    values = _SMALLEST_PART * chance.choice((1, 2, 2, 3, 4))
    return Scenario(
        # The names are too short to pass for peer ids.
        settings=settings.model_copy(update={"standbys": standbys}),
        partition=Partition(values, largest=_SMALLEST_PART * chance.randint(1, 2), update_bytes=values // 4),
        latency=chance.choice((0.002, 0.02, 0.05, 0.15)),
        history=chance.choice((1, 3, 8)),
        peers=tuple(peers),
        latecomers=tuple(specs[count + 1 :]),
        faults=tuple(_draw_fault(chance) for _ in range(chance.choice((1, 1, 2, 2, 3, 4)))),
    )


def _draw_fault(chance: random.Random) -> Fault:
    return Fault(
        kind=chance.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))[0],
        gap=chance.choice((0.3, 3.0, 3.0, 10.0)) * chance.random(),
        trigger=chance.choice((None, "plan", "plan", "commit", "takeover")),
        hits_leader=chance.random() < 0.55,
        seconds=chance.choice((3.0, 12.0, 22.0)) * chance.uniform(0.3, 1.0),
        restarts=chance.random() < 0.6,
    )
