"""Founds a run, resumes it or stands by for it, and follows it to its last step."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from hivetrain.checkpoints.progress import lineage_of
from hivetrain.config.addresses import hiding_secrets, without_secret
from hivetrain.config.arguments import CoordinatorSettings
from hivetrain.coordinator.checkpointer import Checkpointer
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.join_line import join_command, join_line
from hivetrain.coordinator.loop import CoordinatorLoop
from hivetrain.coordinator.model_source import ModelSource
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.reporter import Reporter, report_data
from hivetrain.coordinator.saved_model import TaskModel
from hivetrain.coordinator.scoring import Scoring
from hivetrain.coordinator.startup import Startup
from hivetrain.coordinator.throughput import Throughput
from hivetrain.dashboard import Dashboard
from hivetrain.dashboard.recorder import Source
from hivetrain.devices import SINGLE_THREADED_DEVICES, pick_device
from hivetrain.errors import ConfigError
from hivetrain.subnet.leading import leading_a_subnet, owners_hotkey
from hivetrain.swarm import LeaderGoneError, Manager
from hivetrain.trainer.device import Hardware
from hivetrain.validator.validator import Validator

if TYPE_CHECKING:
    from hivetrain.subnet.wallet import Keypair

logger = logging.getLogger(__name__)


Announce = Callable[[Manager], None]


def lead_run(
    arguments: CoordinatorSettings,
    model_source: ModelSource,
    folder: RunFolder,
    dashboard: Dashboard,
    announce: Announce,
    stop: threading.Event,
) -> None:
    """`announce` is called when others can join. Setting `stop` does what a stop signal does."""
    pick_device(arguments.eval_device, "--eval_device")
    hotkey = None if arguments.netuid is None else owners_hotkey(arguments)
    # The publisher outlives the peer, so that no other peer waits for the final upload.
    with Publisher(arguments, folder.checkpoints_dir, dashboard) as publisher:
        while True:
            try:
                _take_part(arguments, model_source, folder, publisher, dashboard, announce, stop, hotkey)
                break
            except LeaderGoneError as error:
                logger.warning("Going on from what %s holds, because %s", folder.path, error)
                publisher.stop_publishing()
        publisher.push_final_checkpoint()


def _take_part(
    arguments: CoordinatorSettings,
    model_source: ModelSource,
    folder: RunFolder,
    publisher: Publisher,
    dashboard: Dashboard,
    announce: Announce,
    stop: threading.Event,
    hotkey: "Keypair | None",
) -> None:
    with ExitStack() as stack:
        starting = Startup(arguments, model_source, folder, publisher.store, stack)
        manager, saved, downloaded = starting.stand_by() if arguments.standby else starting.found()
        stack.enter_context(closing(manager))
        if hotkey is not None:
            stack.enter_context(leading_a_subnet(manager, arguments, hotkey))
        arguments = arguments.in_rounds_of(manager.settings)
        peer, run_id = manager.peer, manager.settings.run_id
        folder.remember(peer.listen_maddrs)
        publisher.require_own_repository(manager.manifest)
        if arguments.bucket is not None:
            publisher.copy_to_bucket(arguments.bucket, lineage_of(manager.manifest))

        throughput = stack.enter_context(Throughput(peer.open_metrics(run_id), arguments.refresh_period))
        reporter = stack.enter_context(Reporter(folder, run_id, peer.peer_id, arguments, dashboard))
        banned = peer.access.access_list.banned_peers
        checkpointer = Checkpointer(
            saved, publisher, arguments, manager.log, manager.manifest, banned, lambda: manager.is_behind
        )
        scoring = stack.enter_context(closing(Scoring(saved, arguments, reporter, publisher)))
        loop = CoordinatorLoop(manager, saved, checkpointer, scoring, publisher, reporter, throughput)
        validates = manager.manifest.may_validate(peer.peer_id)
        if arguments.eval_device in SINGLE_THREADED_DEVICES and (validates or manager.has_one_thread):
            raise ConfigError(
                f"evaluation has a thread of its own, and cannot share {arguments.eval_device} with a validator "
                "or with the coordinator's model; set eval_device to cpu"
            )
        if validates and isinstance(saved, TaskModel):
            hardware = Hardware(pick_device(arguments.eval_device, "--eval_device"))
            loop.validator = stack.enter_context(closing(Validator(manager, saved.task, saved.model, hardware)))
        report_data(manager.manifest.dataset)
        loop.start(downloaded)
        source = Source(peer.peer_id, manager.log, manager.overview, lambda: manager.leads, lambda: manager.finished)
        command = join_command(hiding_secrets(peer.addresses[0]), manager.manifest, arguments)
        stack.enter_context(dashboard.following(source, command))
        announce(manager)
        loop.run(stop)


def print_join_line(manager: Manager, arguments: CoordinatorSettings) -> None:
    peer, step = manager.peer, manager.replica.step
    if manager.finished:
        logger.info("This run has reached its end; raise --max_steps, --max_tokens or --num_train_epochs to train on")
        return
    if arguments.standby:
        logger.info("Standing by at step %d as %s", step, peer.peer_id)
    elif step:
        logger.info("Resuming at step %d", step)
    if manager.settings.admission == "invite":
        logger.info("This run is by invitation; make each volunteer's TOKEN with `hivetrain invite --name NAME`")
    best, *others = peer.addresses
    if arguments.netuid is not None:
        logger.info("Standbys, named peers and the organiser's commands take --initial_peers %s", best)
    elif others:
        logger.info(
            "Other addresses of this coordinator, which need the same secret: %s", " ".join(map(without_secret, others))
        )
    print(join_line(best, manager.manifest, arguments), flush=True)
