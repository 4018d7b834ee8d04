"""Peers that can be started, stopped and killed while a trial goes on, each with a diary of its steps."""

import contextlib
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import hivemind
import psutil
import torch
from blake3 import blake3
from torch import nn

from benchmarks.job import MAX_GRAD_NORM, Job
from benchmarks.links import Host
from benchmarks.stock import tuned
from benchmarks.trial import enter_namespace
from hivetrain.optimizer import CollaborativeOptimizer

BATCH_SIZE, TARGET_BATCH_SIZE = 16, 256
LOOPBACK = Host(None, "127.0.0.1")
_WAIT_SECONDS = 180
# Its defaults would wait a minute for a lost peer.
_STOCK_TIMEOUTS = {"averaging_timeout": 10, "allreduce_timeout": 5}

Note = Callable[..., None]


class PacedJob:
    """2M parameters, and micro-batches that mostly sleep, so that a delay is the protocol's and not the cores'."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(1000, 1000), nn.Tanh(), nn.Linear(1000, 1000))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.scheduler = None
        torch.seed()

    def backward(self) -> None:
        time.sleep(0.05)
        inputs = torch.randn(BATCH_SIZE, 1000)
        (self.model(inputs) - inputs).square().mean().backward()


def _hash(model: nn.Module) -> str:
    return blake3(b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())).hexdigest()


def _train_ours(job: PacedJob | Job, initial_peers: list[str] | None, maddrs: list[str], note: Note) -> None:
    opt = CollaborativeOptimizer(
        job.optimizer,
        run_id="benchmark",
        initial_peers=initial_peers,
        host_maddrs=maddrs,
        port_mapping=False,
        model=job.model,
        scheduler=job.scheduler,
        target_batch_size=TARGET_BATCH_SIZE,
        batch_size_per_step=BATCH_SIZE,
        max_grad_norm=MAX_GRAD_NORM,
    )
    note(addresses=opt.addresses)
    manager = opt._manager
    while True:
        step = opt.global_step
        job.backward()
        note(computed=BATCH_SIZE)
        opt.step()
        opt.zero_grad()
        if opt.global_step != step:
            state = {"leads": manager.leads, "resyncs": manager.resyncs}
            note(step=opt.global_step, hash=_hash(job.model), committed=manager.log.ledger.samples, **state)


def _train_stock(job: PacedJob | Job, initial_peers: list[str] | None, maddrs: list[str], note: Note) -> None:
    dht = hivemind.DHT(initial_peers, start=True, host_maddrs=maddrs, nat_port_map=False)
    opt = hivemind.Optimizer(
        dht=dht,
        run_id="benchmark",
        optimizer=job.optimizer,
        target_batch_size=TARGET_BATCH_SIZE,
        batch_size_per_step=BATCH_SIZE,
        **tuned(4, matchmaking_time=1.0, refresh=0.1),
        **_STOCK_TIMEOUTS,
    )
    if initial_peers:
        opt.load_state_from_peers()
    note(addresses=[str(address) for address in dht.get_visible_maddrs()])
    while True:
        step = opt.local_epoch
        job.backward()
        opt.step()
        opt.zero_grad()
        if opt.local_epoch != step:
            note(step=opt.local_epoch, hash=_hash(job.model), leads=False, resyncs=0)


class Worker:
    def __init__(self, pid: int, host: Host, diary: Path) -> None:
        self.process, self.host = psutil.Process(pid), host
        self.addresses: list[str] = []
        self.steps: list[dict[str, Any]] = []
        self.computed = 0
        self._diary, self._read = diary, 0

    def read(self) -> None:
        with self._diary.open("rb") as file:
            file.seek(self._read)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read += len(line)
                entry = json.loads(line)
                self.addresses = entry.get("addresses", self.addresses)
                self.computed += entry.get("computed", 0)
                self.steps += [entry] if "step" in entry else []

    def steps_since(self, moment: float) -> list[dict[str, Any]]:
        return [entry for entry in self.steps if entry["at"] > moment]

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def signal_all(self, number: int) -> None:
        """With its daemon and any helpers, as when a machine stops. torch's manager frees their shared memory."""
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() not in ("torch_shm_manager", "sh"):
                    process.send_signal(number)


class Fleet(contextlib.ExitStack):
    """Forks each peer from this process, which must not have started one itself."""

    def __init__(self, stock: bool, data: str | None = None) -> None:
        super().__init__()
        self.alive: list[Worker] = []
        self.everyone: list[Worker] = []
        self._train = _train_stock if stock else _train_ours
        self._data = data
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def __enter__(self) -> Self:
        self.callback(lambda: [self.kill(worker) for worker in list(self.alive)])
        return self

    def start(self, host: Host = LOOPBACK) -> Worker:
        """Return once it has joined. With `data` it trains the reference job."""
        rank, initial_peers = len(self.everyone), [a for worker in self.alive for a in worker.addresses[:1]] or None
        (diary := self._folder / str(rank)).touch()

        def work() -> None:
            if host.namespace:
                enter_namespace(host.namespace)
            job = Job(self._data, 100_000, rank) if self._data else PacedJob()
            with diary.open("a", buffering=1) as file:

                def note(**entry: Any) -> None:
                    file.write(json.dumps({"at": time.monotonic(), **entry}) + "\n")

                self._train(job, initial_peers, [f"/ip4/{host.ip}/tcp/0"], note)

        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        assert process.pid is not None
        worker = Worker(process.pid, host, diary)
        self.alive.append(worker)
        self.everyone.append(worker)
        self.wait_until(lambda: bool(worker.addresses))
        return worker

    def kill(self, worker: Worker) -> None:
        worker.signal_all(9)
        self.alive.remove(worker)
        worker.read()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(w.process.status() == psutil.STATUS_ZOMBIE for w in self.alive):
                raise RuntimeError("the run has stalled, or a peer has exited")
            time.sleep(0.02)
            for worker in self.alive:
                worker.read()

    def wait_for_steps(self, count: int, workers: Sequence[Worker] | None = None) -> None:
        now = time.monotonic()
        self.wait_until(lambda: all(len(worker.steps_since(now)) >= count for worker in workers or self.alive))


def hashes_by_step(workers: Sequence[Worker], since: float = 0) -> Iterator[list[str]]:
    """For each step that was noted more than once, the weights' hashes."""
    seen: dict[int, list[str]] = {}
    for worker in workers:
        for entry in worker.steps_since(since):
            seen.setdefault(entry["step"], []).append(entry["hash"])
    return (hashes for hashes in seen.values() if len(hashes) > 1)
