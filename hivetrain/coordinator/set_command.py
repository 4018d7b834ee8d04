"""`hivetrain set`: signs an order that changes a run's settings, or pauses it."""

import logging
import time
from contextlib import closing

from hivetrain.config.admin import SetArguments
from hivetrain.config.run import RunSettings
from hivetrain.coordinator.admin_client import ask_leader, open_admin_client
from hivetrain.coordinator.folder import RunFolder
from hivetrain.errors import ConfigError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Head
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.orders import Order, OrderAccepted, SubmitOrder
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir

logger = logging.getLogger(__name__)


def run_set(arguments: SetArguments) -> None:
    with open_admin_client(arguments) as admin:
        admin.run.manifest.require_rounds()
        manifest, access_list = admin.run.manifest, admin.read_access_list()
        standing = access_list.order or Order(genesis=manifest.genesis, serial=0)
        order = standing.followed_by(arguments.changes(), time.time())
        # A stopped coordinator may not know what a standby has been told since.
        if not (changes := order.changes_from(standing)) and admin.peer is not None:
            return logger.info("The run is set so already")
        _check(order, manifest)
        signed = admin.founder.sign(order)
        if admin.peer is None:
            _require_ahead(arguments.max_steps, admin.folder)
            admin.update_access_list(access_list, AccessEntries(orders=(signed,)))
            return logger.info(
                "Ordered: %s. It holds from when the coordinator is started again",
                changes or "as this folder has it already",
            )
        first_step = ask_leader(admin.peer, SubmitOrder(order=signed), OrderAccepted).first_step
    if order.paused:
        logger.info("Ordered: %s. The run waits at step %d for `hivetrain set --resume`", changes, first_step - 1)
    else:
        logger.info("Ordered: %s. It holds from step %d", changes, first_step)


def _check(order: Order, manifest: Manifest) -> None:
    RunSettings.parse(order.applied_to(manifest.settings).model_dump(exclude_defaults=True))
    if order.window_seconds is not None and manifest.settings.window_blocks is not None:
        raise ConfigError("this run's windows follow the chain's blocks; restart it with another --window_blocks")
    if order.learning_rate is not None and not manifest.learning_rate:
        raise ConfigError("this run's optimizer has no learning rate to change; leave --learning_rate out")


def _require_ahead(max_steps: int | None, folder: RunFolder) -> None:
    if max_steps is not None and (path := StateDir(folder.state_dir).log_path).exists():
        with closing(CommitLog(Head(step=0, hash=bytes(32)), {}, path)) as log:
            if max_steps <= log.head.step:
                raise ConfigError(f"the run has made {log.head.step} steps; give a later --max_steps")
