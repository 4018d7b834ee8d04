"""Many real peers under a leader that does not train, with a count of what each sends."""

import time
from typing import Any

import torch
from torch import nn

from benchmarks.ours import join
from benchmarks.trial import Report, TrialPeer
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.swarm.bootstrap import found_run
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.stream import Stream

_WARM_UP = 2


def _count_frames() -> dict[str, int]:
    counts, send, receive = {"messages": 0, "payload": 0}, Stream.send, Stream.receive

    def counted_send(stream: Stream, message: Any, payload: memoryview | None = None) -> None:
        counts["messages"] += 1
        counts["payload"] += payload.nbytes if payload is not None else 0
        send(stream, message, payload)

    async def counted_receive(stream: Stream, *limits: int, **named: int) -> Any:
        frame = await receive(stream, *limits, **named)
        counts["messages"] += 1
        return frame

    Stream.send, Stream.receive = counted_send, counted_receive  # type: ignore[method-assign, assignment]
    return counts


async def _thread_seconds() -> float:
    return time.thread_time()


def rounds(trial: TrialPeer, values: int, steps: int) -> Report:
    """For a step: this peer's messages in and out, payload bytes sent, wall time and event loop's CPU time."""
    counts, parameter = _count_frames(), nn.Parameter(torch.zeros(values))
    optimizer, members = torch.optim.SGD([parameter]), trial.peers - 1
    if trial.rank:
        opt = join(trial, optimizer, batch_size_per_step=1, join_timeout=300)
        manager = opt._manager
        opt._manager.training.ignore_quotas()
    else:
        peer = Peer(PeerSettings(host_maddrs=trial.host_maddrs, port_mapping=False))
        settings = RunSettings(run_id="benchmark", target_batch_size=members)
        manager = found_run(peer, Replica(optimizer), settings, trains=False)
        trial.from_first(peer.addresses)
    readings = []
    for step in range(1, _WARM_UP + steps + 1):
        trial.barrier.wait()
        if trial.rank:
            parameter.grad = torch.randn(values)
            opt.step()
        while manager.replica.step < step:
            manager.apply_next(1)
        assert step <= _WARM_UP or len(manager.commit_at(step).shares) == members, "a round met a fault"
        trial.barrier.wait()
        readings.append({**counts, "wall": time.monotonic(), "cpu": manager.peer.runtime.run(_thread_seconds())})
    return {name: (readings[-1][name] - readings[_WARM_UP - 1][name]) / steps for name in readings[0]}
