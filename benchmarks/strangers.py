"""Trials with misbehaving peers. A worker plays whole runs, each in its own process, one after another."""

import contextlib
import gc
import logging
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.cheats import CHEATS
from benchmarks.job import MAX_GRAD_NORM, MODELS
from benchmarks.league import League, Player
from benchmarks.trial import ROOT, Report, TrialPeer
from hivetrain.config.trust import TrustSettings

PEERS, CHEATERS, BATCH = 8, 2, 4
DEFENDED = {
    name: value
    for name, value in yaml.safe_load((ROOT / "configs" / "public.yaml").read_text()).items()
    if name in TrustSettings.model_fields
}
UNDEFENDED = {"clipping": "none", "max_peer_weight": 1e6}
# (a peer's micro-batches in a round, the job's recipe, the run's settings)
STRATEGIES: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {
    "gradients": (1, {"learning_rate": 2e-3, "adam_beta1": 0.9, "warmup_steps": 30}, {}),
    "sparse": (5, {"learning_rate": 3.5e-3, "adam_beta1": 0.6, "warmup_steps": 6}, {"top_k": 88}),
}
# Arguments of `League.add`.
UNLIKE_PEERS: list[dict[str, Any]] = [
    {},
    {},
    {"speed": 3},
    {"speed": 0.1},
    {"batch_size": 1},
    {"is_stale": True},
    {"precision": "bf16"},
    {"precision": "bf16", "is_stale": True, "speed": 0.5},
]


def play_all(trial: TrialPeer, runs: list[dict[str, Any]], claims: str, **shared: Any) -> Report:
    """Each worker takes the next run that no other has."""
    reports = {}
    for index, run in enumerate(runs):
        with contextlib.suppress(FileExistsError):
            os.mkdir(Path(claims, str(index)))
            reports[str(index)] = play(**shared, **run)
            # A row takes many minutes.
            print(run, reports[str(index)], file=sys.stderr, flush=True)
    return reports


@contextlib.contextmanager
def _league(
    data: str,
    keys: str,
    strategy: str,
    rounds: int,
    defended: bool,
    peers: int | list[dict[str, Any]] = PEERS,
    seed: int = 0,
    batch_size: int = BATCH,
    turns: int | None = None,
    changes: dict[str, Any] | None = None,
) -> Iterator[League]:
    usual_turns, recipe, settings = STRATEGIES[strategy]
    job = {"model": MODELS["reference"], "data": data, "seed": seed, "adam_beta2": 0.95, "weight_decay": 0.1, **recipe}
    settings = settings | (DEFENDED if defended else UNDEFENDED) | {"strategy": strategy, "max_steps": rounds}
    settings |= {"target_batch_size": PEERS * batch_size * (turns or usual_turns), "max_grad_norm": MAX_GRAD_NORM}
    logging.getLogger("hivetrain").setLevel(logging.ERROR)
    gc.set_threshold(50_000)
    with tempfile.TemporaryDirectory() as folder:
        # A peer's batches follow from its identity, so every run has the same ones.
        shutil.copytree(keys, folder, dirs_exist_ok=True)
        with League(Path(folder), job, **settings | (changes or {})) as league:
            for habits in [{}] * peers if isinstance(peers, int) else peers:
                league.add(**{"batch_size": batch_size, **habits})
            yield league


def play(rounds: int, cheat: str | None = None, onset: int = 0, **arguments: Any) -> Report:
    """The last two peers are honest until round `onset`, so that they have a good record to spend."""
    with _league(rounds=rounds, **arguments) as league:
        report = _play_out(league, rounds, cheat, onset)
        return report | {"loss": league.task.held_out_loss(league.saved.model, max_samples=None)}


def time_both(trial: TrialPeer, rounds: int, **arguments: Any) -> Report:
    """A defended run and an undefended one play a round each in turn. The time is that of all their peers' work.

    Handing inputs to the validator counts as the peers'; only its own threads' time is its own.
    """
    # All reduce from the start, as they would once they had their records.
    defended = _league(rounds=1000, defended=True, changes={"reducers": "all"}, **arguments)
    with defended as ours, _league(rounds=1000, defended=False, **arguments) as bare:
        for league in (ours, bare):
            league.play_round()
        seconds = []
        for _ in range(rounds):
            before, started = _validators_seconds(), time.perf_counter()
            ours.play_round()
            middle, validator = time.perf_counter(), _validators_seconds() - before
            bare.play_round()
            seconds.append((middle - started - validator, validator, time.perf_counter() - middle))
    return dict(
        zip(("peers", "validator", "undefended"), map(statistics.median, zip(*seconds, strict=True)), strict=True)
    )


def _validators_seconds() -> float:
    threads = (
        thread
        for thread in threading.enumerate()
        if thread.name in ("hivetrain-spot-checks", "hivetrain-contribution-checks")
    )
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in threads)


def _play_out(league: League, rounds: int, cheat: str | None, onset: int) -> Report:
    cheaters = league.players[-CHEATERS:] if cheat else []
    honest = [player for player in league.players if player not in cheaters]
    last_level, clipped, parts, doubts, least_trust = onset, 0, 0, 0, 1.0
    banned_at: dict[str, int] = {}
    for step in range(1, rounds + 1):
        for player in cheaters if step == onset + 1 else ():
            CHEATS[str(cheat)](league, player)
        commit = league.play_round()
        if not league.saved.replica.has_finite_weights():
            break
        if cheaters and _best(league, cheaters) >= min(league.record_of(player).score for player in honest):
            last_level = step
        banned_at |= {p.peer_id: step - onset for p in cheaters if league.is_banned(p) and p.peer_id not in banned_at}
        names = {player.peer_id for player in honest}
        clipped += sum(commit.contributors[index] in names for part in commit.parts for index in part.clipped)
        parts += len(commit.parts) * len(names.intersection(commit.contributors))
        doubts += sum(doubt.reducer in names for doubt in commit.doubts)
        least_trust = min(least_trust, *(league.record_of(player).trust for player in honest))
    records = [league.record_of(player) for player in honest]
    return {
        # From then on, both cheats scored below every honest peer.
        "told_apart_after": last_level + 1 - onset if last_level < rounds else None,
        "banned_after": sorted(banned_at.values()),
        "reasons": [league.record_of(player).reason for player in cheaters],
        "honest_banned": sum(map(league.is_banned, honest)),
        "honest_checks": [(record.passed, record.failed) for record in records],
        "honest_scores": [record.score for record in records],
        "honest_verified": [round(record.verified / max(1, record.judged), 2) for record in records],
        "honest_clipped": (clipped, parts),
        "honest_doubted": doubts,
        "least_trust": least_trust,
    }


def _best(league: League, players: list[Player]) -> float:
    return max(league.record_of(player).score for player in players)
