"""One schedule: its peers, its network, its faults, and the checks on them."""

import contextlib
import functools
import gc
import logging
import random
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from hivetrain.protocol.commit import Commit, Head, Statement
from hivetrain.protocol.leader import forwarding
from hivetrain.protocol.leader.forwarding import Forwarding
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import TaggedRecord
from hivetrain.swarm.member.broadcast_cache import BroadcastCache
from simulator.clock import Clock, VirtualLoop
from simulator.cluster import Cluster
from simulator.faults import Faults
from simulator.liveness import HEALING_SECONDS, Liveness
from simulator.network import Network
from simulator.process import Process, identity_of
from simulator.programs import give_pause_order
from simulator.safety import Safety, Violation
from simulator.scenario import FOUNDER, NAMES, draw_scenario

_POLL_SECONDS = 0.5
# The swarm logs these with the events that they stand for.
_EVENTS_IN_THE_LOG = {
    "This peer leads the run now": "takeover",
    "Handing the run back": "hand-over",
    "%s also leads": "rival leaders",
    "This peer is downloading the run's state again": "resync",
    "Dropped %s": "expulsion",
    "Nobody has steps": "lost steps",
    "Took the state at step": "takeover by snapshot",
    "Rolled back": "rollback",
}


@dataclass
class Outcome:
    seed: int
    # Why the schedule failed, if it did.
    failure: str | None = None
    events: Counter[str] = field(default_factory=Counter)
    failover_seconds: list[tuple[str, float]] = field(default_factory=list)


class World(logging.Handler):
    """It hears what the peers sign and log."""

    def __init__(self, seed: int, folder: Path, trace: Callable[[str], None] | None) -> None:
        super().__init__()
        self.outcome, self._trace = Outcome(seed), trace
        chance = random.Random(seed)
        scenario = draw_scenario(chance)
        self._clock = Clock()
        self._loop = VirtualLoop("-", self._clock)
        self._loop.set_exception_handler(lambda _, context: self.fail(context["exception"]))
        self._safety = Safety()
        self._liveness = Liveness(self._safety)
        network = Network(self._loop, chance, scenario.latency)
        self._cluster = Cluster(scenario, chance, self._clock, network, self._safety, self, folder)
        self._faults = Faults(self._cluster, self._liveness, chance, self.note)
        self._deadline: float | None = None
        self._is_over = False
        self.outcome.failover_seconds = self._liveness.failover_seconds
        self.note("-", f"strategy: {scenario.strategy}", scenario)
        for number, spec in enumerate(scenario.peers):
            self._loop.call_later(number and 0.1 + 0.3 * chance.random(), self._cluster.start, spec)

    def run(self) -> None:
        self._faults.start()
        self._loop.call_later(_POLL_SECONDS, self._poll)
        try:
            self._clock.run(lambda: self._is_over)
        except RuntimeError as error:
            self.fail(error)
        self._loop.suspend()
        for process in self._cluster.all:
            process.loop.suspend()
        for process in self._cluster.all:
            process.unwind(self._clock)
        self._loop.close()

    def fail(self, error: BaseException) -> None:
        if not self._is_over:
            self._is_over = True
            self.outcome.failure = f"{type(error).__name__} at {self._clock.now:.3f} s: {error}"
            if self._trace is not None and not isinstance(error, Violation):
                self._trace("".join(traceback.format_exception(error)))

    def note(self, name: str, event: str, *details: object) -> None:
        self.outcome.events[event] += 1
        self._faults.happened(event)
        self._show(name, " ".join(map(str, (event.upper(), *details))) if self._trace else "")

    def _show(self, name: str, text: str) -> None:
        if self._trace is not None and not self._is_over:
            for each in (FOUNDER, *NAMES):
                text = text.replace(identity_of(each).peer_id, each)
            self._trace(f"{self._clock.now:8.3f} {name} {text}")

    def emit(self, record: logging.LogRecord) -> None:
        name = self._clock.current.name if self._clock.current else "-"
        self._show(name, record.getMessage() if self._trace else "")
        for start, event in _EVENTS_IN_THE_LOG.items():
            if record.msg.startswith(start) and not self._is_over:
                self.note(name, event)

    def signed(self, process: Process, record: TaggedRecord, signed: Signed) -> None:
        if isinstance(record, Statement):
            self.note(process.name, "statement", record.round, record.share.positions)
        elif isinstance(record, Commit) and not self._is_over:
            self._committed(process, record, Head(step=record.step, hash=signed.hash))

    def _committed(self, process: Process, commit: Commit, head: Head) -> None:
        shares = {share.peer: share.positions for share in commit.shares}
        self.note(process.name, "commit", commit.step, head.hash.hex()[:6], commit.term, shares)
        kinds = {
            "flush": commit.flush,
            "dropped contributor": any(part.absent for part in commit.parts),
            "late work": any(share.base_step < commit.step - 1 for share in commit.shares),
        }
        self.outcome.events.update(kind for kind, is_so in kinds.items() if is_so)
        try:
            self._safety.signed(process.manager, commit, head)
            self._liveness.committed(head, self._clock.now)
        except Violation as violation:
            # The leader would take an exception here for its own failure.
            self.fail(violation)

    def _poll(self) -> None:
        self._loop.call_later(_POLL_SECONDS, self._poll)
        cluster, now = self._cluster, self._clock.now
        self._liveness.poll(cluster.live(), now)
        if cluster.latest[FOUNDER].has_finished and not cluster.latest[FOUNDER].is_alive:
            self.note(FOUNDER, "end of the run")
            self._is_over = True
        elif self._faults.are_over:
            self._deadline = self._deadline or now + HEALING_SECONDS
            self._restart_what_is_needed()
            self._is_over = self._liveness.has_healed(cluster.live())
            if now > self._deadline:
                states = "; ".join(map(_describe, cluster.live()))
                raise Violation(f"the run has not healed {HEALING_SECONDS:.0f} s after the last fault: {states}")

    def _restart_what_is_needed(self) -> None:
        """People step in where no protocol could: a peer has given up, nobody can lead, or nobody trains."""
        cluster = self._cluster
        for process in list(cluster.latest.values()):
            if process.error is not None:
                self.note(process.name, "restart after an error", process.error)
                cluster.start(process.spec)
        live = cluster.live()
        if not any(
            each.name == FOUNDER or each.leads or (each.manager and each.manager.member.can_lead) for each in live
        ):
            self.note(FOUNDER, "restart of the founder")
            cluster.start(cluster.scenario.peers[0])
        is_paused = any(each.leads and each.manager and each.manager.run.is_paused for each in live)
        if is_paused and not cluster.is_command_running:
            # The order to resume was lost with the leader that took it.
            cluster.run_command(functools.partial(give_pause_order, paused=False))
        if not any(each.spec.trains for each in live):
            cluster.start(next(spec for spec in cluster.scenario.peers if spec.trains))


