"""Everything that peers say to each other, by the stream that carries it."""

from typing import Annotated

from pydantic import Field

from hivetrain.protocol.commit import Head
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Addresses, Count, Digest, Message, PartValues, PeerId, Record, Text, Weight


class Contact(Record):
    peer: PeerId
    addresses: Addresses


class Refusal(Message):
    reason: Text


# The control stream, from a member to the leader.


class Hello(Message):
    public_key: Annotated[bytes, Field(max_length=2048)]
    # Tells a peer that reconnects from a second process with a copy of its key.
    instance: Digest
    # None asks for the state afresh.
    head: Head | None
    trains: bool
    # Empty in client mode.
    addresses: Addresses
    bandwidth: Annotated[float, Field(gt=0)] | None


class Status(Message):
    """Sent when any of it changes, and as a heartbeat."""

    in_sync: bool
    applied_step: Count
    # The last step whose bytes the member has.
    held_step: Count
    # Samples that wait to be sealed, the step of the oldest, and the last round that sealed any.
    samples: Count
    base_step: Count
    sealed_round: Count


class Attestation(Message):
    statement: Signed


class Abstention(Message):
    round: Count


class Stocked(Message):
    """This reducer has all its parts of a peer's deposit."""

    round: Count
    peer: PeerId


class Unreachable(Message):
    round: Count
    reducer: PeerId


# The control stream, from the leader to a member.


class Welcome(Message):
    """The commits after `head` follow this message."""

    manifest: Signed
    head: Head
    # Who can give the state. Empty if the member's own is still good.
    donors: tuple[Contact, ...]
    # What the run has from this peer, in the commits up to `run_step`.
    run_step: Count
    next_position: Count
    committed_samples: Count


class Plan(Message):
    """Opens a round. It is sent again, with a higher revision, when a peer drops out."""

    round: Count
    revision: Count
    parent: Head
    contributors: tuple[PeerId, ...]
    # Contributors that nobody should wait for any longer.
    dropped: tuple[PeerId, ...]
    reducers: tuple[Contact, ...]
    part_values: PartValues
    # For each part, an index into `reducers`.
    deal: tuple[Count, ...]
    # Contributors whose parts already lie with the reducers.
    deposited: tuple[PeerId, ...] = ()
    # Peers that may deposit for a later round, each with the round whose deal it must follow.
    invited: tuple[tuple[PeerId, Count], ...] = ()

    def reducer_of(self, part: int) -> str:
        return self.reducers[self.deal[part]].peer

    def parts_of(self, reducer: str) -> list[int]:
        return [part for part in range(len(self.deal)) if self.reducer_of(part) == reducer]


class Enough(Message):
    """The next round is full, so members that overlap should wait for `step` rather than compute more."""

    step: Count


class Committed(Message):
    commit: Signed


class Abandoned(Message):
    round: Count


class Fingerprinted(Message):
    fingerprint: Signed


class Notice(Message):
    text: Text


class Heartbeat(Message):
    pass


class Farewell(Message):
    # Whether the leader keeps the run on disk, and so may come back.
    resumable: bool


# The data stream, which a member opens to a reducer.


class Subscribe(Message):
    """Asks for a round's reduced parts, and tells which plan the contributions after it follow."""

    round: Count
    revision: Count


class Contribution(Message):
    round: Count
    part: Count
    weight: Weight
    deposit: bool = False


class Reduced(Message):
    """Has no payload if every contributor is absent."""

    round: Count
    part: Count
    absent: Annotated[tuple[Count, ...], Field(max_length=4096)]
    # With a reducer's last part: the milliseconds that each contributor took to deliver, or 0 if it was not timed.
    timings: Annotated[tuple[Count, ...], Field(max_length=4096)] = ()


# Request streams: one request, then its answers.


class Describe(Message):
    pass


class Description(Message):
    """Its name and `version` never change, so that any two releases can tell that they differ."""

    version: Count
    founder_key: bytes = b""
    manifest: Signed | None = None
    leader_addresses: Addresses = ()


class GetFile(Message):
    hash: Text


class GetCommits(Message):
    after: Head


class GetParts(Message):
    step: Count
    parts: tuple[Count, ...]


class GetSnapshot(Message):
    min_step: Count


class GetFingerprint(Message):
    min_step: Count


class SnapshotHeader(Message):
    skeleton: str
    # The name, dtype and shape of each tensor whose bytes follow.
    tensors: tuple[tuple[str, str, Annotated[tuple[Count, ...], Field(max_length=16)]], ...]


class Chunk(Message):
    """Carries a payload that answers a request."""


class End(Message):
    pass
