"""The rows about misbehaving peers, and about what defending against them costs."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.cheats import CHEATS
from benchmarks.rows import Bench, Line
from benchmarks.strangers import CHEATERS, PEERS, UNLIKE_PEERS
from benchmarks.trial import Report
from hivetrain.transport.libp2p.key_file import KeyFile

# (rounds in a run, rounds before the cheating begins)
LENGTHS = {"gradients": (100, 20), "sparse": (40, 10)}
LONG_RUN_ROUNDS = 500
SEEDS = 2
# (strategy, samples in a micro-batch, micro-batches of a peer in a round, rounds)
PACES = (("gradients", 4, 1, 30), ("gradients", 16, 4, 20), ("sparse", 8, 10, 12))


@contextlib.contextmanager
def _shared(bench: Bench) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as keys:
        for name in ("leader", *(f"player-{number}" for number in range(PEERS))):
            KeyFile(Path(keys, f"{name}.key")).close()
        yield {"data": bench.data, "keys": keys}


def _play(bench: Bench, runs: list[dict[str, Any]]) -> list[Report]:
    """Two at a time, all with the same identities and so with the same batches."""
    with _shared(bench) as shared, tempfile.TemporaryDirectory() as claims:
        first, second = bench.trial("strangers:play_all", 2, runs=runs, claims=claims, **shared)
    return [(first | second)[str(index)] for index in range(len(runs))]


def _cheats(bench: Bench, strategy: str) -> Iterator[Line]:
    rounds, onset = LENGTHS[strategy]
    run = {"strategy": strategy, "rounds": rounds}
    runs = [run | {"cheat": name, "onset": onset, "defended": on} for on in (True, False) for name in CHEATS]
    *reports, alone = _play(bench, [*runs, run | {"peers": PEERS - CHEATERS, "defended": False}])
    yield f"{strategy}: six honest peers alone", f"loss {alone['loss']:.3f}", "", ""
    for name, ours, bare in zip(CHEATS, reports, reports[len(CHEATS) :], strict=False):
        after = ours["told_apart_after"]
        found = f"below every honest peer after {after} rounds" if after else "not told apart"
        fates = f"{found}, banned after {ours['banned_after']}; honest banned {ours['honest_banned']}"
        ratios = f"{ours['loss'] / alone['loss'] - 1:+.2%}; undefended {bare['loss'] / alone['loss'] - 1:+.2%}"
        yield f"{strategy}: {name}", f"loss {ours['loss']:.3f}, {fates}", f"undefended {bare['loss']:.3f}", ratios


def cheats_gradients(bench: Bench) -> Iterator[Line]:
    return _cheats(bench, "gradients")


def cheats_sparse(bench: Bench) -> Iterator[Line]:
    return _cheats(bench, "sparse")


def honest_runs(bench: Bench) -> Iterator[Line]:
    """Long runs of unlike peers, and the defences' cost in loss. They share a row so that neither core is idle."""
    long = {"rounds": LONG_RUN_ROUNDS, "defended": True, "peers": UNLIKE_PEERS}
    runs = [long | {"strategy": "sparse", "turns": 2}, long | {"strategy": "gradients"}]
    cases = [(strategy, on, seed) for strategy in LENGTHS for on in (True, False) for seed in range(SEEDS)]
    pairs = [{"strategy": name, "rounds": LENGTHS[name][0], "defended": on, "seed": seed} for name, on, seed in cases]
    reports = _play(bench, runs + pairs)
    for run, report in zip(runs, reports, strict=False):
        passed, failed = map(sum, zip(*report["honest_checks"], strict=True))
        clipped, parts = report["honest_clipped"]
        scores = " ".join(f"{score:.2f}" for score in report["honest_scores"])
        yield (
            f"{run['strategy']}: unlike honest peers, {LONG_RUN_ROUNDS} rounds",
            f"{report['honest_banned']} banned, least weight {report['least_trust']:.0%}, scores {scores}",
            f"{failed} of {passed + failed} checks failed; verified {report['honest_verified']}",
            f"{clipped} of {parts} parts clipped, {report['honest_doubted']} results doubted",
        )
    losses = {case: report["loss"] for case, report in zip(cases, reports[len(runs) :], strict=True)}
    for strategy in LENGTHS:
        ours, bare = ([losses[strategy, on, seed] for seed in range(SEEDS)] for on in (True, False))
        texts = [" and ".join(f"{loss:.4f}" for loss in each) for each in (ours, bare)]
        ratio = f"{mean(ours) / mean(bare) - 1:+.2%}"
        yield f"{strategy}: eight honest peers' loss", texts[0], f"undefended {texts[1]}", ratio


def defence_time(bench: Bench) -> Iterator[Line]:
    for strategy, batch_size, turns, rounds in PACES:
        with _shared(bench) as shared:
            pace = {"strategy": strategy, "batch_size": batch_size, "turns": turns, "rounds": rounds}
            (times,) = bench.trial("strangers:time_both", 1, **shared, **pace)
        bare, ours, validator = times["undefended"], times["peers"], times["validator"]
        yield (
            f"{strategy}: a round of {PEERS * batch_size * turns} samples",
            f"{ours:.3f} s for the peers, {validator:.3f} s for the validator",
            f"undefended {bare:.3f} s",
            f"{bare / ours - 1:+.1%} throughput; {bare / (ours + validator) - 1:+.1%} if they share a machine",
        )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row for row in (cheats_gradients, cheats_sparse, honest_runs, defence_time)
}
