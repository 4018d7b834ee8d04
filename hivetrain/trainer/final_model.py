"""Saves the model of a run that has ended under a trainer, since no coordinator may have it."""

import logging
from pathlib import Path

from torch import nn

from hivetrain.checkpoints.progress import progress_at
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.swarm import Manager
from hivetrain.tasks import LoadedTask

logger = logging.getLogger(__name__)


def keep_final_model(manager: Manager, model: nn.Module, task: LoadedTask, folder: Path) -> None:
    replica = manager.replica
    progress = progress_at(replica.step, replica.step - 1, manager.log, manager.manifest)
    saved = CheckpointStore(folder, keep=1).save(model, task.saved_files, replica.training_state(), progress)
    logger.warning("The run ended while its coordinator was away; send the organiser the model in %s", saved.folder)
