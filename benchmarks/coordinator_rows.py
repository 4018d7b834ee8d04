"""The row on a small coordinator: whether its slow steps and checkpoints lengthen the trainers' rounds."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

from benchmarks.rows import Bench, Line
from benchmarks.trial import Report, TrialPeer
from hivetrain.coordinator.library import Coordinator
from hivetrain.coordinator.publisher import Publisher
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.protocol.commit import Update
from hivetrain.replica import replica, weights

STEPS, ROUND_SECONDS = 120, 0.25
# A large model's backlog holds about this many int8 updates. A small model's would hide any slowness in a short trial.
BACKLOG_UPDATES = 24
_TRAINERS, _WIDTH, _BATCH_SIZE = 2, 512, 4
# In rounds: how much longer a starved coordinator takes for each sketch in a fingerprint, and for a checkpoint.
_SKETCH_ROUNDS, _CHECKPOINT_ROUNDS = 1, 5
_STARVED_INTERVAL = 2


def _delay(owner: object, name: str, seconds: float) -> None:
    """Sleep stands in for slow cores and disks, since real load would take the cores from the trainers too."""
    method = getattr(owner, name)

    def delayed(*arguments: Any, **options: Any) -> Any:
        time.sleep(seconds)
        return method(*arguments, **options)

    setattr(owner, name, delayed)


def _starve(apply_rounds: float, round_seconds: float) -> None:
    _delay(replica.Replica, "apply", apply_rounds * round_seconds)
    _delay(weights, "sketch", _SKETCH_ROUNDS * round_seconds)
    _delay(Publisher, "save", _CHECKPOINT_ROUNDS * round_seconds)


def take_part(
    trial: TrialPeer, strategy: str, steps: int, round_seconds: float, apply_rounds: float | None, leads: bool = True
) -> Report:
    """One peer is the coordinator, which is starved if it has `apply_rounds`. Peer 0 founds the run."""
    torch.manual_seed(trial.rank)
    model = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH))
    inner = torch.optim.AdamW(model.parameters(), fused=True)
    settings: dict[str, Any] = {"run_id": "benchmark", "host_maddrs": trial.host_maddrs, "port_mapping": False}
    if trial.rank:
        settings["initial_peers"] = trial.from_first()
    else:
        settings |= {"strategy": strategy, "max_steps": steps, "target_batch_size": _TRAINERS * _BATCH_SIZE}
    if trial.rank == (0 if leads else trial.peers - 1):
        if apply_rounds is not None:
            _starve(apply_rounds, round_seconds)
            settings["save_checkpoint_step_interval"] = _STARVED_INTERVAL
        return _coordinate(trial, inner, model=model, standby=not leads, keep_checkpoints=steps, **settings)
    with CollaborativeOptimizer(inner, model=model, batch_size_per_step=_BATCH_SIZE, **settings) as optimizer:
        if not trial.rank:
            trial.from_first(optimizer.addresses)
        trial.barrier.wait()
        return _train(model, optimizer, round_seconds)


def _coordinate(trial: TrialPeer, inner: torch.optim.Optimizer, **settings: Any) -> Report:
    with (
        tempfile.TemporaryDirectory() as folder,
        Coordinator(inner, output_dir=folder, dashboard=False, **settings) as coordinator,
    ):
        # Each update counts as one byte here, so that the backlog holds as many under any strategy.
        Update.size = 1  # type: ignore[assignment, method-assign]
        coordinator._manager.inbox.updates.backlog_budget = BACKLOG_UPDATES
        if not trial.rank:
            trial.from_first(coordinator.addresses)
        trial.barrier.wait()
        coordinator.wait()
        return {"checkpoints": len(list(Path(folder).glob("checkpoints/step-*"))), "step": coordinator.global_step}


def _train(model: nn.Module, optimizer: CollaborativeOptimizer, round_seconds: float) -> Report:
    """Time the second half of the run, by when a backlog that grows is full."""
    reached: dict[int, float] = {}
    while not optimizer.finished:
        time.sleep(round_seconds)
        inputs = torch.randn(_BATCH_SIZE, _WIDTH)
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        reached.setdefault(optimizer.global_step, time.monotonic())
    last = optimizer.global_step
    first = min(step for step in reached if 2 * step >= last)
    return {"round": (reached[last] - reached[first]) / (last - first)}


def small_coordinator(bench: Bench) -> Iterator[Line]:
    def measure(**work: Any) -> tuple[float, int]:
        """Return the seconds of a round, and the checkpoints that were written."""
        work |= {"steps": STEPS, "round_seconds": ROUND_SECONDS}
        reports = bench.trial("coordinator_rows:take_part", _TRAINERS + 1, **work)
        seconds = median(report["round"] for report in reports if "round" in report)
        return seconds, sum(report.get("checkpoints", 0) for report in reports)

    for strategy in ("gradients", "sparse"):
        unhindered, _ = measure(strategy=strategy, apply_rounds=None)
        for apply_rounds, leads in ((0.5, True), (2, True), (2, False)):
            seconds, checkpoints = measure(strategy=strategy, apply_rounds=apply_rounds, leads=leads)
            yield (
                f"{strategy}: a coordinator that {'leads' if leads else 'stands by'}, and takes {apply_rounds} rounds "
                f"for a step and {_CHECKPOINT_ROUNDS} for a checkpoint, which is due every {_STARVED_INTERVAL} steps",
                f"{seconds:.3f} s a round, {checkpoints} checkpoints in {STEPS} steps",
                f"an unhindered one {unhindered:.3f} s",
                f"{seconds / unhindered:.2f}x the time",
            )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {"small_coordinator": small_coordinator}