def _describe(process: Process) -> str:
    if (manager := process.manager) is None:
        return f"{process.name} is joining"
    state = manager.inbox.sync.state.name
    return f"{process.name} is {manager.run.election.role} and {state} at step {manager.replica.step}"


@contextlib.contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("hivetrain")
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        with mock.patch.multiple(logger, handlers=[handler], propagate=False):
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _forwarding_everything(events: Counter[str]) -> Iterator[None]:
    """Send plans and commits through a forwarder, as otherwise only large runs do, and count what comes of it."""

    def counted(method: Callable[..., object], event: str) -> Callable[..., object]:
        def count_and_call(*arguments: object) -> object:
            events[event] += 1
            return method(*arguments)

        return count_and_call

    with (
        mock.patch.multiple(forwarding, LEAST_BYTES_FORWARDED=0, MOST_FORWARDERS=1),
        mock.patch.object(BroadcastCache, "answer", counted(BroadcastCache.answer, "forwarded message")),
        mock.patch.object(Forwarding, "fell_back", counted(Forwarding.fell_back, "failed forwarder")),
    ):
        yield


def run_schedule(seed: int, trace: Callable[[str], None] | None = None) -> Outcome:
    # No power is really cut here, so nothing has to wait for the disk.
    with tempfile.TemporaryDirectory(prefix="hivetrain-") as folder, mock.patch("os.fsync"):
        world = World(seed, Path(folder), trace)
        forwards = seed % 3 == 2
        with _logging_to(world), _forwarding_everything(world.outcome.events) if forwards else contextlib.nullcontext():
            world.run()
    return world.outcome


def prepare_worker() -> None:
    """For a process that runs many schedules. A spawned one could not import this from `__main__`."""
    torch.set_num_threads(1)
    # Each full collection would walk the many objects that torch brings.
    gc.freeze()
    gc.set_threshold(20_000)
