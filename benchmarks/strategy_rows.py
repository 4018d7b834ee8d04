"""The rows about strategies. They leave their curves in `CURVES`, from which `benchmarks.plot` draws."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.rows import Bench, Line
from benchmarks.trial import Report

CURVES = Path(__file__).with_name("curves.json")

PEERS, BATCH, STEPS, WARMUP_STEPS, SEQUENCE_LENGTH, VALUES = 4, 8, 1800, 60, 64, 492_160
MARKS = [30, 60, 120, 180, 300, 450, 600, 900, 1200, 1500, 1650, STEPS]
# What the one machine tries: (learning rate, Adam's first beta)
RECIPES = ((1e-3, 0.9), (1.4e-3, 0.9), (2e-3, 0.9), (1.4e-3, 0.6))
# (local steps in a round, seeds, changes to the job, settings)
LOCKSTEP: dict[str, tuple[int, int, dict[str, Any], dict[str, Any]]] = {
    "sparse": (10, 2, {"rate": 3.5e-3, "beta1": 0.6}, {"top_k": 88}),
    "diloco": (15, 2, {}, {"compression": "int4"}),
    "slices": (1, 1, {}, {}),
    "gradients": (1, 1, {}, {}),
}

HOME_LINKS: dict[str, Any] = {"links": [10.0] * PEERS, "round_trip": 0.08}
GOAL = 2.2
RACE_MARKS = [13.0 * turn for turn in range(1, 13)]
# (micro-batches in a round, settings)
RACERS: dict[str, tuple[int, dict[str, Any]]] = {
    "sparse": (68, {"overlap": True}),
    "diloco": (12, {"compression": "int4", "fragments": 4}),
    "slices": (8, {"overlap": True, "slice_fraction": 0.05}),
    "gradients": (32, {}),
}
# (micro-batches in a round, how many times as long it may train as our best took, options)
STOCK: dict[str, tuple[int, float, dict[str, Any]]] = {
    "fp16": (16, 5.3, {}),
    "local updates": (128, 2.5, {"mode": "local"}),
    "PowerSGD": (16, 1.5, {"mode": "power"}),
}


def _save(figure: str, name: str, points: Sequence[Report]) -> None:
    curves = json.loads(CURVES.read_text()) if CURVES.exists() else {}
    curves.setdefault(figure, {})[name] = [{key: round(value, 4) for key, value in p.items()} for p in points]
    CURVES.write_text(json.dumps(curves) + "\n")


def _merged(reports: Sequence[Report], by: str) -> list[Report]:
    return sorted((point for report in reports for point in report["curve"]), key=lambda point: point[by])


def _losses(losses: Sequence[float]) -> str:
    return " and ".join(f"{loss:.3f}" for loss in losses)


def strategy_loss(bench: Bench) -> Iterator[Line]:
    job = {"data": bench.data, "steps": STEPS, "batch_size": PEERS * BATCH}
    alone = []
    for rate, beta1 in RECIPES:
        alone.append(bench.trial("curves:one_machine", 2, job={**job, "rate": rate, "beta1": beta1}, marks=MARKS))
        yield f"One machine, rate {rate:g}, beta {beta1}", "", _losses([report["loss"] for report in alone[-1]]), ""
    best = min(alone, key=lambda reports: mean(report["loss"] for report in reports))
    _save("lockstep", "one machine", best[0]["curve"])
    baseline = mean(report["loss"] for report in best)
    # Up to the reducers and back, in fp16, with nothing for headers or for joining.
    dense_bytes = STEPS * 2 * (PEERS - 1) * 2 * VALUES
    for name, (local_steps, seeds, recipe, settings) in LOCKSTEP.items():
        job = {"data": bench.data, "steps": STEPS // local_steps, "warmup_steps": WARMUP_STEPS // local_steps}
        work = {"local_steps": local_steps, "marks": MARKS, "strategy": name, "own_network": True, **settings}
        trials = [
            bench.trial("curves:in_lockstep", PEERS, job={**job, **recipe, "batch_size": BATCH, "seed": seed}, **work)
            for seed in range(seeds)
        ]
        _save("lockstep", name, _merged(trials[0], "samples"))
        losses, wire = [trial[0]["loss"] for trial in trials], mean(trial[0]["bytes"] for trial in trials)
        yield (
            f"Held-out loss: {name}",
            _losses(losses),
            f"one machine {baseline:.3f}",
            f"{mean(losses) / baseline - 1:+.2%}",
        )
        against = f"per-step fp16 all-reduce {dense_bytes / 1e6:.0f} MB"
        yield f"Bytes on the wire: {name}", f"{wire / 1e6:.1f} MB", against, f"{dense_bytes / wire:.1f}x fewer"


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


def race(bench: Bench, trial: str, batches: int, marks: Sequence[float], **arguments: Any) -> list[Report]:
    """Everyone warms up over the same samples, but over three rounds at least, and then holds the rate."""
    warmup = max(3, 20 * PEERS // batches)
    job = {"data": bench.data, "steps": 0, "size": "5M", "batch_size": BATCH, "rate": 1e-3, "warmup_steps": warmup}
    job |= arguments.pop("job", {})
    return bench.trial(trial, PEERS, job=job, marks=marks, target_batch_size=batches * BATCH, **HOME_LINKS, **arguments)


def home_links(bench: Bench) -> Iterator[Line]:
    best = math.inf
    for name, (batches, settings) in RACERS.items():
        reports = race(bench, "curves:race", batches, RACE_MARKS, strategy=name, **settings)
        _save("race", name, points := _merged(reports, "seconds"))
        best = min(best, seconds_to_goal(points))
        computing = mean(report["computing"] for report in reports)
        yield f"Home links: {name}", f"{_outcome(points)}, {computing:.1%} computing", "", ""
    for name, (batches, patience, options) in STOCK.items():
        marks = [min(best, RACE_MARKS[-1]) * patience * turn / 12 for turn in range(1, 13)]
        points = _merged(race(bench, "stock:race", batches, marks, **options), "seconds")
        _save("race", f"hivemind, {name}", points)
        seconds = seconds_to_goal(points)
        ratio = f"{seconds / best:.1f}x" if seconds < math.inf else f"over {points[-1]['seconds'] / best:.1f}x"
        yield "Home links: the best of ours", f"{best:.0f} s", f"stock {name} {_outcome(points)}", f"{ratio} sooner"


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
    row.__name__: row for row in (strategy_loss, home_links, sparse_codec, sparse_crowd)
}
SHAPED_ROWS = {"strategy_loss", "home_links"}
