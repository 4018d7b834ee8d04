"""A trainer, from joining a run to its last step."""

import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.base import quote
from hivetrain.errors import ConfigError
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.protocol.manifest import FileRef, Manifest
from hivetrain.swarm.peer import Peer
from hivetrain.tasks import Task, load_task
from hivetrain.tasks.job import read_job
from hivetrain.trainer.device import Hardware, pick_hardware
from hivetrain.trainer.display import DownloadDisplay, StepDisplay
from hivetrain.trainer.reporter import Reporter
from hivetrain.trainer.workspace import open_workspace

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
    with ExitStack() as stack:
        workspace = stack.enter_context(open_workspace(arguments.output_dir))
        identity = {"identity_path": arguments.identity_path or workspace.identity}
        peer = stack.enter_context(Peer(arguments.peer_settings().model_copy(update=identity)))
        manifest = peer.find_run(arguments.run_id)
        task = _fetch_task(peer, manifest, workspace.files)
        try:
            _take_part(peer, manifest, task, arguments.batch_size_per_step or task.job.batch_size_per_step, hardware)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{hardware.device} ran out of memory; lower --batch_size_per_step, or choose another --device"
            ) from None


def _take_part(peer: Peer, manifest: Manifest, task: Task, batch_size: int, hardware: Hardware) -> None:
    run = manifest.settings
    model = task.build_model(initial_weights=False)
    torch.nn.Module.to(model, hardware.device)
    inner = task.build_optimizer(model)
    board = peer.open_metrics(run.run_id)
    logger.info("Joining %s: %s parameters, on %s", quote(run.run_id), f"{model.num_parameters():,}", hardware)
    with DownloadDisplay("the model") as download:
        optimizer = CollaborativeOptimizer.from_peer(
            peer,
            inner,
            model=model,
            scheduler=task.build_scheduler(inner, run.max_steps),
            batch_size_per_step=batch_size,
            on_download=download.show,
        )
    with optimizer, StepDisplay(lambda: (peer.run.manifest if peer.run else manifest).settings.max_steps) as display:
        logger.info("Joined at step %d as %s", optimizer.global_step, optimizer.peer_id)
        if optimizer.global_step == 0 and run.min_peers > 1:
            logger.info("The first step waits until %d trainers have joined", run.min_peers)
        train(task, model, optimizer, batch_size, hardware, Reporter(optimizer, board, display))
    logger.info(
        "The run ended at step %d, with %d samples from here", optimizer.global_step, optimizer.committed_samples
    )


def _fetch_task(peer: Peer, manifest: Manifest, folder: Path) -> Task:
    files = {}
    for label in read_job(manifest.job, manifest.files).file_labels:
        files[label] = _place_for(manifest.files[label], folder)
        with DownloadDisplay(f"the {label}", manifest.files[label].size) as download:
            peer.fetch_file(manifest.files[label], files[label], on_progress=download.show)
    return load_task(manifest.job, files)


def _place_for(file: FileRef, folder: Path) -> Path:
    path, free = folder / file.hash, shutil.disk_usage(folder).free
    if file.size > free and not path.exists():
        raise ConfigError(
            f"the run has a file of {file.size / 1e9:.1f} GB and {quote(folder)} has {free / 1e9:.1f} GB free; "
            "make room, or choose another --output_dir"
        )
    return path
