"""The rows about strategies. The race leaves its curves in `CURVES`, from which `benchmarks.plot` draws."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.corpus import reporting_corpus
from benchmarks.rows import Bench, Line
from benchmarks.trial import Report

CURVES = Path(__file__).with_name("curves.json")

PEERS, BATCH = 4, 16
HOME_LINKS: dict[str, Any] = {"links": [10.0] * PEERS, "round_trip": 0.08}
GOAL = 2.2
_MARKS = 12
_MUON = {"optimizer_name": "muon", "rate": 4e-3}
_ADAMW = {"optimizer_name": "adamw", "rate": 1e-3, "beta1": 0.7}
# (optimizer, micro-batches in a round, seconds, settings)
Racer = tuple[dict[str, Any], int, float, dict[str, Any]]
RACERS: dict[str, Racer] = {
    "diloco": (_MUON, 8, 110, {"strategy": "diloco", "compression": "ternary", "fragments": 4}),
    "sparse": (_MUON, 16, 110, {"strategy": "sparse", "overlap": True}),
}
STOCK: dict[str, Racer] = {
    "local updates, our Muon": (_MUON, 48, 180, {"mode": "local"}),
    "local updates, AdamW": (_ADAMW, 64, 330, {"mode": "local"}),
}
# These are far behind, and take twenty minutes.
SLOWER_STOCK: dict[str, Racer] = {
    "fp16": (_ADAMW, 8, 750, {}),
    "PowerSGD": (_ADAMW, 8, 400, {"mode": "power"}),
}


def seconds_to_goal(points: Sequence[Report]) -> float:
    """Between the points on either side of it, or infinite if none reaches it."""
    for before, after in itertools.pairwise(points):
        if before["loss"] > GOAL >= after["loss"]:
            along = (before["loss"] - GOAL) / (before["loss"] - after["loss"])
            return float(before["seconds"] + along * (after["seconds"] - before["seconds"]))
    return math.inf


def _outcome(points: Sequence[Report]) -> str:
    if (seconds := seconds_to_goal(points)) < math.inf:
        return f"{GOAL} after {seconds:.0f} s"
    return f"{points[-1]['loss']:.2f} after {points[-1]['seconds']:.0f} s"


def race(bench: Bench, trial: str, racer: Racer) -> tuple[list[Report], list[Report]]:
    """Return the peers' reports, and their curve.

    Everyone warms up over the same samples, but over three rounds at least, and then holds the rate.
    """
    optimizer, batches, seconds, settings = racer
    job = {"data": reporting_corpus(), "seed": 1, "steps": 0, "size": "5M", "batch_size": BATCH, **optimizer}
    job["warmup_steps"] = max(3, 10 * PEERS // batches)
    marks = [seconds * turn / _MARKS for turn in range(1, _MARKS + 1)]
    reports = bench.trial(
        trial, PEERS, job=job, marks=marks, target_batch_size=batches * BATCH, **HOME_LINKS, **settings
    )
    return reports, sorted((point for report in reports for point in report["curve"]), key=lambda each: each["seconds"])


def home_links(bench: Bench) -> Iterator[Line]:
    best, curves = math.inf, {}
    for name, racer in RACERS.items():
        reports, curves[name] = race(bench, "curves:race", racer)
        best = min(best, seconds_to_goal(curves[name]))
        computing = mean(report["computing"] for report in reports)
        yield f"Home links: {name}", f"{_outcome(curves[name])}, {computing:.1%} computing", "", ""
    for name, racer in STOCK.items():
        points = curves[f"hivemind, {name}"] = race(bench, "stock:race", racer)[1]
        seconds = seconds_to_goal(points)
        ratio = f"{seconds / best:.1f}x" if seconds < math.inf else f"over {points[-1]['seconds'] / best:.1f}x"
        yield "Home links: the best of ours", f"{best:.0f} s", f"stock {name} {_outcome(points)}", f"{ratio} sooner"
    rounded = {name: [{key: round(each[key], 4) for key in each} for each in curve] for name, curve in curves.items()}
    CURVES.write_text(json.dumps(rounded) + "\n")


def slower_stock(bench: Bench) -> Iterator[Line]:
    for name, racer in SLOWER_STOCK.items():
        yield "Home links", "", f"stock {name} {_outcome(race(bench, 'stock:race', racer)[1])}", ""


def sparse_codec(bench: Bench) -> Iterator[Line]:
    (rates,) = bench.trial("codec:measure_sparse", 1, device="cpu")
    against = f"torch.topk alone {rates['topk']:.2f} GB/s"
    yield "Sparse encode, one thread", f"{rates['encode']:.2f} GB/s", against, f"{rates['encode'] / rates['topk']:.1f}x"
    yield "Sparse decode, one thread", f"{rates['decode']:.2f} GB/s", "", ""
    yield "Bits for a kept value at k 128", f"{rates['bits']:.2f}", "", ""


def sparse_crowd(bench: Bench) -> Iterator[Line]:
    job = {"data": bench.data, "steps": 20, "batch_size": 2, "warmup_steps": 4}
    few, _ = bench.trial("many_sparse:train", 2, job=job, members=4, local_steps=15)
    many, unbounded = bench.trial("many_sparse:train", 2, job=job, members=64, local_steps=15)
    ours, against = (f"{report['download'] / 1e3:.0f} kB a round" for report in (many, few))
    yield (
        "Sparse: a member's download with 64 peers",
        ours,
        f"with 4, {against}",
        f"{many['download'] / few['download']:.2f}x",
    )
    against = f"no second top-k {unbounded['loss']:.3f}, at {unbounded['download'] / 1e3:.0f} kB"
    yield (
        "Sparse: held-out loss with 64 peers",
        f"{many['loss']:.3f}",
        against,
        f"{many['loss'] / unbounded['loss'] - 1:+.2%}",
    )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row for row in (home_links, slower_stock, sparse_codec, sparse_crowd)
}
SHAPED_ROWS = {"home_links", "slower_stock"}
