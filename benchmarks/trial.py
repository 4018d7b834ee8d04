"""Runs one trial: a fresh process that imports everything once, then forks a process for each peer."""

import contextlib
import ctypes
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.links import ROUND_TRIP_SECONDS, Host, own_loopback, shaped_network

ROOT = Path(__file__).parents[1]
_TRIAL_SECONDS = 2400

Report = dict[str, Any]


@dataclass
class TrialPeer:
    """One peer's place in a trial."""

    rank: int
    peers: int
    host_maddrs: list[str]
    barrier: Any
    _letters: Any
    # The namespace that holds the far end of a shaped link.
    router: str | None = None

    def from_first(self, value: Any = None) -> Any:
        """Peer 0 gives a value, and the others wait for it."""
        if self.rank:
            return self._letters.get()
        for _ in range(self.peers - 1):
            self._letters.put(value)
        return value


def run_trial(
    function: str,
    peers: int,
    links: Sequence[float] | None = None,
    path: Path | None = None,
    round_trip: float = ROUND_TRIP_SECONDS,
    own_network: bool = False,
    **arguments: Any,
) -> list[Report]:
    """Call `module:name(trial, **arguments)` in each of `peers` processes, and return what each returned.

    `links` gives each peer's Mbit/s, on a network with that `round_trip`. Without, peers share a loopback, which is
    a new one if they need their `own_network`. `path` goes first on the module path.
    """
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HIVEMIND_LOGLEVEL": "ERROR", "PYTHONWARNINGS": "ignore"}
    environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in (path, ROOT) if folder)
    with contextlib.ExitStack() as stack:
        shared = stack.enter_context(own_loopback()) if own_network else Host(None, "127.0.0.1")
        hosts = stack.enter_context(shaped_network(links, round_trip)) if links else [shared] * peers
        result = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "result.json"
        order = json.dumps([function, hosts, arguments, str(result)])
        trial = subprocess.Popen([sys.executable, "-m", __name__, order], env=environment, start_new_session=True)
        try:
            if trial.wait(_TRIAL_SECONDS):
                raise RuntimeError(f"the trial {function} failed")
        finally:
            _end_group(trial.pid)
            trial.wait()
        return list(json.loads(result.read_text()))


def _end_group(group: int) -> None:
    """Stock hivemind's processes outlive their parent. torch's manager is spared: it frees their shared memory."""
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            if os.getpgid(process.pid) == group and process.name() != "torch_shm_manager":
                process.kill()


def enter_namespace(name: str) -> None:
    with open(f"/run/netns/{name}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def _main(function: str, hosts: list[list[Any]], arguments: dict[str, Any], result: str) -> int:
    module, name = function.split(":")
    work = getattr(importlib.import_module(module), name)
    context = multiprocessing.get_context("fork")
    barrier, letters, reports = context.Barrier(len(hosts)), context.SimpleQueue(), context.SimpleQueue()

    def peer(rank: int, host: Host) -> None:
        try:
            if host.namespace:
                enter_namespace(host.namespace)
            trial = TrialPeer(rank, len(hosts), [f"/ip4/{host.ip}/tcp/0"], barrier, letters, host.router)
            reports.put((rank, work(trial, **arguments)))
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            reports.put((rank, None))
        signal.pause()

    for rank, host in enumerate(hosts):
        context.Process(target=peer, args=(rank, Host(*host))).start()
    gathered = {}
    for _ in hosts:
        rank, report = reports.get()
        gathered[rank] = report
        if report is None:
            return 1
    Path(result).write_text(json.dumps([gathered[rank] for rank in sorted(gathered)]))
    return 0


if __name__ == "__main__":
    # Without waiting for the peers' own children, which `run_trial` ends.
    os._exit(_main(*json.loads(sys.argv[1])))
