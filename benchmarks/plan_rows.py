"""The row that compares the predictions of `hivetrain plan` with real runs on shaped links."""

import json
from collections.abc import Callable, Iterator
from statistics import mean

from benchmarks.job import MODELS
from benchmarks.rows import Bench, Line
from hivetrain.config.plan import PlanArguments
from hivetrain.config.sources import parse_arguments

_JOINING_MBPS, _MEASURED_SECONDS = 400.0, 8.0
_FAST, _SLOW = "--bandwidth 50 --round_trip_ms 40", "--bandwidth 10 --round_trip_ms 80"
# Micro-batches of 0.4 s, most of it sleep. Rounds are small, so that the links decide much of their time.
_PACED = "--peers 4 --batch_size_per_step 1 --samples_per_second 2.5"
_PACED_RUNS = (
    "--target_batch_size 12",
    "--strategy diloco --compression int4 --target_batch_size 12",
    "--strategy sparse --target_batch_size 8",
    "--strategy slices --slice_fraction 0.1 --target_batch_size 4",
    "--strategy diloco --fragments 4 --target_batch_size 8",
    "--strategy sparse --window_seconds 1.5",
)
# Each group is (the model's size, the flags that its runs share, the flags of each).
GROUPS = (
    ("5M", f"{_PACED} {_FAST}", (*_PACED_RUNS, "--overlap --target_batch_size 12")),
    ("5M", f"{_PACED} {_SLOW}", _PACED_RUNS),
    (
        "5M",
        f"{_PACED} --bandwidth 50 --upload_mbps 10 --round_trip_ms 40 --clients 2",
        ("--strategy sparse --overlap --target_batch_size 8",),
    ),
    # These compute for real, with a core each, and `plan` measures their speed.
    (
        "reference",
        f"--peers 2 --batch_size_per_step 16 {_SLOW}",
        ("--target_batch_size 128", "--strategy sparse --target_batch_size 320"),
    ),
)


def plan(bench: Bench) -> Iterator[Line]:
    for size, shared, runs in GROUPS:
        job = ["--run_id=benchmark", "--model", json.dumps(MODELS[size]), "--max_grad_norm=1", *shared.split()]
        cases = [[*job, *run.split()] for run in runs]
        (forecasts,) = bench.trial("planned:predict", 1, cases=cases)
        for run, flags, forecast in zip(runs, cases, forecasts["rounds"], strict=True):
            arguments = parse_arguments(PlanArguments, flags)
            members, round_trip = arguments.peers + 1, arguments.round_trip_ms / 1000
            work = {"flags": flags, "data": bench.data, "size": size, "seconds": _MEASURED_SECONDS}
            leader, *peers = bench.trial(
                "planned:run", members, links=[_JOINING_MBPS] * members, round_trip=round_trip, **work
            )
            measured = leader | {"sent": mean(peer["sent"] for peer in peers[arguments.clients :])}
            predicted, real = (
                f"{each['seconds']:.2f} s, {each['samples']:.1f} samples, {each['sent'] / 1e6:.2f} MB sent"
                for each in (forecast, measured)
            )
            yield (
                f"Plan: {size}, {shared} {run}",
                f"predicted {predicted}",
                f"measured {real} over {leader['rounds']} rounds",
                f"{forecast['seconds'] / leader['seconds'] - 1:+.0%}",
            )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {"plan": plan}
SHAPED_ROWS = {"plan"}
