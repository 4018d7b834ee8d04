"""What a seed stands for: a run's settings, its peers, and the faults that they will meet."""

import random
from dataclasses import dataclass
from typing import Any

FOUNDER = "F"
NAMES = "abcdeg"
_SMALLEST_PART = 16384

STRATEGIES: dict[str, dict[str, Any]] = {
    "gradients": {"compression": "none"},
    "int8": {},
    "diloco": {"strategy": "diloco", "outer_momentum": 0.5},
    "streaming": {"strategy": "diloco", "fragments": 2},
    "sparse": {"strategy": "sparse"},
    "slices": {"strategy": "slices", "slice_fraction": 0.25, "dense_interval": 4},
}

FAULT_WEIGHTS = {
    "kill": 5,
    "power_cut": 2,
    "close": 2,
    "suspend": 3,
    "partition": 4,
    "one_way": 1,
    "partial": 2,
    "break": 2,
    "black_hole": 1,
    "slow": 2,
    "lag": 1,
    "join": 2,
    "rollback": 2,
    "pause": 2,
}


@dataclass(frozen=True)
class PeerSpec:
    name: str
    # A peer that does not train is a coordinator, and keeps the run on disk.
    trains: bool
    client_mode: bool
    batch_seconds: float
    batch_size: int


@dataclass(frozen=True)
class Fault:
    kind: str
    # The seconds since the fault before it.
    gap: float
    # If set, the fault waits a little for this to happen, since a random moment is seldom inside a round.
    trigger: str | None
    hits_leader: bool
    # How long it acts, or how long until the peer restarts.
    seconds: float
    restarts: bool


@dataclass(frozen=True)
class Scenario:
    strategy: str
    # The run's settings, but for its standbys.
    settings: dict[str, Any]
    standbys: list[str]
    values: int
    # The samples in an epoch if the leader deals them, or None if each trainer draws its own.
    epoch: int | None
    latency: float
    # The founder comes first.
    peers: tuple[PeerSpec, ...]
    latecomers: tuple[PeerSpec, ...]
    faults: tuple[Fault, ...]


def draw_scenario(chance: random.Random) -> Scenario:
    names = chance.sample(NAMES, len(NAMES))
    count = chance.choice((1, 2, 2, 2, 3, 3, 4))
    named = chance.sample(names[:count], min(count, chance.randint(1, 2)))
    standbys = chance.choice((["all"], ["all"], ["all"], named, named, ["none"]))
    pace = chance.uniform(1.5, 3.0)

    def draw_peer(name: str) -> PeerSpec:
        is_coordinator = name == FOUNDER or (name in standbys and name != names[0] and chance.random() < 0.6)
        client_mode = not is_coordinator and name not in standbys and chance.random() < 0.25
        return PeerSpec(name, not is_coordinator, client_mode, pace * chance.uniform(0.7, 1.3), chance.randint(1, 2))

    specs = [draw_peer(name) for name in (FOUNDER, *names)]
    peers = specs[: count + 1]
    samples = sum(spec.batch_size for spec in peers if spec.trains)
    strategy = chance.choice(["gradients", "gradients", *STRATEGIES])
    epoch = chance.choice((None, 7, 30))
    settings = STRATEGIES[strategy] | {
        "run_id": "simulated",
        "target_batch_size": chance.randint((samples + 1) // 2, samples),
        "window_seconds": chance.choice((None, None, None, 0.5, 2.0)),
    }
    if chance.random() < 0.3:
        settings |= {"overlap": True}
    if chance.random() < 0.5:
        settings |= {"max_staleness": chance.choice((0, 1, 2, 3))}
    if (end := chance.random()) < 0.2:
        settings |= {"max_steps": chance.randint(3, 12)}
    elif end < 0.4 and epoch is not None:
        settings |= {"num_train_epochs": chance.randint(1, 2)}
    return Scenario(
        strategy=strategy,
        settings=settings,
        standbys=standbys,
        values=_SMALLEST_PART * chance.choice((1, 2, 2, 3)),
        epoch=epoch,
        latency=chance.choice((0.002, 0.02, 0.05, 0.15)),
        peers=tuple(peers),
        latecomers=tuple(specs[count + 1 :]),
        faults=tuple(_draw_fault(chance) for _ in range(chance.choice((1, 1, 2, 2, 3, 4)))),
    )


def _draw_fault(chance: random.Random) -> Fault:
    return Fault(
        kind=chance.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))[0],
        gap=chance.choice((0.3, 3.0, 3.0, 10.0)) * chance.random(),
        trigger=chance.choice((None, "statement", "statement", "commit", "takeover")),
        hits_leader=chance.random() < 0.55,
        seconds=chance.choice((3.0, 12.0, 22.0)) * chance.uniform(0.3, 1.0),
        restarts=chance.random() < 0.6,
    )
