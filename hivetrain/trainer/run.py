"""A trainer, from joining a run to its last step."""

import logging

import torch
from transformers import PreTrainedModel

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.base import quote
from hivetrain.display import DownloadDisplay, StepDisplay
from hivetrain.errors import ConfigError
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.swarm.peer import Peer
from hivetrain.tasks import Task
from hivetrain.tasks.fetch import fetch_task
from hivetrain.trainer.arrival import arrive
from hivetrain.trainer.device import Hardware, pick_hardware
from hivetrain.trainer.final_model import keep_final_model
from hivetrain.trainer.reporter import Reporter
from hivetrain.trainer.workspace import Workspace, open_workspace

logger = logging.getLogger(__name__)


def train(
    task: Task,
    model: PreTrainedModel,
    optimizer: CollaborativeOptimizer,
    batch_size: int,
    hardware: Hardware,
    reporter: Reporter,
) -> None:
    while not optimizer.finished:
        batch = task.batch(optimizer.peer_id, optimizer.position, batch_size)
        with hardware.autocast():
            loss, weight = task.loss(model, batch)
        loss.backward()
        optimizer.step(weight=weight, loss=loss)
        optimizer.zero_grad()
        reporter.add(loss, batch_size)


def run_trainer(arguments: TrainerArguments) -> None:
    """Join the run at `arguments.initial_peers`, and train until it ends."""
    hardware = pick_hardware(arguments.device)
    with open_workspace(arguments) as workspace:
        checkpoint = None
        if arguments.resume_from is not None:
            checkpoint = fetch_checkpoint(arguments.resume_from, workspace.files)
        with arrive(arguments, workspace) as peer:
            task = fetch_task(peer, workspace.files)
            batch_size = arguments.batch_size_per_step or task.job.batch_size_per_step
            try:
                _take_part(peer, task, checkpoint, batch_size, hardware, workspace)
            except torch.OutOfMemoryError:
                raise ConfigError(
                    f"{hardware.device} ran out of memory; lower --batch_size_per_step, or choose another --device"
                ) from None


def _take_part(
    peer: Peer, task: Task, checkpoint: Checkpoint | None, batch_size: int, hardware: Hardware, workspace: Workspace
) -> None:
    run = peer.run_settings()
    model = task.build_model(initial_weights=False)
    # In a list, so that it is freed once it has been loaded.
    states = [load_contents(checkpoint, model) if checkpoint else None]
    torch.nn.Module.to(model, hardware.device)
    inner = task.build_optimizer(model)
    board = peer.open_metrics(run.run_id)
    logger.info("Joining %s: %s parameters, on %s", quote(run.run_id), f"{model.num_parameters():,}", hardware)

    def max_steps() -> int | None:
        return peer.run_settings().max_steps

    with DownloadDisplay("the model") as download:
        optimizer = CollaborativeOptimizer.from_peer(
            peer,
            inner,
            model=model,
            scheduler=task.build_scheduler(inner, max_steps),
            batch_size_per_step=batch_size,
            on_download=download.show,
            checkpoint_state=states.pop(),
        )
    with optimizer, StepDisplay(max_steps) as display:
        logger.info("Joined at step %d as %s", optimizer.global_step, optimizer.peer_id)
        if optimizer.global_step == 0 and run.min_peers > 1:
            logger.info("The first step waits until %d trainers have joined", run.min_peers)
        train(task, model, optimizer, batch_size, hardware, Reporter(optimizer, board, display))
        if (context := optimizer._participant.context).leads:
            keep_final_model(context, model, task, workspace.checkpoints)
    logger.info(
        "The run ended at step %d, with %d samples from here", optimizer.global_step, optimizer.committed_samples
    )
