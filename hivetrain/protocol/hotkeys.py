"""The part of the access list that says which Bittensor hotkey each peer works for."""

import contextlib
from typing import Annotated

from pydantic import Field

from hivetrain.errors import ProtocolError
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Count, IfAny, PeerId, Record, TaggedRecord, Text

Hotkey = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,50}$")]
Uid = Annotated[int, Field(ge=0, lt=2**16)]
# The bytes of a 4096-bit RSA key, with some to spare.
_LARGEST_KEY = 600


class HotkeyLink(TaggedRecord, tag="HotkeyLink"):
    """A peer signs this, and it holds the hotkey's signature, so neither can claim the other without its consent."""

    genesis: Text
    hotkey: Hotkey
    # Of `link_text`.
    signature: Annotated[bytes, Field(min_length=64, max_length=64)]


def link_text(genesis: str, peer: str) -> bytes:
    return f"hivetrain/HotkeyLink/{genesis}/{peer}".encode()


def open_link(signed: Signed) -> HotkeyLink:
    """Every member keeps every link as it was signed, so one with anything added to it is refused."""
    link = signed.signer.open(HotkeyLink, signed)
    if signed.body != link.to_bytes() or len(signed.key) > _LARGEST_KEY:
        raise ProtocolError("a hotkey's link is larger than it should be")
    return link


class Registration(Record):
    """The leader's word on a hotkey: its one peer, and what the chain says of it."""

    hotkey: Hotkey
    # Between two registrations of one hotkey, the higher serial wins.
    serial: Count
    peer: PeerId
    # The block that `uid` and `objection` were read at.
    block: Count
    # None if the hotkey has lost its place in the subnet.
    uid: Uid | None
    # Why its peer may not take part. Unlike a ban, this ends when the chain says otherwise.
    objection: Annotated[Text, IfAny] = ""


class Hotkeys:
    def __init__(self, genesis: str) -> None:
        self._genesis = genesis
        # By peer. A peer's hotkey never changes, so its credit cannot move to another.
        self.links: dict[str, tuple[Signed, HotkeyLink]] = {}
        self.registrations: dict[str, Registration] = {}
        self._peers: dict[str, tuple[str, ...]] = {}

    def add_link(self, signed: Signed) -> bool:
        with contextlib.suppress(ProtocolError):
            if (peer := signed.signer.peer_id) not in self.links:
                link = open_link(signed)
                if link.genesis == self._genesis:
                    self.links[peer] = signed, link
                    self._peers[link.hotkey] = (*self.peers_of(link.hotkey), peer)
                    return True
        return False

    def add_registration(self, new: Registration) -> bool:
        known = self.registrations.get(new.hotkey)
        # The bytes settle a tie between two leaders in the same way on every peer.
        if known is not None and (new.serial, new.to_bytes()) <= (known.serial, known.to_bytes()):
            return False
        self.registrations[new.hotkey] = new
        return True

    def hotkey_of(self, peer: str) -> str | None:
        return self.links[peer][1].hotkey if peer in self.links else None

    def peers_of(self, hotkey: str | None) -> tuple[str, ...]:
        """Every peer that has worked for the hotkey in this run."""
        return self._peers.get(hotkey or "", ())

    def registration_of(self, peer: str) -> Registration | None:
        return self.registrations.get(self.hotkey_of(peer) or "")

    def uid_of(self, peer: str) -> int | None:
        return registration.uid if (registration := self.registration_of(peer)) else None
