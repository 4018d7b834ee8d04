"""Trials in which peers fail. Each runs in one process, which forks the peers."""

import contextlib
import itertools
import random
import signal
import time
from collections.abc import Sequence
from statistics import median

import psutil

from benchmarks.fleet import LOOPBACK, Fleet, Worker, hashes_by_step
from benchmarks.links import shaped_network
from benchmarks.trial import Report, TrialPeer

_PEERS = 4
_STEPS_WATCHED = 3
_CHURN_SECONDS = 30


def _gaps(worker: Worker, start: float, end: float = float("inf")) -> list[float]:
    """The seconds that each of its steps took, of those that ended in that span."""
    pairs = itertools.pairwise(entry["at"] for entry in worker.steps)
    return [after - before for before, after in pairs if start < after <= end]


def _are_identical(workers: Sequence[Worker], since: float = 0) -> bool:
    compared = list(hashes_by_step(workers, since))
    return bool(compared) and all(len(set(hashes)) == 1 for hashes in compared)


def strike(trial: TrialPeer, fault: str, leader: bool, times: int, stock: bool = False) -> Report:
    """Kill, suspend or cut off one of four peers at a random moment, and replace it. One record a fault."""
    chance, records = random.Random(0), []
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(shaped_network([1000] * _PEERS)) if fault == "drop" else [LOOPBACK] * _PEERS
        fleet = stack.enter_context(Fleet(stock))
        for host in hosts:
            fleet.start(host)
        for _ in range(times):
            fleet.wait_for_steps(2)
            calm = time.monotonic()
            fleet.wait_for_steps(_STEPS_WATCHED)
            head = next((worker for worker in fleet.alive if worker.steps[-1]["leads"]), fleet.alive[0])
            victim = head if leader else chance.choice([worker for worker in fleet.alive if worker is not head])
            survivors = [worker for worker in fleet.alive if worker is not victim]
            usual = median(gap for worker in survivors for gap in _gaps(worker, calm))
            resyncs = sum(worker.steps[-1]["resyncs"] for worker in survivors)
            identical_before = _are_identical(survivors, calm)

            time.sleep(chance.uniform(0, 2 * usual))
            struck = time.monotonic()
            if fault == "drop":
                victim.host.set_dropped(True)
            else:
                victim.signal_all(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            if fault == "kill":
                fleet.kill(victim)
            fleet.wait_for_steps(2 * _STEPS_WATCHED, survivors)
            gaps = max((_gaps(worker, struck) for worker in survivors), key=max)
            longest = gaps.index(max(gaps[:_STEPS_WATCHED]))
            records.append(
                {
                    "usual": usual,
                    "longest": gaps[longest],
                    "after": max(gaps[longest + 1 :]),
                    "identical_before": identical_before,
                    "identical": _are_identical(survivors, calm),
                    "resyncs": sum(worker.steps[-1]["resyncs"] for worker in survivors) - resyncs,
                }
            )
            if fault != "kill":
                fleet.kill(victim)
            if fault == "drop":
                victim.host.set_dropped(False)
            fleet.start(victim.host)
    return {"records": records}


def _usage(worker: Worker) -> tuple[float, int]:
    """Megabytes and descriptors, with the daemon's."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = worker.family()
        return sum(each.memory_info().rss for each in family) / 1e6, sum(each.num_fds() for each in family)
    return _usage(worker)


def churn(trial: TrialPeer, data: str, minutes: float) -> Report:
    """The leader and one member are spared, so that what they hold can be watched from start to end."""
    chance, usage = random.Random(0), []
    with Fleet(stock=False, data=data) as fleet:
        spared = [fleet.start(), fleet.start()]
        started = time.monotonic()
        for turn in range(1, round(60 * minutes / _CHURN_SECONDS) + 1):
            for _ in range(chance.choice((5, 6)) - len(fleet.alive)):
                fleet.start()
            fleet.wait_until(lambda: time.monotonic() > started + turn * _CHURN_SECONDS)  # noqa: B023
            usage.append([_usage(worker) for worker in spared])
            fleet.kill(chance.choice(fleet.alive[len(spared) :]))
        fleet.wait_for_steps(1)
        compared = list(hashes_by_step(fleet.everyone))
        return {
            "kills": len(fleet.everyone) - len(fleet.alive),
            "steps": spared[0].steps[-1]["step"],
            "committed": spared[0].steps[-1]["committed"],
            "computed": sum(worker.computed for worker in fleet.everyone),
            "compared": len(compared),
            "diverged": sum(len(set(hashes)) > 1 for hashes in compared),
            "resyncs": sum(worker.steps[-1]["resyncs"] for worker in fleet.everyone if worker.steps),
            "usage": usage,
        }
