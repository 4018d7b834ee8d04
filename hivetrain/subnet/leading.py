"""A coordinator's part in a subnet: it admits hotkeys, publishes the run, times the windows and sets weights."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hivetrain.config.subnet import WeightsSettings
from hivetrain.errors import CheckpointError, ConfigError, NetworkError, ProtocolError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.credit import RecentCredit
from hivetrain.protocol.messages import LinkHotkey
from hivetrain.subnet.admission import MetagraphAdmission
from hivetrain.subnet.chain import Chain, ChainError, Subnet, read_subnet
from hivetrain.subnet.commitment import Commitment
from hivetrain.subnet.credit_sources import caught_up
from hivetrain.subnet.publishing import CommitmentPublisher
from hivetrain.subnet.wallet import load_hotkey, not_registered
from hivetrain.subnet.watcher import Watcher
from hivetrain.subnet.weights import WeightSetter
from hivetrain.swarm import Manager

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair

logger = logging.getLogger(__name__)


def owners_hotkey(settings: WeightsSettings) -> "Keypair":
    """Load the hotkey, and refuse one that is not the subnet owner's. A chain that is down is no reason to stop."""
    hotkey = load_hotkey(settings)
    try:
        subnet = read_subnet(settings)
    except ChainError as error:
        logger.warning("Starting without the chain, so no new miner can join yet: %s", error)
        return hotkey
    if (why := _why_not_the_owner(hotkey, subnet, settings)) is not None:
        raise ConfigError(why)
    return hotkey


def _why_not_the_owner(hotkey: "Keypair", subnet: Subnet, settings: WeightsSettings) -> str | None:
    if (own := hotkey.ss58_address) == subnet.owner:
        return None if own in subnet.neurons else str(not_registered(own, settings))
    return (
        f"miners follow only the owner of subnet {settings.netuid} on {settings.network_name}, whose hotkey is "
        f"{subnet.owner} and not {own}; check --netuid, --subtensor.network, --wallet.name and --wallet.hotkey"
    )


@contextlib.contextmanager
def leading_a_subnet(manager: Manager, settings: WeightsSettings, hotkey: "Keypair") -> Iterator[None]:
    """A standby follows the chain too, but acts only while it leads."""
    peer, watcher = manager.peer, Watcher(settings)
    admission = MetagraphAdmission(manager, watcher.read_soon)
    peer.requests[LinkHotkey] = admission.answer
    if (blocks := manager.settings.window_blocks) is not None:
        peer.window_length = functools.partial(watcher.clock.window_left, blocks)
    with contextlib.closing(watcher):
        watcher.start(_Leading(manager, settings, hotkey, admission).follow)
        yield


class _Leading:
    """Runs in the watcher's thread."""

    def __init__(
        self, manager: Manager, settings: WeightsSettings, hotkey: "Keypair", admission: MetagraphAdmission
    ) -> None:
        self._manager, self._peer, self._settings = manager, manager.peer, settings
        self._hotkey, self._admission = hotkey, admission
        peer = self._peer
        self._commitment = Commitment.of(manager.manifest, peer.peer_id, peer.settings, peer.node.contact.addresses)
        self._publisher = CommitmentPublisher(self._commitment, hotkey)
        # Only a founder that has just started may put its run in the place of another.
        self._may_replace = manager.manifest.founder == peer.peer_id
        self._is_replaced = False
        self._credit: RecentCredit | None = None
        self._weights = WeightSetter(self._read_credit, None if settings.dry_run else hotkey)

    async def follow(self, chain: Chain, subnet: Subnet) -> None:
        # This may be another network's subnet of the same number, in which none of the miners is registered.
        if (why := _why_not_the_owner(self._hotkey, subnet, self._settings)) is not None:
            raise ChainError(why)
        # These fail while the run is closing or rolling back, and the next reading makes up for it.
        with contextlib.suppress(NetworkError, CheckpointError, ProtocolError):
            await asyncio.to_thread(self._peer.runtime.run, self._admission.follow(subnet))
            credit, access_list = await self._read_credit(subnet)
            self._peer.subnet_weights = credit.weights(access_list)
        if self._manager.leads and (self._settings.dry_run or await self._publish(chain, subnet)):
            await self._weights.set_if_due(chain, subnet)

    async def _publish(self, chain: Chain, subnet: Subnet) -> bool:
        """Keep this leader's address on the chain. Returns whether the chain names this run."""
        is_named = subnet.run is not None and subnet.run.is_of(self._manager.manifest)
        self._may_replace &= not is_named
        if not (is_named or subnet.run is None or self._may_replace):
            if not self._is_replaced:
                logger.warning("The owner's commitment names another run, so this one gets no new miners or weights")
            self._is_replaced = True
        elif subnet.run != self._commitment:
            await self._publisher.publish(chain, subnet)
        return is_named

    async def _read_credit(self, subnet: Subnet) -> tuple[RecentCredit, AccessList]:
        manager = self._manager
        # Reading many commits would hold up this thread's count of the blocks.
        self._credit = await asyncio.to_thread(caught_up, self._credit, manager.log, manager.settings.credit_steps)
        return self._credit, self._peer.access.access_list
