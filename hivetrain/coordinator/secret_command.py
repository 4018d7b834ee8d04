"""`hivetrain secret`."""

import logging

from hivetrain.config.addresses import with_secret
from hivetrain.config.admin import SecretArguments
from hivetrain.coordinator.admin_client import open_admin_client
from hivetrain.coordinator.join_line import join_line
from hivetrain.errors import ConfigError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.keyring import Keyring, SecretChange, first_secret
from hivetrain.transport.libp2p.node import by_reach

logger = logging.getLogger(__name__)

_CHANGED = "The secret is changed. Those who are in the run stay, and the old line admits nobody new"
_CHANGED_IN_THE_FOLDER = (
    "The secret changes when this coordinator next starts. If a standby leads meanwhile, it still admits the old line"
)


def run_secret(arguments: SecretArguments) -> None:
    with open_admin_client(arguments) as admin:
        manifest, access_list = admin.run.manifest, admin.read_access_list()
        if manifest.settings.netuid is not None:
            raise ConfigError("this run is on a subnet, whose miners need no address and no secret")
        if manifest.settings.admission == "open":
            raise ConfigError("this run is open, and has no secret; restart its coordinator without --admission open")
        keyring = Keyring(first_secret(admin.founder, manifest.settings.run_id), access_list.secret_changes)
        if arguments.change:
            assert keyring.newest is not None
            change = SecretChange.after(keyring.newest, manifest.genesis, len(access_list.secret_changes()))
            admin.update_access_list(access_list, entries := AccessEntries(secrets=(admin.founder.sign(change),)))
            access_list.merge(entries)
            logger.info(_CHANGED if admin.peer is not None else _CHANGED_IN_THE_FOLDER)
        leader = admin.run.leaders[0]
        if admin.peer is None or not leader.addresses:
            return logger.info("The coordinator prints the join line when it starts")
        print(join_line(with_secret(f"{by_reach(leader.addresses)[0]}/p2p/{leader.peer}", keyring.newest), manifest))
