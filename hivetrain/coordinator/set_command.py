"""`hivetrain set`: signs an order that changes a run's settings, or pauses it."""

import logging
import time
from contextlib import closing

from hivetrain.config.organiser import SetArguments
from hivetrain.config.run import RunSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.office import ask_leader, open_office
from hivetrain.errors import ConfigError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.register import Entries
from hivetrain.protocol.steering import Order, Steer, Steered
from hivetrain.swarm.commit_log import CommitLog
from hivetrain.swarm.folder import StateFolder

logger = logging.getLogger(__name__)


def run_set(arguments: SetArguments) -> None:
    with open_office(arguments) as office:
        office.run.manifest.require_rounds()
        manifest, register = office.run.manifest, office.read_register()
        standing = register.order or Order(genesis=manifest.genesis, serial=0)
        order = standing.followed_by(arguments.changes(), time.time())
        # A stopped coordinator may not know what a standby has been told since.
        if not (changes := order.changes_from(standing)) and office.peer is not None:
            return logger.info("The run is set so already")
        _check(order, manifest)
        signed = office.founder.sign(order)
        if office.peer is None:
            _require_ahead(arguments.max_steps, office.folder)
            office.amend(register, Entries(orders=(signed,)))
            return logger.info(
                "Ordered: %s. It holds from when the coordinator is started again",
                changes or "as this folder has it already",
            )
        first_step = ask_leader(office.peer, Steer(order=signed), Steered).first_step
    if order.paused:
        logger.info("Ordered: %s. The run waits at step %d for `hivetrain set --resume`", changes, first_step - 1)
    else:
        logger.info("Ordered: %s. It holds from step %d", changes, first_step)


def _check(order: Order, manifest: Manifest) -> None:
    RunSettings.parse(order.applied_to(manifest.settings).model_dump(exclude_defaults=True))
    if order.learning_rate is not None and not manifest.learning_rate:
        raise ConfigError("this run's optimizer has no learning rate to change; leave --learning_rate out")


def _require_ahead(max_steps: int | None, folder: RunFolder) -> None:
    if max_steps is not None and (path := StateFolder(folder.state_dir).log_path).exists():
        with closing(CommitLog(Head(step=0, hash=bytes(32)), {}, path)) as log:
            if max_steps <= log.head.step:
                raise ConfigError(f"the run has made {log.head.step} steps; give a later --max_steps")
