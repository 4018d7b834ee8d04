"""Stock hivemind's side of the trials. Each function runs in one peer's process."""

import functools
import time
from typing import Any

import hivemind
import torch
from hivemind.averaging.control import AveragingStage
from hivemind.compression import Float16Compression, NoCompression, Uniform8BitQuantization
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager
from torch.nn.utils import clip_grad_norm_

from benchmarks.curves import Curve, parameters_of
from benchmarks.job import MAX_GRAD_NORM, Job
from benchmarks.trial import Report, TrialPeer

_CODECS = {"none": NoCompression, "fp16": Float16Compression, "int8": Uniform8BitQuantization}


def _dht(trial: TrialPeer) -> hivemind.DHT:
    initial_peers = trial.from_first() if trial.rank else None
    dht = hivemind.DHT(initial_peers, start=True, host_maddrs=trial.host_maddrs, nat_port_map=False)
    if trial.rank == 0:
        trial.from_first([str(address) for address in dht.get_visible_maddrs()])
    return dht


def exchange(trial: TrialPeer, values: int, rounds: int, compression: str, **options: Any) -> Report:
    """When each all-reduce began and ended. The group is gathered before the clock starts."""
    gradient = torch.randn(values, generator=torch.Generator().manual_seed(trial.rank))
    dht = _dht(trial)
    averager = hivemind.DecentralizedAverager(
        [gradient.clone()],
        dht,
        start=True,
        prefix="benchmark",
        target_group_size=trial.peers,
        min_group_size=trial.peers,
        compression=_CODECS[compression](),
        **options,
    )
    report = Report(start=[], end=[])
    for _ in range(rounds):
        with averager.get_tensors() as tensors:
            tensors[0].copy_(gradient)
        trial.barrier.wait()
        control = averager.step(wait=False, require_trigger=True)
        while control.stage != AveragingStage.AWAITING_TRIGGER:
            time.sleep(0.02)
        trial.barrier.wait()
        report["start"].append(time.monotonic())
        control.allow_allreduce()
        assert len(control.result()) == trial.peers
        report["end"].append(time.monotonic())
        trial.barrier.wait()
        with averager.get_tensors() as tensors:
            assert tensors[0].std() < 0.9, "nothing was averaged"
    trial.barrier.wait()
    averager.shutdown()
    dht.shutdown()
    return report


def tuned(peers: int, matchmaking_time: float, refresh: float) -> dict[str, Any]:
    return {
        "matchmaking_time": matchmaking_time,
        # It also averages the weights at every step by default, which doubles its traffic.
        "average_state_every": 10**6,
        # With the group's size known, matchmaking ends as soon as everyone is there.
        "averager_opts": {"target_group_size": peers, "request_timeout": matchmaking_time * 0.8},
        "tracker_opts": {
            "min_refresh_period": refresh,
            "default_refresh_period": refresh,
            "max_refresh_period": 5 * refresh,
        },
    }


def train(
    trial: TrialPeer,
    job: dict[str, Any],
    warm_up: int,
    target_batch_size: int,
    compression: str = "none",
    tuning: tuple[float, float] | None = None,
) -> Report:
    """The same report as `ours.train`. Every micro-batch counts as committed, even if its round failed."""
    work = Job(**job, rank=trial.rank)
    dht = _dht(trial)
    opt = hivemind.Optimizer(
        dht=dht,
        run_id="benchmark",
        optimizer=work.optimizer,
        scheduler=work.scheduler,
        target_batch_size=target_batch_size,
        batch_size_per_step=work.batch_size,
        grad_compression=_CODECS[compression](),
        state_averaging_compression=_CODECS[compression](),
        **(tuned(trial.peers, *tuning) if tuning else {}),
    )
    trial.barrier.wait()
    epochs: list[int] = []
    reached: dict[int, float] = {}
    while opt.local_epoch < work.steps:
        epochs.append(opt.local_epoch)
        work.backward()
        opt.step()
        opt.zero_grad()
        reached.setdefault(opt.local_epoch, time.monotonic())
    last = opt.local_epoch
    trial.barrier.wait()
    opt.shutdown()
    dht.shutdown()
    first = trial.from_first(min(step for step in reached if step >= warm_up))
    counted = [seconds for epoch, seconds in zip(epochs, work.durations, strict=True) if epoch >= first]
    return {
        "steps": last - first,
        "seconds": reached[last] - reached[first] if trial.rank == 0 else None,
        "samples": len(counted) * work.batch_size,
        "computing": sum(counted),
    }


def race(
    trial: TrialPeer,
    job: dict[str, Any],
    marks: list[float],
    target_batch_size: int,
    mode: str = "fp16",
    rank: int = 16,
    tuning: tuple[float, float] = (3.0, 0.5),
) -> Report:
    """As `curves.race`, in fp16: on gradients, with "local" updates, or on "power" SGD's factors of that `rank`."""
    work, curve = Job(**job, rank=trial.rank, turns=trial.peers), Curve(marks, trial.rank, trial.peers)
    # By default it gives up on a chunk after the matchmaking time, which on these links fails every round.
    options = tuned(trial.peers, *tuning) | {"next_chunk_timeout": 30, "averaging_timeout": 120}
    if mode == "local":
        options |= {"use_local_updates": True, "average_state_every": 1}
    elif mode == "power":
        options["grad_averager_factory"] = functools.partial(PowerSGDGradientAverager, averager_rank=rank)

    def clip(*_: object) -> None:
        clip_grad_norm_(work.model.parameters(), MAX_GRAD_NORM)

    work.optimizer.register_step_pre_hook(clip)
    opt = hivemind.Optimizer(
        dht=_dht(trial),
        run_id="benchmark",
        optimizer=work.optimizer,
        scheduler=work.scheduler,
        target_batch_size=target_batch_size,
        batch_size_per_step=work.batch_size,
        grad_compression=Float16Compression(),
        state_averaging_compression=Float16Compression(),
        load_state_compression=Float16Compression(),
        **options,
    )
    trial.barrier.wait()
    started = time.monotonic()
    while time.monotonic() - started < max(marks):
        work.backward()
        opt.step()
        opt.zero_grad()
        if curve.is_due(at := time.monotonic() - started):
            curve.keep(at, parameters_of(work), seconds=at)
    trial.barrier.wait()
    # In a copy, since an averaging round in the background may still write to the model.
    return {"steps": opt.local_epoch, "curve": curve.points(Job(**job))}
