"""A run of a large model with ready-made gradients: a coordinator, a trainer, and a trainer that joins late."""

import itertools
import resource
import tempfile
import time
from statistics import median
from typing import Any

import psutil
import torch
from torch import nn

import hivetrain
from benchmarks.costs import parameters_of
from benchmarks.job import MAX_GRAD_NORM
from benchmarks.trial import Report, TrialPeer

_STEPS_BEFORE_JOINING = 2


def take_part(trial: TrialPeer, blocks: int, rounds: int, **settings: Any) -> Report:
    """Each peer reports its peak memory for each parameter, and the seconds of its own role's work."""
    at_start = psutil.Process().memory_info().rss
    model = nn.ParameterList(parameters_of(blocks))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    connection = {"run_id": "benchmark", "host_maddrs": trial.host_maddrs, "port_mapping": False}
    if trial.rank:
        report = _train(trial, model, optimizer, rounds, connection)
    else:
        report = _coordinate(trial, model, optimizer, connection | settings)
    values = sum(map(torch.numel, model))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - at_start
    return {**report, "values": values, "bytes": peak / values}


def _coordinate(trial: TrialPeer, model: nn.Module, optimizer: torch.optim.Optimizer, settings: Report) -> Report:
    settings |= {"target_batch_size": 2, "max_steps": 1000, "max_grad_norm": MAX_GRAD_NORM, "dashboard": False}
    with tempfile.TemporaryDirectory() as folder:
        with hivetrain.Coordinator(optimizer, model=model, output_dir=folder, **settings) as run:
            trial.from_first(run.addresses)
            for _ in ("the first steps", "the join", "the rounds"):
                trial.barrier.wait()
            started = time.monotonic()
        return {"checkpoint": time.monotonic() - started}


def _train(
    trial: TrialPeer, model: nn.ParameterList, optimizer: torch.optim.Optimizer, rounds: int, connection: Report
) -> Report:
    addresses, is_late = trial.from_first(), trial.rank == 2
    noise = torch.randn(2 * max(map(torch.numel, model))) * 1e-4
    steps: list[tuple[int, float]] = []

    def train_until(step: int) -> None:
        while opt.global_step < step:
            before, start = opt.global_step, int(torch.randint(len(noise) // 2, ()))
            for parameter in model:
                parameter.grad = noise[start : start + parameter.numel()].view(parameter.shape).clone()
            opt.step()
            if opt.global_step > before:
                steps.append((opt.global_step, time.monotonic()))

    if is_late:
        trial.barrier.wait()
    started = time.monotonic()
    with hivetrain.CollaborativeOptimizer(
        optimizer, model=model, initial_peers=addresses, batch_size_per_step=1, **connection
    ) as opt:
        join = time.monotonic() - started
        if not is_late:
            train_until(_STEPS_BEFORE_JOINING)
            trial.barrier.wait()
        trial.barrier.wait()
        steps.clear()
        train_until(_STEPS_BEFORE_JOINING + 1 + rounds)
        assert opt.committed_samples, "a trainer contributed nothing"
    trial.barrier.wait()
    pairs = itertools.pairwise(steps)
    return {"join": join, "round": median((end - start) / (last - first) for (first, start), (last, end) in pairs)}
