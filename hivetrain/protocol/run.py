"""A run as another peer describes it: its signed manifest, and who may be leading it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hivetrain.errors import ProtocolError
from hivetrain.protocol.access_list import AccessEntries, AccessList
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Contact, Description
from hivetrain.protocol.signing import PublicKey, Signed
from hivetrain.protocol.wire import PROTOCOL_VERSION


@dataclass(frozen=True)
class Run:
    """A run whose manifest has been checked against its founder's key."""

    manifest: Manifest
    signed: Signed
    # The leader first, as far as is known, and then other peers that may lead.
    leaders: tuple[Contact, ...]
    # From the peer that described the run: proofs of invitation, and why it would not admit this peer.
    credentials: AccessEntries = field(default_factory=AccessEntries)
    objection: str = ""
    # Seconds by which this machine's clock is ahead of that peer's.
    clock_offset: float | None = field(default=None, compare=False)

    @classmethod
    def open(cls, signed: Signed, leaders: Sequence[Contact]) -> "Run":
        manifest = signed.signer.open(Manifest, signed)
        if manifest.founder != signed.signer.peer_id:
            raise ProtocolError("the run's manifest is not its founder's")
        allowed = tuple(contact for contact in leaders if manifest.may_lead(contact.peer))
        return cls(manifest, signed, allowed or (Contact(peer=manifest.founder, addresses=()),))

    @property
    def founder(self) -> PublicKey:
        return self.signed.signer

    def access_list_of(self, entries: AccessEntries) -> AccessList:
        access_list = AccessList(self.founder, self.manifest.genesis)
        access_list.merge(entries)
        return access_list

    def description(self, credentials: AccessEntries, objection: str, wall_time: float) -> Description:
        return Description(
            version=PROTOCOL_VERSION,
            manifest=self.signed,
            leaders=self.leaders,
            wall_time=wall_time,
            credentials=credentials,
            objection=objection,
        )
