"""Saves the model of a run that has ended under a trainer, since no coordinator may have it."""

import logging
from collections.abc import Callable
from pathlib import Path

from torch import nn

from hivetrain.checkpoints.progress import progress_at
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.swarm import Manager
from hivetrain.tasks import LoadedTask

logger = logging.getLogger(__name__)


def keep_final_model(manager: Manager, model: Callable[[], nn.Module], task: LoadedTask, folder: Path) -> None:
    replica, store = manager.replica, CheckpointStore(folder, keep=1)
    progress = progress_at(replica.step, replica.step - 1, manager.log, manager.manifest)
    # In the state thread, since a sharded peer cannot read its state for a joiner at the same time.
    saved = manager.peer.runtime.change_state(
        lambda: store.save(model(), task.saved_files, replica.training_state(), progress)
    )
    logger.warning("The run ended while its coordinator was away; send the organiser the model in %s", saved.folder)
