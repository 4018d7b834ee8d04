"""Trials that hold `hivetrain plan` to a real run of the same flags. Each function runs in one peer's process."""

import random
import subprocess
import time
from pathlib import Path

from benchmarks.job import Job
from benchmarks.ours import join
from benchmarks.trial import Report, TrialPeer
from hivetrain.config.peer import PeerSettings
from hivetrain.config.plan import PlanArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.plan.run import make_plan
from hivetrain.replica.replica import Replica
from hivetrain.swarm.bootstrap import found_run
from hivetrain.swarm.peer.peer import Peer

_WARM_UP_ROUNDS, _FEWEST_ROUNDS = 2, 3
_JITTER = 0.1


def predict(trial: TrialPeer, cases: list[list[str]]) -> Report:
    """In a trial, so that a speed is measured on one thread, as the peers have."""
    rounds = [make_plan(parse_arguments(PlanArguments, flags)).given.round for flags in cases]
    return {"rounds": [{"seconds": each.seconds, "samples": each.samples, "sent": each.member.sent} for each in rounds]}


def run(trial: TrialPeer, flags: list[str], data: str, size: str, seconds: float) -> Report:
    """Rank 0 leads and does not train, like a coordinator. The figures are for a round, after the first few."""
    arguments = parse_arguments(PlanArguments, flags)
    work = Job(data, 0, trial.rank, size, arguments.batch_size_per_step, rate=1e-3, warmup_steps=3)
    return _train(trial, arguments, work) if trial.rank else _lead(trial, arguments, work, seconds)


def _lead(trial: TrialPeer, arguments: PlanArguments, work: Job, seconds: float) -> Report:
    peer = Peer(PeerSettings(host_maddrs=trial.host_maddrs, port_mapping=False))
    leader = found_run(peer, Replica(work.optimizer), arguments.run_settings(), trains=False)
    trial.from_first(peer.addresses)
    while trial.barrier.n_waiting < trial.peers - 1:
        leader.apply_next(0.05)
    mbps = arguments.coordinator_mbps or arguments.bandwidth
    _slow_down(trial, mbps, mbps)
    trial.barrier.wait()
    times: list[float] = []
    samples: list[int] = []
    while len(times) < _WARM_UP_ROUNDS + _FEWEST_ROUNDS or sum(times[_WARM_UP_ROUNDS:]) < seconds:
        if (commit := leader.apply_next(1)) is not None:
            assert commit.times is not None
            times.append(sum(commit.times) / 1000)
            samples.append(sum(share.samples for share in commit.shares))
    trial.barrier.abort()
    rounds = len(times) - _WARM_UP_ROUNDS
    return {
        "seconds": sum(times[_WARM_UP_ROUNDS:]) / rounds,
        "samples": sum(samples[_WARM_UP_ROUNDS:]) / rounds,
        "rounds": rounds,
    }


def _train(trial: TrialPeer, arguments: PlanArguments, work: Job) -> Report:
    """With a stated speed each micro-batch sleeps out its time, as if the peer had a machine of its own."""
    opt = join(trial, work.optimizer, batch_size_per_step=work.batch_size, client_mode=trial.rank <= arguments.clients)
    _slow_down(trial, arguments.upload_mbps or arguments.bandwidth, arguments.bandwidth)
    trial.barrier.wait()
    jitter = random.Random(trial.rank)
    sent: dict[int, int] = {}
    while not trial.barrier.broken:
        started = time.monotonic()
        loss = work.backward()
        if arguments.samples_per_second is not None:
            due = work.batch_size / arguments.samples_per_second * jitter.uniform(1 - _JITTER, 1 + _JITTER)
            time.sleep(max(0.0, started + due - time.monotonic()))
        opt.step(loss=loss)
        opt.zero_grad()
        sent.setdefault(opt.global_step, _bytes_sent())
    first, last = min(step for step in sent if step >= _WARM_UP_ROUNDS), max(sent)
    return {"sent": (sent[last] - sent[first]) / (last - first)}


def _slow_down(trial: TrialPeer, upload_mbps: float, download_mbps: float) -> None:
    """Peers join on fast links, since downloading the model would otherwise take most of the trial."""
    shape = "root tbf rate {}mbit burst 32kb latency 50ms"
    for command in (
        f"tc qdisc change dev eth0 {shape.format(upload_mbps)}",
        f"tc -netns {trial.router} qdisc change dev port{trial.rank} {shape.format(download_mbps)}",
    ):
        subprocess.run(command.split(), check=True)


def _bytes_sent() -> int:
    """As the interface counts them, with headers and acknowledgements."""
    return int(Path("/proc/self/net/dev").read_text().partition("eth0:")[2].split()[8])
