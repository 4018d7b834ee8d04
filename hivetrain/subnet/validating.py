"""A validator's part in a subnet: it sets weights from the signed log of whichever run the owner has published."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hivetrain.config.arguments import ValidatorArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.errors import MismatchError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.credit import RecentCredit
from hivetrain.subnet.chain import Subnet
from hivetrain.subnet.credit_sources import download_credit
from hivetrain.subnet.joining import at_address_of, published_run, require_netuid
from hivetrain.subnet.watcher import Watcher
from hivetrain.subnet.weights import WeightSetter
from hivetrain.swarm import Peer

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair

_JOIN_SECONDS = 15.0


@contextlib.contextmanager
def setting_weights(arguments: ValidatorArguments, hotkey: "Keypair | None") -> Iterator[None]:
    """Without a hotkey, the weights are only printed."""
    credit: RecentCredit | None = None

    def download(subnet: Subnet) -> tuple[RecentCredit, AccessList]:
        nonlocal credit
        run = published_run(subnet)
        # A new visit each time follows the owner to a new address or a new run.
        visitor = PeerSettings(initial_peers=arguments.initial_peers, client_mode=True, join_timeout=_JOIN_SECONDS)
        with Peer(at_address_of(run, visitor)) as peer:
            if not run.is_of(manifest := peer.find_run(enters=False)):
                raise MismatchError("the run at that address is not the one that the subnet's owner has published")
            require_netuid(manifest, arguments.netuid)
            credit, access_list = download_credit(peer, credit)
        return credit, access_list

    with contextlib.closing(Watcher(arguments)) as watcher:
        watcher.start(WeightSetter(lambda subnet: asyncio.to_thread(download, subnet), hotkey).set_if_due)
        yield
