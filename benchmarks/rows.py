"""The table's rows: which trials each runs, and what it makes of their reports."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.crew import Report, run_trial
from benchmarks.links import ROUND_TRIP_SECONDS

Line = tuple[str, str, str, str]

LINKS = [50.0] * 4
# Stock hivemind's best settings here: its averager's part size, and (matchmaking, progress refresh) in seconds.
BEST_PART_BYTES = 2**21
BEST_TUNING = {"loopback": (0.15, 0.05), "links": (1.0, 0.1)}


@dataclass(frozen=True)
class Training:
    computing: float
    steps_per_second: float
    samples_per_second: float
    batch: float
    last_peers_share: float

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Training":
        seconds, steps = reports[0]["seconds"], reports[0]["steps"]
        samples = sum(report["samples"] for report in reports)
        computing = mean(report["computing"] for report in reports) / seconds
        return cls(computing, steps / seconds, samples / seconds, samples / steps, reports[-1]["samples"] / samples)

    @classmethod
    def median_of(cls, trials: Sequence["Training"]) -> "Training":
        return cls(*map(median, zip(*(vars(trial).values() for trial in trials), strict=True)))

    def __str__(self) -> str:
        return f"{self.computing:.1%} computing, {self.steps_per_second:.2f} steps/s, batch {self.batch:.0f}"


@dataclass(frozen=True)
class Bench:
    data: str
    repeats: int
    baseline_pins: Path

    def trial(self, function: str, peers: int, **arguments: Any) -> list[Report]:
        path = self.baseline_pins if function.startswith("stock") else None
        return run_trial(f"benchmarks.{function}", peers, path=path, **arguments)

    def train(self, side: str, peers: int, steps: int, size: str = "reference", **arguments: Any) -> Training:
        # The larger model's micro-batch is small, so that the one in flight does not hide the exchange.
        job = {"data": self.data, "steps": steps, "size": size, "batch_size": 16 if size == "reference" else 4}
        return Training.of(self.trial(f"{side}:train", peers, job=job, **{"warm_up": 2, **arguments}))

    def in_turn(self, *trials: Callable[[], Training]) -> list[Training]:
        """Each trial's medians. They take turns, so that a change in the machine's speed meets them all."""
        turns = [[trial() for trial in trials] for _ in range(self.repeats)]
        return [Training.median_of(results) for results in zip(*turns, strict=True)]


def _round_seconds(reports: Sequence[Report], end: str = "end") -> float:
    """From the first peer's start to the last one's end. The first round, which opens connections, is left out."""
    rounds = range(1, len(reports[0]["start"]))
    return median(max(r[end][i] for r in reports) - min(r["start"][i] for r in reports) for i in rounds)


def exchange(bench: Bench) -> Iterator[Line]:
    for peers, codec in ((4, "int8"), (2, "int8"), (4, "fp16")):
        work: dict[str, Any] = {"values": 25_000_000, "compression": codec}
        reports = bench.trial("ours:exchange", peers, rounds=10, **work)
        tuned = _round_seconds(bench.trial("stock:exchange", peers, rounds=6, part_size_bytes=BEST_PART_BYTES, **work))
        defaults = _round_seconds(bench.trial("stock:exchange", peers, rounds=6, **work))
        with tempfile.TemporaryDirectory() as folder:
            streams = bench.trial("ours:raw_streams", peers, size=reports[0]["bytes"], rounds=10, folder=folder)
        ours, applied, raw = _round_seconds(reports), _round_seconds(reports, "applied"), _round_seconds(streams)
        name, best = f"Exchange of 25M values, {peers} peers, {codec}", min(tuned, defaults)
        yield name, f"{ours:.3f} s", f"stock {tuned:.3f} s (defaults {defaults:.3f} s)", f"{best / ours:.2f}x as fast"
        yield "The same, decoded and stepped by SGD", f"{applied:.3f} s", "stock", f"{best / applied:.2f}x as fast"
        yield "The same bytes on raw streams", "", f"{raw:.3f} s", f"{ours / raw:.2f}x the time"


def codec(bench: Bench) -> Iterator[Line]:
    (rates,) = bench.trial("codec:measure", 1, device="cpu")
    for verb in ("encode", "decode"):
        ratio = f"{rates[verb] / rates['copy']:.0%}"
        yield f"int8 {verb}, one thread", f"{rates[verb]:.1f} GB/s", f"a copy {rates['copy']:.1f} GB/s", ratio
    yield "int8 relative error, block-scaled input", f"{rates['error']:.4f}", "", ""


def computing(bench: Bench) -> Iterator[Line]:
    for target, steps in ((512, 14), (64, 50)):
        yield _computing_at(bench, target, steps)


def _computing_at(bench: Bench, target: int, steps: int) -> Line:
    ours, tuned = bench.in_turn(
        lambda: bench.train("ours", 2, steps, target_batch_size=target),
        lambda: bench.train("stock", 2, min(steps, 30), target_batch_size=target, tuning=BEST_TUNING["loopback"]),
    )
    defaults = bench.train("stock", 2, 3, warm_up=1, target_batch_size=target)
    ratio = f"{ours.steps_per_second / tuned.steps_per_second:.2f}x the steps"
    return f"Reference job, 2 peers, target {target}", str(ours), f"stock {tuned} (defaults {defaults})", ratio


def alone(bench: Bench) -> Iterator[Line]:
    (times,) = bench.trial("ours:alone", 1, data=bench.data, turns=15)
    ratio = median(ours / plain for ours, plain in zip(times["ours"], times["plain"], strict=True))
    ours, plain = (f"{median(times[name]) * 1000:.1f} ms a step" for name in ("ours", "plain"))
    yield "One peer alone, batch 64", ours, f"a plain loop {plain}", f"{ratio - 1:+.1%}"


def links(bench: Bench) -> Iterator[Line]:
    reports = bench.trial("ours:exchange", 4, links=LINKS, values=5_000_000, rounds=12, compression="int8")
    seconds, wire = _round_seconds(reports), reports[0]["bytes"] * 8e-6 / LINKS[0]
    ratio = f"{(seconds - 4 * ROUND_TRIP_SECONDS) / wire:.2f}x, plus four round trips"
    yield "Links: exchange of 5M values, 4 peers", f"{seconds:.2f} s", f"bytes / bandwidth {wire:.2f} s", ratio
    work: dict[str, Any] = {"size": "5M", "links": LINKS, "target_batch_size": 48}
    ours, overlapped, tuned = bench.in_turn(
        lambda: bench.train("ours", 4, 8, **work),
        lambda: bench.train("ours", 4, 12, overlap=True, **work),
        lambda: bench.train("stock", 4, 5, warm_up=1, compression="fp16", tuning=BEST_TUNING["links"], **work),
    )
    defaults = bench.train("stock", 4, 3, warm_up=1, compression="fp16", **work)
    ratio = f"{ours.steps_per_second / tuned.steps_per_second:.2f}x the steps"
    yield "Links: 5M parameters, 4 peers, target 48", str(ours), f"stock fp16 {tuned} (defaults {defaults})", ratio
    ratio = f"{overlapped.samples_per_second / ours.samples_per_second:.2f}x the samples"
    yield "The same with overlap", str(overlapped), "without it", ratio


def stragglers(bench: Bench) -> Iterator[Line]:
    work: dict[str, Any] = {"steps": 16, "target_batch_size": 512}
    three, *others = bench.in_turn(
        lambda: bench.train("ours", 3, links=LINKS[:3], **work),
        lambda: bench.train("ours", 4, links=LINKS, slowdown=10, **work),
        lambda: bench.train("ours", 4, links=[*LINKS[:3], LINKS[0] / 5], **work),
    )
    for how, four in zip(("ten times slower", "on a fifth of the bandwidth"), others, strict=True):
        yield (
            f"Links: reference job, target 512, one of 4 peers {how}",
            f"{four.samples_per_second:.0f} samples/s, {four.last_peers_share:.1%} from that peer",
            f"the other three alone {three.samples_per_second:.0f} samples/s",
            f"{four.samples_per_second / three.samples_per_second:.0%}",
        )


def memory(bench: Bench) -> Iterator[Line]:
    for millions in (10, 100):
        (plain,) = bench.trial("ours:memory", 1, layers=millions, shared=False)
        member = bench.trial("ours:memory", 3, layers=millions, shared=True)[-1]
        assert member["samples"], "the member contributed nothing"
        extra = member["peak"] - plain["peak"]
        shm = member["shm"] - plain["shm"]
        ours = f"{extra / 1e6:.0f} MB more, and {member['daemon'] / 1e6:.0f} MB in its daemon; {shm} B of /dev/shm"
        copies = f"{extra / (4e6 * millions):.2f} fp32 copies"
        yield f"A member's peak memory, {millions}M parameters", ours, "a plain loop", copies


def startup(bench: Bench) -> Iterator[Line]:
    seconds = median(bench.trial("startup:measure", 2, data=bench.data)[1]["seconds"] for _ in range(bench.repeats))
    yield "From starting a trainer to its first micro-batch, imports aside", f"{seconds:.2f} s", "", ""


def _held_out_losses(bench: Bench, steps: int, **settings: Any) -> list[float]:
    jobs = [{"data": bench.data, "steps": steps, "seed": seed} for seed in (0, 1)]
    return [bench.trial("ours:train", 2, job=job, warm_up=1, evaluate=True, **settings)[0]["loss"] for job in jobs]


def _loss_line(name: str, losses: list[float], other_name: str, others: list[float]) -> Line:
    ours, theirs = (" and ".join(f"{loss:.3f}" for loss in side) for side in (losses, others))
    return (
        f"Held-out loss, two seeds: {name}",
        ours,
        f"{other_name} {theirs}",
        f"{mean(losses) / mean(others) - 1:+.2%}",
    )


def compression_loss(bench: Bench) -> Iterator[Line]:
    int8, exact = (
        _held_out_losses(bench, 900, target_batch_size=32, lockstep=True, compression=name) for name in ("int8", "none")
    )
    yield _loss_line("int8, 900 steps of 32", int8, "uncompressed", exact)


def lateness_loss(bench: Bench) -> Iterator[Line]:
    work: dict[str, Any] = {"steps": 300, "target_batch_size": 64}
    fresh = _held_out_losses(bench, lockstep=True, **work)
    yield _loss_line("the defaults, 300 steps of 64", _held_out_losses(bench, **work), "nothing late", fresh)
    overlapped = _held_out_losses(bench, links=LINKS[:2], overlap=True, **work)
    yield _loss_line("overlap on the links, 300 steps of 64", overlapped, "nothing late", fresh)


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row
    for row in (
        *(exchange, codec, computing, alone, links, stragglers),
        *(memory, startup, compression_loss, lateness_loss),
    )
}
SHAPED_ROWS = {"links", "stragglers", "lateness_loss"}
