"""A run of a large model with ready-made gradients: a coordinator, a trainer, and a trainer that joins late."""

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
            for _ in ("the first step", "the join", "the rounds"):
                trial.barrier.wait()
            started = time.monotonic()
        return {"checkpoint": time.monotonic() - started}


def _train(
    trial: TrialPeer, model: nn.ParameterList, optimizer: torch.optim.Optimizer, rounds: int, connection: Report
) -> Report:
    """Each round takes one micro-batch from each trainer. Before the second has joined, the first does both."""
    addresses, is_late = trial.from_first(), trial.rank == 2
    torch.manual_seed(trial.rank)
    noise = torch.randn(2 * max(map(torch.numel, model))) * 1e-4

    def play_round(micro_batches: int) -> float:
        started, step = time.monotonic(), opt.global_step
        for _ in range(micro_batches):
            start = int(torch.randint(len(noise) // 2, ()))
            for parameter in model:
                parameter.grad = noise[start : start + parameter.numel()].view(parameter.shape).clone()
            opt.step()
        while opt.global_step == step:
            opt._manager.apply_next(1)
        return time.monotonic() - started

    if is_late:
        trial.barrier.wait()
    started = time.monotonic()
    with hivetrain.CollaborativeOptimizer(
        optimizer, model=model, initial_peers=addresses, batch_size_per_step=1, **connection
    ) as opt:
        join = time.monotonic() - started
        opt._manager.training.ignore_quotas()
        if not is_late:
            play_round(micro_batches=2)
            trial.barrier.wait()
        trial.barrier.wait()
        # The first round opens connections and touches fresh memory.
        _, *seconds = (play_round(micro_batches=1) for _ in range(1 + rounds))
        assert opt.committed_samples > rounds, "a round went without this trainer"
    trial.barrier.wait()
    return {"join": join, "round": median(seconds)}
