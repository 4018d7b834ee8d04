"""gloo's and torchft's all-reduce in fp16, on shaped links. Each function runs in one peer's process."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist

from benchmarks.trial import Report, TrialPeer

# Each host has a network namespace of its own, so these are free.
_STORE_PORT, _LIGHTHOUSE_PORT = 29500, 29510
_TIMEOUT = timedelta(minutes=5)


def _addresses(trial: TrialPeer) -> tuple[str, str]:
    """Return this host's address, and the first host's."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    own = trial.host_maddrs[0].split("/")[2]
    return own, trial.from_first(own)


def _timed(
    trial: TrialPeer, values: int, rounds: int, prepare: Callable[[], None], average: Callable[[torch.Tensor], None]
) -> Report:
    """The casts to fp16 and back are on the clock, as our encoding and decoding are."""
    gradient = torch.randn(values, generator=torch.Generator().manual_seed(trial.rank))
    half, mean, report = gradient.half(), gradient.clone(), Report(start=[], end=[])
    for _ in range(rounds):
        prepare()
        trial.barrier.wait()
        report["start"].append(time.monotonic())
        average(half.copy_(gradient))
        mean.copy_(half)
        report["end"].append(time.monotonic())
        trial.barrier.wait()
        assert 0 < mean.std() < 0.9, "nothing was averaged"
    return report


def gloo(trial: TrialPeer, values: int, rounds: int) -> Report:
    store = dist.TCPStore(_addresses(trial)[1], _STORE_PORT, trial.peers, is_master=trial.rank == 0)
    dist.init_process_group("gloo", store=store, rank=trial.rank, world_size=trial.peers, timeout=_TIMEOUT)

    def average(half: torch.Tensor) -> None:
        dist.all_reduce(half)
        half.div_(trial.peers)

    return _timed(trial, values, rounds, lambda: None, average)


def torchft(trial: TrialPeer, values: int, rounds: int) -> Report:
    """Its quorum is gathered before the clock starts. Its 8-bit all-reduce needs a GPU."""
    os.environ.update(TORCHFT_USE_OTEL="false", RUST_LOG="error")
    library, (own, first) = import_module("torchft"), _addresses(trial)
    servers = [dist.TCPStore(own, _STORE_PORT, is_master=True, wait_for_workers=False)]
    if trial.rank == 0:
        lighthouse = import_module("torchft.coordination").LighthouseServer
        servers.append(lighthouse(bind=f"{first}:{_LIGHTHOUSE_PORT}", min_replicas=trial.peers))
    trial.barrier.wait()
    manager = library.Manager(
        pg=library.ProcessGroupGloo(_TIMEOUT),
        load_state_dict=lambda state: None,
        state_dict=dict,
        min_replica_size=trial.peers,
        timeout=_TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=own,
        store_port=_STORE_PORT,
        lighthouse_addr=f"http://{first}:{_LIGHTHOUSE_PORT}",
        replica_id=str(trial.rank),
        hostname=own,
        init_sync=False,
    )

    def gather_quorum() -> None:
        manager.start_quorum()
        manager.wait_quorum()

    def average(half: torch.Tensor) -> None:
        manager.allreduce(half).wait()
        assert manager.should_commit()

    return _timed(trial, values, rounds, gather_quorum, average)
