"""The table's rows: which trials each runs, and what it makes of their reports."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from benchmarks.requirements import installed
from benchmarks.trial import Report, run_trial

Line = tuple[str, str, str, str]

LINKS = [50.0] * 4
# What stock hivemind is tried with, the best being kept: its averager's part size, and seconds of
# (matchmaking, progress refresh).
LARGE_PART_BYTES = 2**21
LOOPBACK_TUNINGS = [(0.15, 0.05), (1.0, 0.1)]
LINK_TUNINGS = [(0.5, 0.1), (1.0, 0.1)]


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
        return f"{self.samples_per_second:.1f} samples/s, {self.computing:.1%} computing, batch {self.batch:.0f}"

    def same_batch(self) -> dict[str, Any]:
        """Stock overshoots its target. These settings give our steps as many samples as its steps really had."""
        return {"target_batch_size": round(self.batch), "sized": True}

    def versus(self, other: "Training") -> str:
        return f"{self.samples_per_second / other.samples_per_second:.2f}x the samples a second"


@dataclass(frozen=True)
class Bench:
    data: str
    repeats: int

    def trial(self, function: str, peers: int, **arguments: Any) -> list[Report]:
        is_stock = function.startswith("stock") or arguments.get("stock")
        path = installed("baseline") if is_stock else installed("torchft") if function.endswith("torchft") else None
        return run_trial(f"benchmarks.{function}", peers, path=path, **arguments)

    def train(self, side: str, peers: int, steps: int, size: str = "reference", **arguments: Any) -> Training:
        # The larger model's micro-batch is small, so that the one in flight does not hide the exchange.
        job = {"data": self.data, "steps": steps, "size": size, "batch_size": 16 if size == "reference" else 4}
        return Training.of(self.trial(f"{side}:train", peers, job=job, **{"warm_up": 2, **arguments}))

    def best_stock(self, tunings: Sequence[tuple[float, float]], **work: Any) -> tuple[tuple[float, float], Training]:
        tried = [(tuning, self.train("stock", tuning=tuning, **work)) for tuning in tunings]
        return max(tried, key=lambda trial: trial[1].samples_per_second)


def round_seconds(reports: Sequence[Report], end: str = "end") -> float:
    """From the first peer's start to the last one's end. The first round, which opens connections, is left out."""
    rounds = range(1, len(reports[0]["start"]))
    return median(max(r[end][i] for r in reports) - min(r["start"][i] for r in reports) for i in rounds)


def exchange(bench: Bench) -> Iterator[Line]:
    for peers, codec in ((4, "int8"), (2, "int8"), (4, "fp16")):
        work: dict[str, Any] = {"values": 25_000_000, "compression": codec}
        turns = []
        # The sides take turns, so that a change in the machine's speed meets them all.
        for _ in range(bench.repeats):
            reports = bench.trial("ours:exchange", peers, rounds=6, **work)
            large = bench.trial("stock:exchange", peers, rounds=4, part_size_bytes=LARGE_PART_BYTES, **work)
            default = bench.trial("stock:exchange", peers, rounds=4, **work)
            turns.append([round_seconds(reports, "received"), *map(round_seconds, (reports, large, default))])
        received, ours, tuned, defaults = map(median, zip(*turns, strict=True))
        with tempfile.TemporaryDirectory() as folder:
            streams = bench.trial("ours:raw_streams", peers, size=reports[0]["bytes"], rounds=10, folder=folder)
        raw = round_seconds(streams)
        name, best = f"Exchange of 25M values, {peers} peers, {codec}", min(tuned, defaults)
        yield (
            name,
            f"{ours:.3f} s",
            f"stock {tuned:.3f} s with 2 MiB parts (defaults {defaults:.3f} s)",
            f"{best / ours:.2f}x as fast",
        )
        yield (
            "The same before decoding",
            f"{received:.3f} s",
            f"raw streams {raw:.3f} s",
            f"{received / raw:.2f}x the time",
        )


def codec(bench: Bench) -> Iterator[Line]:
    (rates,) = bench.trial("codec:measure", 1, device="cpu")
    for verb in ("encode", "decode"):
        ratio = f"{rates[verb] / rates['copy']:.0%}"
        yield f"int8 {verb}, one thread", f"{rates[verb]:.1f} GB/s", f"a copy {rates['copy']:.1f} GB/s", ratio
    yield "int8 relative error, block-scaled input", f"{rates['error']:.4f}", "", ""


def computing(bench: Bench) -> Iterator[Line]:
    for target, steps in ((512, 12), (64, 50)):
        trials = [bench.train("ours", 2, steps, target_batch_size=target) for _ in range(bench.repeats)]
        yield f"Reference job, 2 peers, target {target}", str(Training.median_of(trials)), "", ""


def loopback(bench: Bench) -> Iterator[Line]:
    for compression in ("none", "int8"):
        work: dict[str, Any] = {"peers": 2, "compression": compression}
        _, tuned = bench.best_stock(LOOPBACK_TUNINGS, steps=20, target_batch_size=64, **work)
        ours = bench.train("ours", steps=50, **work, **tuned.same_batch())
        yield f"Reference job, 2 peers, {compression}", str(ours), f"stock {tuned}", ours.versus(tuned)


def alone(bench: Bench) -> Iterator[Line]:
    (times,) = bench.trial("ours:alone", 1, data=bench.data, turns=150)
    ratio = median(ours / plain for ours, plain in zip(times["ours"], times["plain"], strict=True))
    ours, plain = (f"{median(times[name]) * 1000:.1f} ms a step" for name in ("ours", "plain"))
    yield "One peer alone, batch 64", ours, f"a plain loop {plain}", f"{ratio - 1:+.1%}"


def links(bench: Bench) -> Iterator[Line]:
    work: dict[str, Any] = {"peers": 4, "size": "5M", "links": LINKS}
    for compression in ("fp16", "int8"):
        stock_work = {"steps": 5, "warm_up": 1, "target_batch_size": 48, "compression": compression}
        _, tuned = bench.best_stock(LINK_TUNINGS, **stock_work, **work)
        work_at_its_batch = {**work, "compression": compression, **tuned.same_batch()}
        ours = bench.train("ours", steps=8, **work_at_its_batch)
        yield f"Links: 5M parameters, 4 peers, {compression}", str(ours), f"stock {tuned}", ours.versus(tuned)
    overlapped = bench.train("ours", steps=12, overlap=True, **work_at_its_batch)
    yield "The same with overlap", str(overlapped), "without it", overlapped.versus(ours)


def stragglers(bench: Bench) -> Iterator[Line]:
    # Long enough for a slow link to be found, and to be tried again twice when its bench ends.
    work: dict[str, Any] = {"steps": 36, "target_batch_size": 512}
    slower = bench.train("ours", 4, links=LINKS, slowdown=10, **work)
    three = bench.train("ours", 3, links=LINKS[:3], **work)
    others = slower, bench.train("ours", 4, links=[*LINKS[:3], LINKS[0] / 5], **work)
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
        repeats = bench.repeats if millions == 10 else 1
        members = [bench.trial("ours:memory", 3, layers=millions, shared=True)[-1] for _ in range(repeats)]
        assert all(member["samples"] for member in members), "the member contributed nothing"
        peak, code, daemon, shm = (
            median(member[name] - plain[name] for member in members) / 1e6 for name in ("peak", "code", "daemon", "shm")
        )
        yield (
            f"A member's peak memory, {millions}M parameters",
            f"{peak:.0f} MB more ({code:.0f} MB of it library code, {shm:.0f} in /dev/shm); its daemon {daemon:.0f} MB",
            "a plain loop",
            f"{peak / (4 * millions):.2f} fp32 copies ({(peak - code) / (4 * millions):.2f} without the code, "
            f"{(peak + daemon) / (4 * millions):.2f} with the daemon)",
        )


def startup(bench: Bench) -> Iterator[Line]:
    seconds = median(bench.trial("startup:measure", 2, data=bench.data)[1]["seconds"] for _ in range(bench.repeats))
    yield "From starting a trainer to its first micro-batch, imports aside", f"{seconds:.2f} s", "", ""


def _held_out_losses(bench: Bench, steps: int, **settings: Any) -> tuple[list[float], float]:
    """The loss under each of two seeds, and the mean batch."""
    jobs = [{"data": bench.data, "steps": steps, "seed": seed} for seed in (0, 1)]
    trials = [bench.trial("ours:train", 2, job=job, warm_up=1, evaluate=True, **settings) for job in jobs]
    return [reports[0]["loss"] for reports in trials], mean(Training.of(reports).batch for reports in trials)


def _loss_line(name: str, run: tuple[list[float], float], other_name: str, other: tuple[list[float], float]) -> Line:
    ours, theirs = (f"{losses[0]:.3f} and {losses[1]:.3f}, batch {batch:.0f}" for losses, batch in (run, other))
    return f"Held-out loss: {name}", ours, f"{other_name} {theirs}", f"{mean(run[0]) / mean(other[0]) - 1:+.2%}"


def compression_loss(bench: Bench) -> Iterator[Line]:
    work: dict[str, Any] = {"steps": 600, "target_batch_size": 32, "lockstep": True}
    int8, exact = (_held_out_losses(bench, compression=name, **work) for name in ("int8", "none"))
    yield _loss_line("int8, 600 steps", int8, "uncompressed", exact)


def _against_one_machine(bench: Bench, name: str, **settings: Any) -> Line:
    """Three peers' run, and then plain PyTorch with the same recipe on the samples of each of its steps."""
    jobs = [{"data": bench.data, "steps": 250, "seed": seed} for seed in (0, 1)]
    work: dict[str, Any] = {"warm_up": 0, "evaluate": True, "target_batch_size": 64, "min_peers": 3, **settings}
    trials = [bench.trial("ours:train", 3, job=job, **work) for job in jobs]
    spans = [[report["spans"] for report in reports] for reports in trials]
    alone = [report["loss"] for report in bench.trial("ours:replay", len(jobs), jobs=jobs, spans=spans)]
    ours, batch = [reports[0]["loss"] for reports in trials], mean(Training.of(reports).batch for reports in trials)
    late, samples = (sum(report[key] for reports in trials for report in reports) for key in ("late", "samples"))
    third = mean(Training.of(reports).last_peers_share for reports in trials)
    name += f" ({late / samples:.1%} of the samples late, {third:.1%} from the third peer)"
    return _loss_line(name, (ours, batch), "one machine", (alone, batch))


def lateness_loss(bench: Bench) -> Iterator[Line]:
    for network, rates in (("loopback", None), ("the links", LINKS[:3])):
        yield _against_one_machine(bench, f"equal peers on {network}", links=rates)
        yield _against_one_machine(bench, f"one ten times slower on {network}", links=rates, slowdown=10)
    yield _against_one_machine(bench, "the same with sized micro-batches", links=LINKS[:3], slowdown=10, sized=True)


def overlap_loss(bench: Bench) -> Iterator[Line]:
    yield _against_one_machine(bench, "overlap on the links", links=LINKS[:3], overlap=True)


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row
    for row in (
        *(exchange, codec, computing, loopback, alone, links, stragglers),
        *(memory, startup, compression_loss, lateness_loss, overlap_loss),
    )
}
SHAPED_ROWS = {"links", "stragglers", "lateness_loss", "overlap_loss"}
