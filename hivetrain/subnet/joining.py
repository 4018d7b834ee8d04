"""How a miner or a validator finds a subnet's run, and how a miner gets in."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hivetrain.config.arguments import JoinerArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.durable import replace_text
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.protocol.hotkeys import HotkeyLink, link_text
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import LinkHotkey
from hivetrain.subnet.chain import ChainError, Subnet, read_subnet
from hivetrain.subnet.commitment import Commitment
from hivetrain.subnet.publishing import CommitmentPublisher
from hivetrain.subnet.wallet import not_registered
from hivetrain.subnet.watcher import Watcher
from hivetrain.swarm import Peer, ask_to_be_admitted

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair

logger = logging.getLogger(__name__)


def find_on_chain(arguments: JoinerArguments, hotkey: "Keypair", kept: Path) -> PeerSettings:
    """Return the peer's settings with the run's address, having checked that the hotkey is registered.

    The owner's commitment is stored in `kept`, so that the peer can come back while the chain is down.
    """
    settings = arguments.peer_settings()
    try:
        subnet = read_subnet(arguments)
    except ChainError as error:
        run = Commitment.read(kept.read_text(errors="replace")) if kept.exists() else None
        if run is None and settings.initial_peers is None:
            raise
        logger.warning("Going on without the chain: %s", error)
        return at_address_of(run, settings)
    if subnet.run is not None:
        replace_text(kept, subnet.run.text)
    return settings_from(subnet, arguments, hotkey)


def settings_from(subnet: Subnet, arguments: JoinerArguments, hotkey: "Keypair") -> PeerSettings:
    if hotkey.ss58_address not in subnet.neurons:
        raise not_registered(hotkey.ss58_address, arguments)
    return at_address_of(subnet.run if arguments.initial_peers else published_run(subnet), arguments.peer_settings())


def published_run(subnet: Subnet) -> Commitment:
    if subnet.run is None:
        raise ConfigError(
            "the subnet's owner has published no run that this hivetrain can read; "
            "check --netuid and --subtensor.network, or ask the owner"
        )
    return subnet.run


def at_address_of(run: Commitment | None, settings: PeerSettings) -> PeerSettings:
    """What the user has given wins over the commitment."""
    if run is None:
        return settings
    found = {"initial_peers": settings.initial_peers or run.initial_peers, "founder": settings.founder or run.founder}
    return settings.model_copy(update=found)


def require_netuid(manifest: Manifest, netuid: int | None) -> None:
    if (theirs := manifest.settings.netuid) != netuid:
        where = "on no subnet; leave --netuid out" if theirs is None else f"on subnet {theirs}; pass --netuid {theirs}"
        raise MismatchError(f"the run at that address is {where}")


@contextlib.contextmanager
def mining(peer: Peer, arguments: JoinerArguments, hotkey: "Keypair") -> Iterator[None]:
    """Find the run and enter it under the hotkey. The peer's commitment is published in the background."""
    manifest = peer.find_run(arguments.run_id, enters=False)
    require_netuid(manifest, arguments.netuid)
    link_hotkey(peer, hotkey)
    uid = peer.access.access_list.hotkeys.uid_of(peer.peer_id)
    logger.info("Mining in subnet %s as uid %s, with the hotkey %s", arguments.netuid, uid, hotkey.ss58_address)
    with contextlib.closing(Watcher(arguments)) as watcher:
        watcher.start(CommitmentPublisher(Commitment.of(manifest, peer.peer_id, peer.settings), hotkey).publish)
        yield


def link_hotkey(peer: Peer, hotkey: "Keypair") -> None:
    """Make `peer` the hotkey's one peer in the run that it has found. An earlier one is put out."""
    run = peer.run
    assert run is not None
    signature = bytes(hotkey.sign(link_text(run.manifest.genesis, peer.peer_id)))
    link = HotkeyLink(genesis=run.manifest.genesis, hotkey=hotkey.ss58_address, signature=signature)
    request = LinkHotkey(link=peer.node.identity.sign(link))
    peer.runtime.run(ask_to_be_admitted(peer.node, peer.access, run, request))
