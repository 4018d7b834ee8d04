"""`hivetrain validator`: follows a run without training, and checks its peers' work."""

import logging
from contextlib import ExitStack, closing

from torch import nn

from hivetrain.config.arguments import ValidatorArguments
from hivetrain.config.base import quote
from hivetrain.devices import pick_device
from hivetrain.display import DownloadDisplay
from hivetrain.errors import ConfigError
from hivetrain.replica.replica import Replica
from hivetrain.swarm import Peer, join_run
from hivetrain.tasks.fetch import FetchedFiles, fetch_task
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.device import pick_hardware
from hivetrain.trainer.workspace import open_workspace
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.validator.validator import Validator

logger = logging.getLogger(__name__)


def run_validator(arguments: ValidatorArguments) -> None:
    hardware = pick_hardware(arguments.hardware_settings())
    replica_device = pick_device(arguments.replica_device, "--replica_device")
    with ExitStack() as stack:
        workspace = stack.enter_context(open_workspace(arguments))
        identity = {"identity_path": arguments.identity_path or workspace.identity}
        peer = stack.enter_context(Peer(arguments.peer_settings().model_copy(update=identity)))
        peer.use_peer_cache(workspace.peer_cache)
        _enter(peer, arguments.run_id)
        files = FetchedFiles(peer, workspace.files, arguments)
        stack.callback(files.cache.close)
        task = fetch_task(peer, files, arguments.task)
        model = nn.Module.to(task.build_model(initial_weights=False), replica_device)
        optimizer = task.build_optimizer(model)
        scheduler = task.build_scheduler(optimizer, lambda: Ends.of(peer.run_settings()))
        replica = Replica(optimizer, task.shared_part(model), scheduler)
        with DownloadDisplay("the model") as download:
            manager = stack.enter_context(closing(join_run(peer, replica, download.show, trains=False)))
        validator = stack.enter_context(closing(Validator(manager, task, model, hardware)))
        run_id = quote(peer.run_settings().run_id)
        logger.info("Validating %s from step %d as %s, on %s", run_id, replica.step, peer.peer_id, hardware)
        while not manager.finished:
            if (commit := manager.apply_next(TICK_SECONDS)) is not None:
                validator.observe(commit)
            manager.resync_if_stale()
        logger.info("The run ended at step %d, with %d contributions checked here", replica.step, validator.checks)


def _enter(peer: Peer, run_id: str | None) -> None:
    manifest = peer.find_run(run_id, enters=False)
    if not manifest.may_validate(peer.peer_id):
        named = ",".join([*(manifest.settings.validators or ()), peer.peer_id])
        raise ConfigError(f"the run does not name this validator; restart its coordinator with --validators {named}")
    peer.find_reach()
