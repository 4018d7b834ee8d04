"""`hivetrain secret`."""

import logging

from hivetrain.config.addresses import with_secret
from hivetrain.config.organiser import SecretArguments
from hivetrain.coordinator.join_line import join_line
from hivetrain.coordinator.office import open_office
from hivetrain.errors import ConfigError
from hivetrain.network.node import by_reach
from hivetrain.protocol.keyring import Keyring, SecretChange, first_secret
from hivetrain.protocol.register import Entries

logger = logging.getLogger(__name__)

_CHANGED = "The secret is changed. Those who are in the run stay, and the old line admits nobody new"
_CHANGED_IN_THE_FOLDER = (
    "The secret changes when this coordinator next starts. If a standby leads meanwhile, it still admits the old line"
)


def run_secret(arguments: SecretArguments) -> None:
    with open_office(arguments) as office:
        manifest, register = office.run.manifest, office.read_register()
        if manifest.settings.admission == "open":
            raise ConfigError("this run is open, and has no secret; restart its coordinator without --admission open")
        keyring = Keyring(first_secret(office.founder, manifest.settings.run_id))
        keyring.changes = register.secret_changes
        if arguments.change:
            assert keyring.newest is not None
            change = SecretChange.after(keyring.newest, manifest.genesis, len(register.secret_changes()))
            office.amend(register, entries := Entries(secrets=(office.founder.sign(change),)))
            register.merge(entries)
            logger.info(_CHANGED if office.peer is not None else _CHANGED_IN_THE_FOLDER)
        leader = office.run.leaders[0]
        if office.peer is None or not leader.addresses:
            return logger.info("The coordinator prints the join line when it starts")
        print(join_line(with_secret(f"{by_reach(leader.addresses)[0]}/p2p/{leader.peer}", keyring.newest), manifest))
