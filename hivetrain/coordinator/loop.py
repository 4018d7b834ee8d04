"""Keeps a run's records and checkpoints, step by step, whether this coordinator leads it or stands by."""

import logging
import threading
import time
from collections.abc import Callable

from hivetrain.coordinator.checkpointer import SKIPS_SAMPLES, Checkpointer
from hivetrain.coordinator.divergence import Divergences
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.reporter import Reporter
from hivetrain.coordinator.saved_model import SavedModel
from hivetrain.coordinator.scoring import Scoring
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.coordinator.throughput import Throughput
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.protocol.commit import Commit
from hivetrain.signals import DeferredStop
from hivetrain.swarm import Manager, PendingFlush
from hivetrain.validator.validator import Validator

logger = logging.getLogger(__name__)

_STOP_CHECK_SECONDS, _FLUSH_CHECK_SECONDS = 0.25, 0.025
_FIRST_STALL_SECONDS = 60.0
_STALLED = (
    "No step for %.0f s, with %d trainers. Either a step takes that long, or min_peers is not met, "
    "or their gradients are not finite; look at a trainer's log"
)
# A leader with broken weights commits at most this many more steps, so beyond that only this replica is broken.
_STEPS_PAST_DIVERGENCE = 10


class CoordinatorLoop:
    def __init__(
        self,
        manager: Manager,
        saved: SavedModel,
        checkpointer: Checkpointer,
        scoring: Scoring,
        publisher: Publisher,
        reporter: Reporter,
        throughput: Throughput,
    ) -> None:
        self.validator: Validator | None = None
        self._manager = manager
        self._saved = saved
        self._checkpointer = checkpointer
        self._scoring = scoring
        self._publisher = publisher
        self._reporter = reporter
        self._throughput = throughput
        self._divergences = Divergences(checkpointer.interval)
        # The last commit that was recorded, and the last step at which the replica was finite.
        self._head = self._manager.replica.head
        self._sound_step = self._head.step
        self._quiet_since, self._time_limit = time.monotonic(), _FIRST_STALL_SECONDS

    def start(self, downloaded: bool) -> None:
        with DeferredStop():
            self._realign(downloaded)
        self._manager.take_rollback_orders(self._obey)

    def run(self, asked_to_stop: threading.Event) -> None:
        """Return at the last step. A stop signal reaches its handler after the replica has been saved."""
        manager = self._manager
        while True:
            with DeferredStop() as stop:

                def must_stop() -> bool:
                    return stop.requested or asked_to_stop.is_set()

                while manager.in_sync and not (must_stop() or self._is_over()):
                    self._take_turn()
                if must_stop() and self._manager.leads and not self._is_over():
                    self._flush()
                if must_stop() or manager.in_sync:
                    return self._finish(must_stop)
            # Outside the block, since a download may be long and leaves nothing to save.
            manager.resync_if_stale(even_if_finished=True)
            with DeferredStop():
                self._realign(downloaded=True)

    def _is_over(self) -> bool:
        return self._manager.finished and not self._manager.diverged

    def _flush(self) -> None:
        """Open no more rounds, and bring all that the trainers have done into the replica that will be saved."""
        pending = PendingFlush(self._manager)
        while not pending.is_over():
            self._take_turn(_FLUSH_CHECK_SECONDS)

    def _take_turn(self, timeout: float = _STOP_CHECK_SECONDS) -> None:
        manager = self._manager
        self._publish_if_leading()
        self._scoring.poll()
        manager.check_gradients(self._saved.has_usable_gradients)
        if manager.diverged and manager.leads:
            return self._roll_back_divergence()
        if manager.diverged and manager.replica.step > self._sound_step + _STEPS_PAST_DIVERGENCE:
            return manager.distrust_state()
        commit = manager.apply_next(timeout)
        if not manager.in_sync:
            return
        if commit is not None and commit.parent == self._head.hash:
            self._record(commit)
        elif manager.replica.head != self._head:
            # A takeover has loaded a member's snapshot.
            self._realign(downloaded=True)
        elif manager.run.is_paused:
            self._quiet_since = time.monotonic()
        elif (quiet := time.monotonic() - self._quiet_since) > self._time_limit and manager.leads:
            self._time_limit = 2 * quiet
            logger.warning(_STALLED, quiet, len(manager.members))

    def _record(self, commit: Commit) -> None:
        if self.validator is not None and self._manager.leads and not self._manager.diverged:
            self.validator.observe(commit)
        # A contributor may have left by now, as they all do at the last step.
        members = {*self._manager.members, *(share.peer for share in commit.shares)}
        metrics = StepMetrics.of(commit, self._manager.manifest, self._throughput.samples_per_second(members))
        checkpointer, scoring = self._checkpointer, self._scoring
        saves = checkpointer.is_due()
        is_due = saves or (scoring.is_due() and not checkpointer.awaits_a_dense_round(commit.step))
        self._reporter.report(metrics, awaits_scores=is_due and not self._manager.diverged and scoring.start(saves))
        self._head, self._quiet_since = self._manager.replica.head, time.monotonic()
        if not self._manager.diverged:
            self._sound_step = commit.step
            if saves:
                checkpointer.try_to_save()

    def _realign(self, downloaded: bool) -> None:
        """Bring the checkpoints, metrics and scores into line with the replica's step."""
        checkpointer, manager = self._checkpointer, self._manager
        self._head, self._quiet_since = self._manager.replica.head, time.monotonic()
        self._sound_step = self._head.step
        manifest = self._manager.manifest
        self._scoring.abandon()
        checkpointer.realign()
        if downloaded:
            self._manager.history.drop_foreign_updates()
        self._reporter.resume_at(
            self._head.step, checkpointer.saved_step, lambda step: StepMetrics.of(manager.commit_at(step), manifest)
        )
        self._scoring.realign()
        if manager.diverged or not manager.in_sync:
            return
        self._scoring.score_the_start(manifest.dataset)
        # The stored updates do not lead to a state that was downloaded, so a restart needs a checkpoint of it.
        (checkpointer.try_to_save if downloaded else checkpointer.save_if_due)()
        if self._head.step == checkpointer.saved_step:
            self._scoring.start(of_a_checkpoint=True)
            self._publisher.tidy()

    def _publish_if_leading(self) -> None:
        if self._manager.leads and not self._publisher.is_publishing and not self._manager.diverged:
            # Wait until caught up, or this coordinator might publish an older checkpoint than the last leader did.
            if self._manager.replica.step >= self._manager.log.head.step or self._signed(self._head.step):
                self._start_publishing()
        elif self._publisher.is_publishing and not self._manager.leads:
            self._publisher.stop_publishing()

    def _signed(self, step: int) -> bool:
        try:
            return self._manager.log.signed_at(step).signer.peer_id == self._manager.peer.peer_id
        except CheckpointError:
            return False

    def _start_publishing(self) -> None:
        if not self._signed(self._head.step) and self._is_worth_saving():
            self._checkpointer.try_to_save()
        self._publisher.start_publishing(self._manager.run.election.term.rollbacks)

    def _is_worth_saving(self) -> bool:
        """Between dense rounds, a checkpoint is worth saving only if a restart could not replay stored updates to
        here.
        """
        checkpointer, folder = self._checkpointer, self._manager.history.state_dir
        can_replay = folder is not None and folder.has_update(checkpointer.saved_step + 1)
        return not (can_replay and checkpointer.awaits_a_dense_round(self._head.step))

    def _finish(self, must_stop: Callable[[], bool]) -> None:
        manager = self._manager
        if manager.in_sync and not manager.diverged:
            if manager.finished or self._is_worth_saving():
                self._checkpointer.save()
            if manager.finished and manager.log.head.step > manager.replica.step and not manager.leads:
                raise ConfigError(
                    f"a standby has led the run to step {manager.log.head.step}, which is past max_steps; "
                    "start again with a --max_steps that is well beyond it"
                )
            is_founder = manager.manifest.founder == manager.peer.peer_id
            if not self._publisher.is_publishing and (manager.leads or (is_founder and manager.finished)):
                self._publisher.start_publishing(manager.run.election.term.rollbacks)
            while not must_stop() and (self._scoring.poll(_STOP_CHECK_SECONDS) or self._scoring.start()):
                pass
        logger.info("The run is finished at step %d" if self._is_over() else "Stopping at step %d", self._head.step)

    def _roll_back_divergence(self) -> None:
        diverged_at = self._manager.replica.step
        steps = self._checkpointer.steps_to_go_back_to() if self._checkpointer.enabled else []
        target = self._divergences.target(diverged_at, steps)
        logger.warning("The run has diverged at step %d; rolling back to step %d", diverged_at, target)
        self._roll_back(target, "because the run diverged")

    def _obey(self, step: int) -> None:
        self._checkpointer.require_step(step)
        logger.warning("Rolling back from step %d to step %d, on the organiser's order", self._head.step, step)
        self._roll_back(step, "on the organiser's order")

    def _roll_back(self, step: int, cause: str) -> None:
        self._reporter.report_rollback(self._head.step, step, cause, self._manager.run.election.term.rollbacks + 1)
        self._manager.roll_back(lambda: self._checkpointer.restore(step))
        if self._manager.manifest.dataset is not None:
            logger.info(SKIPS_SAMPLES)
        self._realign(downloaded=False)
