"""`hivetrain validator`: follows a run without training, and checks its peers' work. In a subnet, it sets weights."""

import logging
import threading
import time
from contextlib import ExitStack, closing, suppress

from torch import nn

from hivetrain.config.arguments import ValidatorArguments
from hivetrain.config.base import quote
from hivetrain.config.peer import PeerSettings
from hivetrain.devices import pick_device
from hivetrain.display import DownloadDisplay
from hivetrain.errors import ConfigError, MismatchError, NetworkError, ProtocolError, SyncError
from hivetrain.replica.replica import Replica
from hivetrain.subnet.chain import read_subnet
from hivetrain.subnet.joining import find_on_chain, published_run, require_netuid
from hivetrain.subnet.validating import setting_weights
from hivetrain.subnet.wallet import load_hotkey
from hivetrain.swarm import Peer, join_run
from hivetrain.tasks.fetch import FetchedFiles, fetch_task
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.device import pick_hardware
from hivetrain.trainer.workspace import Workspace, open_workspace
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.validator.validator import Validator

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_RUNS = 60.0


def run_validator(arguments: ValidatorArguments) -> None:
    with ExitStack() as stack:
        if arguments.netuid is None:
            workspace = stack.enter_context(open_workspace(arguments))
            peer = stack.enter_context(_open_peer(arguments, arguments.peer_settings(), workspace))
            if not peer.find_run(arguments.run_id, enters=False).may_validate(peer.peer_id):
                raise ConfigError(f"the run does not name this validator; {_how_to_be_named(peer)}")
            return _check_work(arguments, peer, workspace)
        if arguments.dry_run:
            published_run(read_subnet(arguments))
            stack.enter_context(setting_weights(arguments, None))
        else:
            hotkey, workspace = load_hotkey(arguments), stack.enter_context(open_workspace(arguments))
            settings = find_on_chain(arguments, hotkey, workspace.commitment)
            stack.enter_context(setting_weights(arguments, hotkey))
            while _check_work_if_named(arguments, settings, workspace):
                time.sleep(_SECONDS_BETWEEN_RUNS)
                with suppress(ConfigError, NetworkError):
                    settings = find_on_chain(arguments, hotkey, workspace.commitment)
        # The weights are set in the background, for this run and for the owner's later ones.
        threading.Event().wait()


def _check_work_if_named(arguments: ValidatorArguments, settings: PeerSettings, workspace: Workspace) -> bool:
    """Returns False if the run does not name this validator, and True once the run has ended or is lost."""
    with _open_peer(arguments, settings, workspace) as peer:
        try:
            require_netuid(manifest := peer.find_run(arguments.run_id, enters=False), arguments.netuid)
            if not manifest.may_validate(peer.peer_id):
                logger.info("Setting weights from the run's log. To check work here too, %s", _how_to_be_named(peer))
                return False
            _check_work(arguments, peer, workspace)
        except (MismatchError, NetworkError, ProtocolError, SyncError) as error:
            logger.warning("Cannot follow the run, and will look for it again: %s", error)
    return True


def _open_peer(arguments: ValidatorArguments, settings: PeerSettings, workspace: Workspace) -> Peer:
    peer = Peer(settings.model_copy(update={"identity_path": arguments.identity_path or workspace.identity}))
    peer.use_peer_cache(workspace.peer_cache)
    return peer


def _how_to_be_named(peer: Peer) -> str:
    named = ",".join([*(peer.run_settings().validators or ()), peer.peer_id])
    return f"restart its coordinator with --validators {named}"


def _check_work(arguments: ValidatorArguments, peer: Peer, workspace: Workspace) -> None:
    hardware = pick_hardware(arguments.hardware_settings())
    replica_device = pick_device(arguments.replica_device, "--replica_device")
    peer.find_reach()
    with ExitStack() as stack:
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
