"""Follows a replica step by step, and has each step checked in the background, so that no round waits."""

import concurrent.futures
import logging
import random
import threading
from collections.abc import Callable

from torch import nn

from hivetrain.protocol.commit import Commit, Head
from hivetrain.protocol.messages import Contact, Plan, SignedReport
from hivetrain.protocol.verdicts import Report, Verdict
from hivetrain.swarm import FEWEST_ROUNDS_KEPT, Manager
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.device import Hardware
from hivetrain.transport.runtime import Worker
from hivetrain.validator.contribution_checks import ContributionChecks
from hivetrain.validator.scratch_model import ScratchModel, StoppedError
from hivetrain.validator.spot_checks import SpotChecks
from hivetrain.validator.step_record import StepRecord, Weights

logger = logging.getLogger(__name__)

_PLANS_KEPT = 8
# More threads than the rounds for which a reducer can stall one, so that it cannot make steps go unchecked.
_SPOT_CHECK_THREADS = FEWEST_ROUNDS_KEPT + 3
_CLOSING_SECONDS = 10.0


class Validator:
    """Call `observe` after each step, from the thread that steps the replica."""

    def __init__(self, manager: Manager, task: LoadedTask, model: nn.Module, hardware: Hardware) -> None:
        self.checks = 0
        self._manager = manager
        self._scratch = ScratchModel(task, model, self._manager.replica.workings, hardware)
        self._spot_checks, self._contribution_checks = (
            SpotChecks(manager),
            ContributionChecks(self._manager, self._scratch, self._warn_of),
        )
        self._spot_check_threads = [Worker("hivetrain-spot-checks") for _ in range(_SPOT_CHECK_THREADS)]
        self._contribution_thread = Worker("hivetrain-contribution-checks")
        self._busy: dict[Worker, concurrent.futures.Future[None]] = {}
        self._plans: dict[int, tuple[Plan, dict[str, Contact]]] = {}
        self._weights: dict[int, Weights] = {}
        self._head: Head | None = None
        self._warned_of: set[type] = set()
        # Guards the three below.
        self._lock = threading.Lock()
        self._next_record: StepRecord | None = None
        self._steps_since_a_check = 0
        self._suspects: set[str] = set()
        manager.watch_plans(self._note_plan)
        self._keep_weights(parent=None)

    def _note_plan(self, plan: Plan) -> None:
        """Keep the plan and all the round's reducers so far, since one that was replaced may still have to be asked."""
        contacts = self._plans.get(plan.round, (plan, {}))[1]
        self._plans[plan.round] = plan, contacts | {contact.peer: contact for contact in plan.reducers}
        while len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]

    def observe(self, commit: Commit) -> None:
        manager, earlier = self._manager, self._keep_weights(commit.parent)
        idle = [thread for thread in self._spot_check_threads if thread not in self._busy or self._busy[thread].done()]
        if (planned := self._plans.get(commit.round)) is None or not planned[0].keys or not idle:
            return
        if (
            manager.replica.head in manager.log
            and manager.replica.step == commit.step
            and not manager.run.is_last(commit.step)
        ):
            record = StepRecord(
                manager.log.entry_at(commit.step), *planned, manager.format.partition.parts_of(commit), earlier
            )
            self._start(idle[0], lambda: self._take_step(record))

    def _keep_weights(self, parent: bytes | None) -> dict[int, Weights]:
        """Copy the current weights, and return the copies from the steps before this one."""
        replica, settings = self._manager.replica, self._manager.settings
        # Weights that looked ahead follow from those of the step before too.
        limit = settings.staleness_limit + settings.looks_ahead
        earlier = self._weights if self._head is not None and self._head.hash == parent else {}
        self._weights = {step: weights for step, weights in earlier.items() if step >= replica.step - limit}
        trained = [tensor.detach().to("cpu", copy=True) for tensor in replica.strategy.shared]
        self._weights[replica.step] = [*trained, *replica.buffers.values]
        self._head = replica.head
        return earlier

    def _take_step(self, record: StepRecord) -> None:
        with self._lock:
            # Every step that passes during a slow check is equally likely to be next, so none is safe to cheat in.
            self._steps_since_a_check += 1
            is_chosen = random.SystemRandom().randrange(self._steps_since_a_check) == 0
            suspects = set(self._suspects) if is_chosen else None
        self._report(record, self._spot_checks.take_step(record, suspects))
        if is_chosen:
            with self._lock:
                is_awaited, self._next_record = self._next_record is not None, record
            if not is_awaited:
                self._start(self._contribution_thread, self._check_next)

    def _check_next(self) -> None:
        with self._lock:
            record, self._next_record, self._steps_since_a_check = self._next_record, None, 0
        assert record is not None
        verdicts = self._contribution_checks.verdicts(record)
        with self._lock:
            self._suspects -= {verdict.peer for verdict in verdicts if verdict.finding == "passed"}
            self._suspects |= {verdict.peer for verdict in verdicts if verdict.has_failed}
            self._suspects = set(filter(self._manager.peer.access.admits, self._suspects))
        self.checks += len(verdicts)
        self._report(record, verdicts)

    def _report(self, record: StepRecord, verdicts: list[Verdict]) -> None:
        if not verdicts or self._scratch.stop.is_set():
            return
        manager, step = self._manager, record.entry.commit.step
        for verdict in filter(lambda each: each.finding, verdicts):
            # A leader logs its rejections elsewhere, when it commits them.
            level = logging.INFO if verdict.has_failed and not manager.leads else logging.DEBUG
            logger.log(level, "Step %d, %s: %s", step, verdict.peer, verdict.reason or verdict.finding)
        report = Report(step=step, commit_hash=record.entry.signed.hash, verdicts=tuple(verdicts))
        message = SignedReport(report=manager.peer.node.identity.sign(report))
        manager.peer.runtime.loop.call_soon_threadsafe(self._manager.link.send, message)

    def _start(self, thread: Worker, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except (StoppedError, concurrent.futures.CancelledError):
                pass
            except Exception as error:  # noqa: BLE001 - the next step may go well
                self._warn_of(error)

        if not self._scratch.stop.is_set():
            self._busy[thread] = thread.submit(guarded)

    def _warn_of(self, error: Exception) -> None:
        level = logging.DEBUG if type(error) in self._warned_of or self._scratch.stop.is_set() else logging.WARNING
        self._warned_of.add(type(error))
        logger.log(level, "Cannot make a check (%s: %s); going on with the next", type(error).__name__, error)
        logger.debug("The error came from here", exc_info=error)

    def wait(self, timeout: float | None = None) -> bool:
        """Until it has nothing left to check. False if `timeout` came first."""
        threads = *self._spot_check_threads, self._contribution_thread
        return all(not concurrent.futures.wait([self._busy[t]], timeout).not_done for t in threads if t in self._busy)

    def close(self) -> None:
        self._manager.stop_watching_plans()
        self._scratch.stop.set()
        self._spot_checks.interrupt()
        # The contribution check may be waiting for data that nobody serves any more.
        is_idle = self.wait(_CLOSING_SECONDS)
        for thread in (*self._spot_check_threads, self._contribution_thread):
            thread.shutdown(wait=is_idle)
