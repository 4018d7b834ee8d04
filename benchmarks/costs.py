"""What a round costs a CPU, on 25M values in matrices of a real model's shapes."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import nn

from benchmarks.job import MAX_GRAD_NORM
from benchmarks.offline import commit_of
from benchmarks.ours import join
from benchmarks.trial import Report, TrialPeer
from hivetrain.config.run import RunSettings
from hivetrain.protocol.wire import digest
from hivetrain.replica.replica import Replica
from hivetrain.strategies import codec_for, partition_for
from hivetrain.strategies.averaging import defended_mean

# A block of a transformer of width 1,024, which has 12.6M values.
_BLOCK_SHAPES = [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096), (1024,), (1024,)]


def parameters_of(blocks: int, device: str = "cpu") -> list[nn.Parameter]:
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, device=device) * 0.02) for shape in _BLOCK_SHAPES * blocks]


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all the process's threads."""
    started = time.process_time()
    work()
    return time.process_time() - started


def lone_round(trial: TrialPeer, strategy: str, blocks: int, rounds: int) -> Report:
    """Rounds of one micro-batch as the only peer, turn about with plain fused AdamW steps on a second model."""
    plain, shared = parameters_of(blocks), parameters_of(blocks)
    adamw, inner = (torch.optim.AdamW(parameters, fused=True) for parameters in (plain, shared))
    gradients = [torch.empty_like(parameter) for parameter in plain]
    settings = {"target_batch_size": 1, "batch_size_per_step": 1, "max_grad_norm": MAX_GRAD_NORM, "max_steps": 1000}
    turns = []
    with join(trial, inner, strategy=strategy, **settings) as opt:
        for _ in range(rounds + 1):
            for one, other, gradient in zip(plain, shared, gradients, strict=True):
                one.grad = other.grad = gradient.normal_()
            turns.append((cpu_seconds(adamw.step), cpu_seconds(opt.step)))
        assert opt.global_step == rounds + 1
    adamw_seconds, ours = map(median, zip(*turns[1:], strict=True))
    return {"adamw": adamw_seconds, "ours": ours, "values": sum(map(torch.numel, plain))}


def coordinator_round(
    trial: TrialPeer, strategy: str, blocks: int, rounds: int, members: int, **options: Any
) -> Report:
    """Nanoseconds a value to reduce the peers' parts, and to hash, check and apply the means as a coordinator does."""
    settings = RunSettings.parse({"run_id": "cost", "strategy": strategy, "max_grad_norm": MAX_GRAD_NORM, **options})
    replica = Replica(torch.optim.AdamW(parameters_of(blocks), fused=True))
    replica.follow(settings, trains=False)
    codec, partition = codec_for(settings), partition_for(settings, [tuple(each.shape) for each in replica.masters])
    parts = partition.parts(part_values := partition.part_values(members, alone=False))
    # Independent noise is the worst case for `sparse`, whose peers then share few positions.
    inputs = [[codec.encode(torch.randn(len(part)) * 1e-3) for _ in range(members)] for part in parts]
    means: list[memoryview] = []

    def reduce() -> None:
        pairs, ones = zip(inputs, parts, strict=True), [1.0] * members
        means[:] = (defended_mean(settings, codec, own, ones, ones, len(part)).payload for own, part in pairs)

    def check() -> None:
        for mean, part in zip(means, parts, strict=True):
            digest(mean)
            codec.check_mean(mean, len(part))

    def apply() -> None:
        update = commit_of(replica, settings, part_values, means)
        replica.apply(update, parts, replica.strategy.make_room(holds_work=False), leads=True, final=False)
        assert replica.has_finite_weights()

    turns = [[cpu_seconds(work) for work in (reduce, check, apply)] for _ in range(rounds + 1)]
    nanoseconds = (median(times) * 1e9 / partition.values for times in zip(*turns[1:], strict=True))
    return dict(zip(("reduce", "check", "apply"), nanoseconds, strict=True))
