"""Decides when the coordinator's replica is saved, and restores it after a restart."""

import logging
from typing import Any

from hivetrain.checkpoints.contents import load_contents
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.tally import Tally
from hivetrain.errors import CheckpointError, MismatchError
from hivetrain.protocol.commit import Commit
from hivetrain.swarm.participant import Participant
from hivetrain.swarm.replica import Replica
from hivetrain.tasks import Task

logger = logging.getLogger(__name__)


class Checkpointer:
    """Builds `replica` from the newest whole checkpoint, or at step 0. Call the rest only between steps."""

    def __init__(self, task: Task, publisher: Publisher, arguments: CoordinatorArguments) -> None:
        self._tokenizer = task.tokenizer
        self._publisher = publisher
        self._enabled = arguments.store_checkpoints
        self._interval = arguments.save_checkpoint_step_interval
        self._restored = restored = publisher.store.newest()
        self._tally = Tally(arguments.run_id, restored.progress if restored else None)

        self._model = task.build_model(initial_weights=restored is None)
        state = load_contents(restored, self._model) if restored else None
        optimizer = task.build_optimizer(self._model)
        self.replica = Replica(optimizer, self._model, task.build_scheduler(optimizer, arguments.max_steps))
        if state is not None:
            self._load(state)
        self.restored_step = self._saved_step = self._tried_step = self.replica.step

    def resume(self, participant: Participant) -> None:
        """Account for the steps that the replica replayed, and finish whatever publishing a kill cut short."""
        for step in range(self.restored_step + 1, self.replica.step + 1):
            self._tally.add(participant.commit_at(step))
        if self._restored:
            self._publisher.publish(self._restored)
        self._save_if_due()

    def after_step(self, commit: Commit) -> None:
        self._tally.add(commit)
        self._save_if_due()

    def save(self) -> None:
        """Save the replica's step, unless that is done. Raises CheckpointError."""
        replica = self.replica
        if self._enabled and replica.step > self._saved_step:
            progress = self._tally.progress(replica.step, replica.commit_hash)
            self._publisher.save(self._model, self._tokenizer, replica.training_state(), progress)
            self._saved_step = replica.step
            self._tally.start_new_mean()

    def _load(self, state: dict[str, Any]) -> None:
        try:
            self.replica.load_training_state(state)
        except (KeyError, ValueError):
            # How torch's optimizers refuse the state of another kind, or of other groups.
            raise MismatchError(
                f"the checkpoints in {self._publisher.store.folder} are of another optimizer: "
                "use the config that the run began with, or a new --output_dir"
            ) from None
        logger.info("Loaded the checkpoint of step %d", self.replica.step)

    def _save_if_due(self) -> None:
        if self.replica.step // self._interval > self._tried_step // self._interval:
            self._tried_step = self.replica.step
            try:
                self.save()
            except CheckpointError as error:
                logger.error("%s. Training goes on", error)
