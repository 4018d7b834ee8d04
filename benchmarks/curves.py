"""Trials that follow the held-out loss along a run. Each function runs in one peer's process."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import MAX_GRAD_NORM, Job
from benchmarks.ours import join
from benchmarks.trial import Report, TrialPeer

# Along the way, fewer samples than the whole held-out text.
_SAMPLES_ON_THE_WAY = 256


class Curve:
    """Keeps copies of the weights and judges them when the run is over. The peers take turns at that."""

    def __init__(self, marks: Iterable[float], rank: int = 0, peers: int = 1) -> None:
        self._marks = sorted(marks)[rank::peers]
        self._kept: list[tuple[Report, list[torch.Tensor]]] = []

    def is_due(self, at: float) -> bool:
        return bool(self._marks) and at >= self._marks[0]

    def keep(self, at: float, weights: Sequence[torch.Tensor], **point: float) -> None:
        self._marks = [mark for mark in self._marks if mark > at]
        self._kept.append((point, [tensor.detach().clone() for tensor in weights]))

    @torch.no_grad()
    def points(self, work: Job) -> list[Report]:
        for point, weights in self._kept:
            torch._foreach_copy_(parameters_of(work), weights)
            point["loss"] = work.task.held_out_loss(work.model, _SAMPLES_ON_THE_WAY)
        return [point for point, _ in self._kept]


def parameters_of(work: Job) -> list[torch.Tensor]:
    return [parameter for group in work.optimizer.param_groups for parameter in group["params"]]


def _loopback_bytes() -> int:
    """Each packet once, with its Ethernet, IP and TCP headers."""
    return int(Path("/proc/self/net/dev").read_text().partition(" lo:")[2].split()[0])


def in_lockstep(trial: TrialPeer, job: dict[str, Any], local_steps: int, **settings: Any) -> Report:
    """Each peer takes exactly `local_steps` in each of the job's rounds. Run it on a network of its own."""
    work = Job(**job, rank=trial.rank, turns=trial.peers)
    samples = local_steps * work.batch_size * trial.peers
    settings.update(max_grad_norm=MAX_GRAD_NORM, max_steps=work.steps, batch_size_per_step=work.batch_size)
    with join(trial, work.optimizer, scheduler=work.scheduler, target_batch_size=samples, **settings) as opt:
        opt._manager.training.ignore_quotas()
        trial.barrier.wait()
        for step in range(1, work.steps + 1):
            for _ in range(local_steps):
                opt.step(loss=work.backward())
            while opt.global_step < step:
                opt._manager.apply_next(1)
        assert opt.committed_samples == work.steps * local_steps * work.batch_size, "some work was not committed"
        trial.barrier.wait()
    wire = _loopback_bytes()
    loss = work.task.held_out_loss(work.model) if trial.rank == 0 else None
    return {"loss": loss, "bytes": wire, "values": sum(map(torch.numel, parameters_of(work)))}


def race(trial: TrialPeer, job: dict[str, Any], marks: list[float], **settings: Any) -> Report:
    """Train freely until the last mark, in seconds. Computing is the time in micro-batches and in local steps."""
    work, curve = Job(**job, rank=trial.rank, turns=trial.peers), Curve(marks, trial.rank, trial.peers)
    settings.update(max_grad_norm=MAX_GRAD_NORM, batch_size_per_step=work.batch_size)
    local_step_seconds: list[float] = []
    with join(trial, work.optimizer, scheduler=work.scheduler, **settings) as opt:
        if opt._manager.settings.steps_locally:
            _time_calls(opt._replica, "descend", local_step_seconds)
        trial.barrier.wait()
        started = time.monotonic()
        while (seconds := time.monotonic() - started) < max(marks):
            opt.step(loss=work.backward())
            if curve.is_due(at := time.monotonic() - started):
                curve.keep(at, opt._replica.strategy.shared, seconds=at)
        # Work that was dropped does not count. That of the last rounds still waits for its commit.
        done = opt._manager.log.ledger.account(opt.peer_id)[1]
        used = (opt.committed_samples + opt.position - done) / opt.position
        trial.barrier.wait()
    computing = used * (sum(work.durations) + sum(local_step_seconds)) / seconds
    return {"computing": computing, "steps": opt.global_step, "curve": curve.points(work)}


def _time_calls(owner: object, name: str, seconds: list[float]) -> None:
    method = getattr(owner, name)

    def timed(*arguments: Any) -> None:
        started = time.monotonic()
        method(*arguments)
        seconds.append(time.monotonic() - started)

    setattr(owner, name, timed)
