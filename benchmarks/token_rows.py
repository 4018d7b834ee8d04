"""The rows on loss at equal tokens. All but `real_tokens` are simulated in one process."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.corpus import reporting_corpus
from benchmarks.rows import Bench, Line
from benchmarks.simulation import Experiment, simulate
from benchmarks.trial import Report, TrialPeer

# The rates were tuned with seed 0, on the sources of python3.11-doc.
_SEEDS = (1, 2)

ADAMW = Experiment("adamw", 2e-3, recipe={"adam_beta1": 0.7})
MUON = Experiment("muon", 1e-2, recipe={"momentum": 0.8})
SPARSE = Experiment("muon", 7e-3, peers=4, local_steps=10, run={"strategy": "sparse"})
INT4 = Experiment("muon", 6e-3, peers=4, local_steps=15, run={"strategy": "diloco", "compression": "int4"})
TERNARY = replace(INT4, local_steps=60, run={"strategy": "diloco", "compression": "ternary"})
STREAMING = replace(TERNARY, local_steps=15, run=TERNARY.run | {"fragments": 4})
SLICES = replace(SPARSE, local_steps=2, run={"strategy": "slices", "slice_fraction": 0.05})


class Result(NamedTuple):
    losses: Sequence[float]
    fewer_bytes: float

    def __str__(self) -> str:
        losses = " and ".join(f"{loss:.3f}" for loss in self.losses)
        return f"{losses}, {self.fewer_bytes:.0f}x fewer bytes" if self.fewer_bytes else losses

    def against(self, other: "Result") -> str:
        return f"{mean(self.losses) / mean(other.losses) - 1:+.1%}"


def simulated(trial: TrialPeer, data: str, experiments: list[dict]) -> Report:
    return dict(simulate(Experiment(**experiments[trial.rank]), data))


def _side_by_side(bench: Bench, experiments: Sequence[Experiment]) -> list[Result]:
    work = {"data": reporting_corpus(), "experiments": list(map(asdict, experiments))}
    reports = bench.trial("token_rows:simulated", len(experiments), **work)
    return [Result([report["loss"]], report["fewer_bytes"]) for report in reports]


# Rows that run together share their baselines.
@functools.cache
def _over_seeds(bench: Bench, experiment: Experiment) -> Result:
    results = _side_by_side(bench, [replace(experiment, seed=seed) for seed in _SEEDS])
    return Result([each.losses[0] for each in results], mean(each.fewer_bytes for each in results))


def _against_one_machine(name: str, result: Result, adamw: Result, muon: Result) -> Line:
    one_machine = f"one machine: AdamW {adamw}; Muon {muon}"
    return name, str(result), one_machine, f"{result.against(adamw)} of AdamW, {result.against(muon)} of Muon"


def equal_tokens(bench: Bench) -> Iterator[Line]:
    adamw, muon = _over_seeds(bench, ADAMW), _over_seeds(bench, MUON)
    for name, experiment in {"sparse": SPARSE, "diloco, ternary": TERNARY, "diloco, int4": INT4}.items():
        yield _against_one_machine(name, _over_seeds(bench, experiment), adamw, muon)


def late_tokens(bench: Bench) -> Iterator[Line]:
    for name, on_time, late in (
        ("gradients, all a step late", MUON, replace(MUON, late_steps=1)),
        ("sparse, a round late", SPARSE, replace(SPARSE, late_steps=10)),
        ("diloco, a third of a round late", INT4, replace(INT4, late_steps=5)),
        ("diloco in 4 fragments, each a round late", TERNARY, replace(STREAMING, late_steps=15)),
        ("slices, a round late", SLICES, replace(SLICES, late_steps=2)),
    ):
        result, without = _over_seeds(bench, late), _over_seeds(bench, on_time)
        yield name, str(result), f"without overlap: {without}", result.against(without)


def crowded_tokens(bench: Bench) -> Iterator[Line]:
    many, few = _over_seeds(bench, replace(SPARSE, peers=16)), _over_seeds(bench, SPARSE)
    yield "sparse, 16 peers", str(many), f"4 peers: {few}", many.against(few)


def larger_tokens(bench: Bench) -> Iterator[Line]:
    """One seed. The model is twice as wide, so every rate is halved, and none is tuned."""

    def larger(*experiments: Experiment) -> list[Result]:
        changes: dict[str, Any] = {"size": "5M", "seed": _SEEDS[0], "bf16": True}
        return _side_by_side(bench, [replace(each, rate=each.rate / 2, **changes) for each in experiments])

    adamw, muon = larger(ADAMW, MUON)
    for name, result in zip(("sparse", "diloco, ternary"), larger(SPARSE, TERNARY), strict=True):
        yield _against_one_machine(f"5M, {name}", result, adamw, muon)


def on_real_peers(experiment: Experiment, data: str) -> dict[str, Any]:
    """The arguments of a trial that repeats the experiment, on the same samples."""
    job = {"data": data, "optimizer_name": experiment.optimizer, "rate": experiment.rate, "seed": experiment.seed}
    job |= {"steps": experiment.rounds, "warmup_steps": experiment.warmup_rounds}
    job |= {"batch_size": experiment.batch // experiment.peers}
    return {"job": job, "local_steps": experiment.local_steps, "own_network": True, **experiment.run}


def real_tokens(bench: Bench) -> Iterator[Line]:
    """The first seed again, on real peers. Every byte on their network counts."""
    for name, experiment in {"sparse": SPARSE, "diloco, ternary": TERNARY}.items():
        work = on_real_peers(replace(experiment, seed=_SEEDS[0]), reporting_corpus())
        report = bench.trial("curves:in_lockstep", experiment.peers, **work)[0]
        result = Result([report["loss"]], experiment.fp16_bytes(report["values"]) / report["bytes"])
        yield f"Real peers, {name}", str(result), f"{report['bytes'] / 1e6:.1f} MB on the wire", ""


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row for row in (equal_tokens, late_tokens, crowded_tokens, larger_tokens, real_tokens)
}
SHAPED_ROWS = {"real_tokens"}
