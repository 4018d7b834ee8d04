"""Decides when the coordinator's replica is saved, and keeps its checkpoints to the history that the run follows."""

import logging
import time
from collections.abc import Callable, Collection

from hivetrain.checkpoints.header import Checkpoint
from hivetrain.checkpoints.progress import progress_at
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.config.output import OutputSettings
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.saved_model import SavedModel
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.protocol.commit import Commit
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.manifest import Manifest
from hivetrain.storage.commit_log import CommitLog

logger = logging.getLogger(__name__)

SKIPS_SAMPLES = "The samples of the undone steps are skipped in this epoch, since they may have done the harm"
# While the replica is behind the run, checkpoints take at most this share of the coordinator's time.
_TIME_SHARE_WHILE_BEHIND = 0.05


class Checkpointer:
    """Saves and restores checkpoints. Call its methods only between steps, starting with `realign`."""

    def __init__(
        self,
        saved: SavedModel,
        publisher: Publisher,
        settings: OutputSettings,
        log: CommitLog,
        manifest: Manifest,
        banned: Callable[[], Collection[str]] = set,
        is_behind: Callable[[], bool] = lambda: False,
    ) -> None:
        self.enabled = settings.store_checkpoints
        self.interval = settings.save_checkpoint_step_interval
        self.saved_step = self._tried_step = 0
        self._saved = saved
        self._publisher = publisher
        self._log = log
        self._manifest = manifest
        self._banned = banned
        self._is_behind = is_behind
        self._may_postpone_until = 0.0
        self._has_postponed = False

    def realign(self) -> None:
        """Set aside checkpoints of abandoned branches. Call it whenever the replica has moved other than by a step."""
        store, log = self._publisher.store, self._log
        for checkpoint in store.whole():
            if checkpoint.progress.step >= log.base.step and checkpoint.progress.head not in log:
                self._publisher.stop_publishing()
                store.set_aside(checkpoint)
        newest = store.newest()
        self.saved_step = self._tried_step = newest.progress.step if newest else 0

    def is_due(self) -> bool:
        step = self._saved.replica.step
        has_passed_one = step // self.interval > self._tried_step // self.interval
        # Save after a flush too, since the run may never go on from it.
        is_a_flush = step > self._tried_step and (commit := self._commit_at(step)) is not None and commit.flush
        if not (self.enabled and (has_passed_one or is_a_flush)) or self.awaits_a_dense_round(step):
            return False
        return is_a_flush or not self._postpones()

    def _postpones(self) -> bool:
        """Whether to catch up first. No step is applied during a write, and a full backlog would pause the run."""
        postpones = time.monotonic() < self._may_postpone_until and self._is_behind()
        if postpones and not self._has_postponed:
            self._has_postponed = True
            logger.info("This coordinator is behind the run, so it writes fewer checkpoints than it was asked to")
        return postpones

    def save_if_due(self) -> None:
        if self.is_due():
            self.try_to_save()

    def awaits_a_dense_round(self, step: int) -> bool:
        """Whether to wait for a dense round. Between those, most shared weights are old and make a poor checkpoint."""
        has_dense_rounds = self._manifest.settings.dense_round_interval is not None
        return has_dense_rounds and (commit := self._commit_at(step)) is not None and not commit.dense

    def _commit_at(self, step: int) -> Commit | None:
        """Return None if the log lacks the step, as at its start or after a change of history has cut it."""
        try:
            return self._log.entry_at(step).commit
        except CheckpointError:
            return None

    def try_to_save(self) -> None:
        self._tried_step, started = self._saved.replica.step, time.monotonic()
        try:
            self.save()
        except CheckpointError as error:
            logger.error("%s. Training goes on", error)
        self._may_postpone_until = started + (time.monotonic() - started) / _TIME_SHARE_WHILE_BEHIND

    def save(self) -> None:
        """Save the replica's step, unless it is saved already. Raises CheckpointError."""
        saved, step = self._saved, self._saved.replica.step
        if self.enabled and step > self.saved_step:
            progress = progress_at(
                step, self.saved_step or step - self.interval, self._log, self._manifest, self._banned()
            )
            self._publisher.save(saved.model, saved.tokenizer, saved.replica.training_state(), progress)
            self.saved_step = step

    def steps_to_go_back_to(self) -> list[int]:
        """The steps to which the run can be rolled back, newest first."""
        return list(_rollback_points(self._publisher.store, self._log))

    def require_step(self, step: int) -> None:
        find_rollback_point(step, self._publisher.store, self._log)

    def restore(self, step: int) -> Accounts:
        """Put the replica back to `step`, and set the later checkpoints aside."""
        if (checkpoint := find_rollback_point(step, self._publisher.store, self._log)) is None:
            self._saved.load_initial(self._log.base)
        else:
            self._saved.load(checkpoint)
        self._publisher.stop_publishing()
        set_aside_after(step, self._publisher.store)
        return checkpoint.progress.accounts if checkpoint else {}


def _rollback_points(store: CheckpointStore, log: CommitLog) -> dict[int, Checkpoint | None]:
    """Map each step that the run can roll back to onto its checkpoint. None stands for the initial weights."""
    points: dict[int, Checkpoint | None] = {
        each.progress.step: each for each in store.whole() if each.progress.head in log
    }
    return points | {0: None} if log.base.step == 0 else points


def find_rollback_point(step: int, store: CheckpointStore, log: CommitLog) -> Checkpoint | None:
    points = _rollback_points(store, log)
    if step not in points:
        advice = f"choose one of {', '.join(map(str, sorted(points)))}" if points else "it has none to go back to"
        raise ConfigError(f"the coordinator has no checkpoint of step {step}; {advice}")
    return points[step]


def set_aside_after(step: int, store: CheckpointStore) -> None:
    for checkpoint in store.whole():
        if checkpoint.progress.step > step:
            store.set_aside(checkpoint)
