"""The leader's side of `admission: metagraph`: it links hotkeys to peers, and keeps up with the chain."""

import logging
from collections.abc import Callable

from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.hotkeys import HotkeyLink, Registration, open_link
from hivetrain.protocol.messages import NOT_HERE, AccessListUpdate, LinkHotkey, Refusal
from hivetrain.subnet.chain import Subnet
from hivetrain.subnet.wallet import is_signed_by_hotkey
from hivetrain.swarm import Manager
from hivetrain.transport.stream import Stream

logger = logging.getLogger(__name__)

# Every member keeps every link and hears of every change, so a hotkey can make only so many.
_PEERS_A_HOTKEY, _SECONDS_BETWEEN_MOVES = 16, 10.0


class MetagraphAdmission:
    """Runs on the peer's event loop. `read_soon` asks for a new reading of the subnet, and does not wait for it."""

    def __init__(self, manager: Manager, read_soon: Callable[[], None]) -> None:
        self._manager, self._access, self._read_soon = manager, manager.peer.access, read_soon
        self._hotkeys, self._now = self._access.access_list.hotkeys, manager.peer.runtime.now
        self._subnet: Subnet | None = None
        self._may_move_at: dict[str, float] = {}

    async def follow(self, subnet: Subnet) -> None:
        """Put out the peers whose hotkeys no longer qualify, and let back those that do again."""
        self._subnet = subnet
        if self._manager.leads:
            known = self._hotkeys.registrations.values()
            changed = [new for old in known if (new := self._registration(old.hotkey, old.peer)) and new != old]
            for each in changed:
                logger.info("%s: %s", each.peer, each.objection or f"its hotkey {each.hotkey} has uid {each.uid}")
            self._access.update_access_list(AccessEntries(registrations=tuple(changed)))

    def _registration(self, hotkey: str, peer: str) -> Registration | None:
        """By the newest that is known of the hotkey. None if nothing is, because the chain has not answered yet."""
        known, subnet, settings = self._hotkeys.registrations.get(hotkey), self._subnet, self._manager.settings
        if known is not None and (subnet is None or subnet.block < known.block):
            block, uid, objection = known.block, known.uid, known.objection
        elif subnet is None:
            return None
        elif (neuron := subnet.neurons.get(hotkey)) is None:
            block, uid = subnet.block, None
            objection = (
                f"the hotkey {hotkey} is not registered in subnet {settings.netuid}; "
                f"register it with `btcli subnets register --netuid {settings.netuid}`"
            )
        else:
            block, uid = subnet.block, neuron.uid
            objection = (
                f"the hotkey {hotkey} has less than the stake of {settings.min_stake:g} that the run asks for; "
                f"add some with `btcli stake add --netuid {settings.netuid}`"
            ) * (neuron.stake < settings.min_stake)
        if known is not None and (known.peer, known.uid, known.objection) == (peer, uid, objection):
            return known
        serial = known.serial + 1 if known else 0
        return Registration(hotkey=hotkey, serial=serial, peer=peer, block=block, uid=uid, objection=objection)

    async def answer(self, stream: Stream, request: LinkHotkey) -> None:
        if not self._manager.leads:
            return stream.send(NOT_HERE)
        peer, link = stream.peer, open_link(request.link)
        why = self._why_never(link, peer) if request.link.signer.peer_id == peer else "that link is another peer's"
        if why is not None:
            return stream.send(Refusal(reason=why[:2000], final=True))
        known, new = self._hotkeys.registrations.get(link.hotkey), self._registration(link.hotkey, peer)
        if new is None or new.objection:
            # The hotkey may have registered since the last reading, so the peer is to ask again.
            self._read_soon()
            return stream.send(Refusal(reason=new.objection if new else "the run cannot read the chain just now"))
        if known is not None and known.peer != peer:
            if self._now() < self._may_move_at.get(link.hotkey, 0.0):
                return stream.send(Refusal(reason="its hotkey has only just moved to another peer"))
            self._may_move_at[link.hotkey] = self._now() + _SECONDS_BETWEEN_MOVES
        if new != known:
            logger.info("uid %d, with the hotkey %s, has come as %s", new.uid, link.hotkey, peer)
        entries = AccessEntries(links=(request.link,), registrations=(new,))
        self._access.update_access_list(entries)
        stream.send(AccessListUpdate(entries=entries))

    def _why_never(self, link: HotkeyLink, peer: str) -> str | None:
        access_list, hotkey = self._access.access_list, link.hotkey
        if link.genesis != access_list.genesis or not is_signed_by_hotkey(link, peer):
            return "the hotkey has not signed for this peer in this run"
        if (why := access_list.why_barred(peer)) is not None:
            return f"this peer is banned from the run: {why}"
        if (why := access_list.why_hotkey_is_banned(hotkey)) is not None:
            return why
        if (own := self._hotkeys.hotkey_of(peer)) not in (None, hotkey):
            return f"this peer belongs to the hotkey {own}; pass another --output_dir"
        earlier, known = self._hotkeys.peers_of(hotkey), self._hotkeys.registrations.get(hotkey)
        if own is None and len(earlier) >= _PEERS_A_HOTKEY:
            return f"the hotkey has had {len(earlier)} peers in this run; go on with the --output_dir of one of them"
        # By moving to a peer with a cleaner record, a cheat could always stay one check short of a ban.
        is_move = known is not None and known.peer != peer
        if is_move and self._trust(worst := min(earlier, key=self._trust, default=peer)) < self._trust(peer):
            return f"work of the hotkey's peer {worst} was rejected; go on with the --output_dir of that one"
        return None

    def _trust(self, peer: str) -> float:
        return record.trust if (record := self._manager.log.ledger.account(peer).record) else 1.0
