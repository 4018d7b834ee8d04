"""hivetrain's side of the trials. Each function runs in one peer's process."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from benchmarks.job import MAX_GRAD_NORM, Job
from benchmarks.trial import Report, TrialPeer
from hivetrain.config.peer import PeerSettings
from hivetrain.data.order import own_indices
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.libp2p.node import contacts_of
from hivetrain.transport.requests import send_bytes
from hivetrain.transport.stream import MAX_PAYLOAD, Stream


def join(trial: TrialPeer, optimizer: torch.optim.Optimizer, **settings: Any) -> CollaborativeOptimizer:
    """Peer 0 founds the run, and trains in it like the others."""
    settings.update(run_id="benchmark", host_maddrs=trial.host_maddrs, port_mapping=False)
    if trial.rank:
        return CollaborativeOptimizer(optimizer, initial_peers=trial.from_first(), **settings)
    opt = CollaborativeOptimizer(optimizer, **settings)
    trial.from_first(opt.addresses)
    return opt


def train(
    trial: TrialPeer,
    job: dict[str, Any],
    warm_up: int,
    slowdown: float = 1,
    evaluate: bool = False,
    lockstep: bool = False,
    sized: bool = False,
    **settings: Any,
) -> Report:
    """Reports, for the steps after `warm_up`: their wall time, and this peer's committed samples and seconds.

    In `lockstep` each peer does an equal share of each step and then waits, so that runs see the same fresh batches.
    A `sized` loop cuts its micro-batches to `next_batch_size`, as `trainer.py` does.
    """
    work = Job(**job, rank=trial.rank, slowdown=slowdown if trial.rank == trial.peers - 1 else 1)
    settings.update(max_grad_norm=MAX_GRAD_NORM, max_steps=work.steps, batch_size_per_step=work.batch_size)
    reached = {0: time.monotonic()}
    with join(trial, work.optimizer, model=work.model, scheduler=work.scheduler, **settings) as opt:
        if lockstep:
            opt._manager.training.ignore_quotas()
        trial.barrier.wait()
        while not opt.finished:
            size = opt.next_batch_size(work.batch_size) if sized else work.batch_size
            opt.step(loss=work.backward(size), batch_size=size)
            opt.zero_grad()
            while lockstep and opt.global_step < opt.position * trial.peers // settings["target_batch_size"]:
                opt._manager.apply_next(1)
            reached.setdefault(opt.global_step, time.monotonic())
        if trial.rank:
            # Only the leader's log is sure to be whole.
            first, commits = trial.from_first()
        else:
            first = min(step for step in reached if step >= warm_up)
            commits = [opt._manager.commit_at(step) for step in range(first + 1, work.steps + 1)]
            trial.from_first((first, commits))
    shares = [(commit.step, share) for commit in commits for share in commit.shares if share.peer == opt.peer_id]
    spans = [(step, *span) for step, share in shares for span in share.positions]
    return {
        "steps": work.steps - first,
        "seconds": reached[work.steps] - reached[first] if trial.rank == 0 else None,
        "samples": sum(share.samples for _, share in shares),
        "computing": sum(work.seconds_computing(start, stop) for _, start, stop in spans),
        "spans": spans,
        "late": sum(share.samples for step, share in shares if share.base_step < step - 1),
        "loss": work.task.held_out_loss(work.model) if trial.rank == 0 and evaluate else None,
    }


def replay(trial: TrialPeer, jobs: list[dict[str, Any]], spans: list[list[list[tuple[int, int, int]]]]) -> Report:
    """Plain PyTorch on the samples of each step of a run. The peer's rank chooses the job, and its peers' `spans`."""
    work = Job(**jobs[trial.rank])
    for step in range(1, work.steps + 1):
        own = [(rank, a, b) for rank, its in enumerate(spans[trial.rank]) for at, a, b in its if at == step]
        for rank, start, stop in own:
            loss, _ = work.task.loss(work.model, work.task.batch(own_indices(f"peer {rank}", start, stop - start)))
            (loss * (stop - start) / sum(b - a for _, a, b in own)).backward()
        work.step_alone()
    return {"loss": work.task.held_out_loss(work.model)}


def alone(trial: TrialPeer, data: str, turns: int) -> Report:
    """Steps of 64 samples in a plain loop and as the only peer, turn about, so that both meet the same noise."""
    plain, shared = Job(data, 1000), Job(data, 1000)

    def plain_step() -> None:
        for _ in range(4):
            plain.backward()
        plain.step_alone()

    def shared_step() -> None:
        for _ in range(4):
            opt.step(loss=shared.backward())
            opt.zero_grad()

    times: dict[str, list[float]] = {"plain": [], "ours": []}
    settings = {"target_batch_size": 64, "batch_size_per_step": 16, "max_grad_norm": MAX_GRAD_NORM}
    with join(trial, shared.optimizer, model=shared.model, scheduler=shared.scheduler, **settings) as opt:
        for _ in range(turns + 1):
            for name, step in (("plain", plain_step), ("ours", shared_step)):
                started = time.monotonic()
                step()
                times[name].append(time.monotonic() - started)
        assert opt.global_step == turns + 1
    return {name: seconds[1:] for name, seconds in times.items()}


def exchange(trial: TrialPeer, values: int, rounds: int, compression: str) -> Report:
    """For each round: when this peer saw the plan, when it held the commit with all its bytes, and had decoded it."""
    parameter = nn.Parameter(torch.zeros(values))
    gradient = torch.randn(values, generator=torch.Generator().manual_seed(trial.rank))
    report: Report = {"start": [], "received": [], "end": []}
    settings = {"target_batch_size": trial.peers, "batch_size_per_step": 1, "compression": compression}

    def note_decoded(*_: object) -> None:
        report["end"].append(time.monotonic())
        # The other side steps no optimizer, and ours would take the cores from peers that are still decoding.
        parameter.grad = None

    inner = torch.optim.SGD([parameter])
    inner.register_step_pre_hook(note_decoded)
    with join(trial, inner, **settings) as opt:
        manager = opt._manager
        opt._manager.training.ignore_quotas()
        _note_calls(manager.allreduce, "planned", report["start"])
        _note_calls(manager.inbox, "deliver", report["received"])
        for step in range(1, rounds + 1):
            parameter.grad = gradient.clone()
            trial.barrier.wait()
            opt.step()
            while opt.global_step < step:
                manager.apply_next(1)
            assert opt.last_commit is not None
            assert len(opt.last_commit.shares) == trial.peers
            trial.barrier.wait()
    assert len(report["start"]) == rounds, "a round met a fault"
    return {**report, "bytes": 2 * manager.format.update_bytes * (trial.peers - 1) // trial.peers}


def _note_calls(owner: object, name: str, times: list[float]) -> None:
    method = getattr(owner, name)

    def noted(*arguments: Any) -> Any:
        times.append(time.monotonic())
        return method(*arguments)

    setattr(owner, name, noted)


def raw_streams(trial: TrialPeer, size: int, rounds: int, folder: str) -> Report:
    """Each peer sends `size` bytes, shared among the others, and nothing is done with them."""
    share, report = memoryview(bytearray(size // (trial.peers - 1))), Report(start=[], end=[])
    arrivals: asyncio.Queue[None] = asyncio.Queue()

    async def take(stream: Stream) -> None:
        while True:
            left = share.nbytes
            while left:
                left -= (await stream.receive(max_payload=MAX_PAYLOAD))[1].nbytes
            arrivals.put_nowait(None)

    async def swap() -> None:
        await asyncio.gather(*(send_bytes(stream, share) for stream in streams), *(arrivals.get() for _ in streams))

    with Peer(PeerSettings(host_maddrs=trial.host_maddrs, port_mapping=False)) as peer:
        peer.runtime.run(peer.node.serve("/raw", take))
        (Path(folder) / str(trial.rank)).write_text(peer.addresses[0])
        trial.barrier.wait()
        others = [(Path(folder) / str(rank)).read_text() for rank in range(trial.peers) if rank != trial.rank]
        streams = [peer.runtime.run(peer.node.open(contact, "/raw")) for contact in contacts_of(others)]
        for _ in range(rounds):
            trial.barrier.wait()
            report["start"].append(time.monotonic())
            peer.runtime.run(swap())
            report["end"].append(time.monotonic())
        trial.barrier.wait()
    return report


def memory(trial: TrialPeer, layers: int, shared: bool) -> Report:
    """Peak resident bytes of AdamW on layers of a million values. The last peer joins late, and serves nobody."""
    process, steps = psutil.Process(), 15
    settings = {"target_batch_size": 24, "batch_size_per_step": 4, "max_steps": steps}
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(layers)))
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train_until(step: int) -> None:
        for taken in range(10**6):
            if getattr(optimizer, "global_step", taken) >= step:
                break
            model(torch.randn(4, 1000)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    with contextlib.ExitStack() as stack:
        late = trial.rank == trial.peers - 1
        if shared and not late:
            optimizer = stack.enter_context(join(trial, optimizer, **settings))
            train_until(2)
        trial.barrier.wait()
        if shared and late:
            optimizer = stack.enter_context(join(trial, optimizer, **settings))
        trial.barrier.wait()
        train_until(steps)
        status = Path("/proc/self/status").read_text()
        peak, code = (1024 * int(status.partition(name)[2].split()[0]) for name in ("VmHWM:", "RssFile:"))
        return {
            "peak": peak,
            "code": code,
            "daemon": sum(child.memory_info().rss for child in process.children(recursive=True)),
            "shm": sum(area.size for area in process.memory_maps() if area.path.startswith("/dev/shm")),
            "samples": getattr(optimizer, "committed_samples", 0),
        }
