"""Rows on what a round costs: CPU time, the exchange beside gloo and torchft, and a model ten times as large."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.links import ROUND_TRIP_SECONDS
from benchmarks.rows import Bench, Line, round_seconds

# Each strategy as it would be set for a large model.
STRATEGIES: dict[str, dict[str, Any]] = {
    "gradients": {},
    "diloco": {"compression": "int4", "outer_momentum": 0.9},
    "sparse": {},
    "slices": {},
}


def lone_round(bench: Bench) -> Iterator[Line]:
    for strategy in ("gradients", "sparse"):
        (times,) = bench.trial("costs:lone_round", 1, strategy=strategy, blocks=2, rounds=9)
        ours, adamw = (f"{times[name] * 1000:.0f} ms" for name in ("ours", "adamw"))
        name = f"A lone peer's CPU time for a round of 25M values, {strategy}"
        yield name, ours, f"a fused AdamW step {adamw}", f"{times['ours'] / times['adamw']:.1f}x"


def coordinator_round(bench: Bench) -> Iterator[Line]:
    for strategy in ("gradients", "diloco", "sparse"):
        work = {"strategy": strategy, "blocks": 2, "rounds": 3, "members": 8, **STRATEGIES[strategy]}
        (times,) = bench.trial("costs:coordinator_round", 1, **work)
        name = f"CPU time a parameter among 8 peers, {strategy}"
        yield (
            name,
            f"{times['check'] + times['apply']:.1f} ns to check and apply",
            f"{times['reduce']:.1f} to reduce",
            "",
        )


def collectives(bench: Bench) -> Iterator[Line]:
    for mbits, rounds in ((50, 3), (1000, 6)):
        work: dict[str, Any] = {"links": [mbits] * 4, "values": 25_000_000, "rounds": rounds}
        reports = bench.trial("ours:exchange", 4, compression="int8", **work)
        ours, wire = round_seconds(reports), reports[0]["bytes"] * 8e-6 / mbits
        gloo, torchft = (round_seconds(bench.trial(f"collectives:{name}", 4, **work)) for name in ("gloo", "torchft"))
        yield (
            f"Exchange of 25M values, 4 peers, {mbits} Mbit/s",
            f"{ours:.2f} s: {(ours - 4 * ROUND_TRIP_SECONDS) / wire:.2f}x bytes / bandwidth, plus four round trips",
            f"in fp16, gloo {gloo:.2f} s and torchft {torchft:.2f} s",
            f"{min(gloo, torchft) / ours:.2f}x as fast",
        )


def large_model(bench: Bench) -> Iterator[Line]:
    for strategy, settings in STRATEGIES.items():
        small, large = (_large_run(bench, blocks, strategy=strategy, **settings) for blocks in (2, 20))
        for name in small:
            yield (
                f"{strategy}, 252M parameters: {name}",
                f"{large[name]:.1f}",
                f"{small[name]:.1f} at 25M",
                f"{large[name] / small[name]:.2f}x",
            )


def _large_run(bench: Bench, blocks: int, **settings: Any) -> dict[str, float]:
    coordinator, trainer, joiner = bench.trial("large_run:take_part", 3, blocks=blocks, rounds=3, **settings)
    seconds = {"round": trainer["round"], "join": joiner["join"], "checkpoint": coordinator["checkpoint"]}
    peers = {"coordinator": coordinator, "trainer": trainer, "joiner": joiner}
    figures = {f"ns a parameter for a {name}": each * 1e9 / trainer["values"] for name, each in seconds.items()}
    return figures | {f"the {name}'s bytes a parameter": each["bytes"] for name, each in peers.items()}


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row for row in (lone_round, coordinator_round, collectives, large_model)
}
SHAPED_ROWS = {"collectives"}
