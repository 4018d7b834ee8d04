"""`hivetrain set`: signs an order that changes a run's settings, or pauses it."""

import logging
import time

from hivetrain.config.organiser import SetArguments
from hivetrain.config.run import RunSettings
from hivetrain.coordinator.office import ask_leader, open_office
from hivetrain.errors import ConfigError
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.register import Entries
from hivetrain.protocol.steering import Order, Steer, Steered

logger = logging.getLogger(__name__)


def run_set(arguments: SetArguments) -> None:
    with open_office(arguments) as office:
        manifest, register = office.run.manifest, office.read_register()
        standing = register.order or Order(genesis=manifest.genesis, serial=0)
        order = standing.followed_by(arguments.changes(), time.time())
        if not (changes := order.changes_from(standing)):
            return logger.info("The run is set so already")
        _check(order, manifest)
        signed = office.founder.sign(order)
        if office.peer is None:
            office.amend(register, Entries(orders=(signed,)))
            return logger.info("Set %s, from when the coordinator is started again", changes)
        first_step = ask_leader(office.peer, Steer(order=signed), Steered).first_step
    if order.paused:
        logger.info("Set %s. The run waits at step %d for `hivetrain set --resume`", changes, first_step - 1)
    else:
        logger.info("Set %s, from step %d", changes, first_step)


def _check(order: Order, manifest: Manifest) -> None:
    RunSettings.parse(order.applied_to(manifest.settings).model_dump(exclude_defaults=True))
    if order.learning_rate is not None and not manifest.learning_rate:
        raise ConfigError("this run's optimizer has no learning rate to change; leave --learning_rate out")
