"""Everything that peers say to each other, by the stream that carries it."""

import struct
from typing import Annotated, Literal

from pydantic import Field

from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Head, Term
from hivetrain.protocol.invitations import Claim
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.limits import MAX_STANDBYS
from hivetrain.protocol.manifest import Options
from hivetrain.protocol.signing import Ed25519Signature, Signed
from hivetrain.protocol.wire import (
    Addresses,
    BufferMask,
    Count,
    Digest,
    IfAny,
    Message,
    Name,
    PartValues,
    PeerId,
    Record,
    TaggedRecord,
    Text,
    Weight,
)


class Contact(Record):
    peer: PeerId
    addresses: Addresses

    @property
    def is_direct(self) -> bool:
        """Whether it can be dialled without a relay."""
        return any(not address.endswith("/p2p-circuit") for address in self.addresses)

    def merged(self, other: "Contact") -> "Contact":
        return Contact(peer=self.peer, addresses=tuple(dict.fromkeys((*self.addresses, *other.addresses)))[:32])


Contacts = Annotated[tuple[Contact, ...], Field(max_length=2 * MAX_STANDBYS)]
ObjectName = Annotated[str, Field(pattern=r"^(parts|history|state)/[0-9a-f-]{1,64}$")]
MAX_SPAN = 4 << 20
Indices = Annotated[tuple[Count, ...], Field(max_length=4096)]
SampleSpans = Annotated[tuple[tuple[Count, Count], ...], Field(max_length=8192)]
Role = Literal["following", "seeking", "claiming", "leading"]


class Refusal(Message, tag="Refusal"):
    reason: Text
    # Whether asking again at once is pointless.
    final: bool = False
    # Whether the asker itself is refused, so that any other request would fail too.
    shuts_out: Annotated[bool, IfAny] = False
    # Whether the peer lacks what was asked for, as when it does not lead.
    is_not_here: Annotated[bool, IfAny] = False


NOT_HERE = Refusal(reason="that peer does not have it", is_not_here=True)


class AccessListUpdate(Message, tag="Amendment"):
    """New entries for the access list: from the leader, or to it from a coordinator or the organiser."""

    entries: AccessEntries
    # Whether the entries are the sender's entire list.
    is_whole: bool = False
    # From the leader: the step at which the run ends if an order's `max_steps` had already passed when it arrived.
    earliest_end: Annotated[Count, IfAny] = 0


# The control stream, from a member to the leader.


class Hello(Message, tag="Hello"):
    public_key: Annotated[bytes, Field(max_length=2048)]
    # Distinguishes a peer that reconnects from a second process that has a copy of its key.
    instance: Digest
    # The peer's last commit. None asks for a fresh download of the state.
    head: Head | None
    trains: bool
    # Empty in client mode.
    addresses: Addresses
    bandwidth: Annotated[float, Field(gt=0)] | None
    # An auxiliary peer has no replica. It only reduces and relays.
    auxiliary: bool = False
    # If the peer keeps the whole log: some positions in it, newest first, for finding a commit that both logs share.
    logged: Annotated[tuple[Head, ...], Field(max_length=80)] = ()
    # The public key with which the peer signs each part in a validated run.
    part_key: Digest | None = None
    name: Name = ""


class Speed(Record):
    """How a trainer computes, by its own clock."""

    # The sizes of its usual and smallest micro-batches. Every size that it can make is a multiple of the smallest.
    batch_samples: Annotated[int, Field(gt=0, le=2**30)]
    least_samples: Annotated[int, Field(gt=0, le=2**30)]
    seconds_a_sample: Annotated[float, Field(ge=1e-9, le=1e6)]
    # The number of micro-batches that the trainer has timed.
    batches: Count
    # Whether its loop sets the optimizer's options. If the leader's loop does, it must get work in every step.
    sets_options: Annotated[bool, IfAny] = False


class HeldSamples(Record):
    """The dealt samples that a trainer has. The leader deals again any that are no longer listed."""

    # The serial number of the last `Deal` that the trainer got from this leader.
    serial: Count
    held: SampleSpans
    # How many held samples the trainer has yet to compute, and how many more it asks for.
    unfinished: Count
    wanted: Count
    # The samples that it has given up since its last report, because they gave no usable gradient.
    failed: Annotated[SampleSpans, IfAny] = ()


class Status(Message, tag="Status"):
    """A member's report to the leader. It is sent whenever it changes, and as a heartbeat."""

    in_sync: bool
    applied_step: Count
    # The last step whose bytes the member has.
    held_step: Count
    # Samples that wait to be sealed, the step of the oldest, and the last round that sealed any.
    samples: Count
    base_step: Count
    sealed_round: Count
    # Whether the member is willing to take over as the leader, if the run allows it to.
    can_lead: bool = False
    # The buffers that its micro-batches have changed.
    changed_buffers: Annotated[BufferMask, IfAny] = b""
    # The number of micro-batches in a row whose gradients were not finite.
    failed_batches: Count = 0
    # Only from a trainer that follows quotas: its speed, and whether it is waiting inside `step()`.
    speed: Annotated[Speed | None, IfAny] = None
    is_waiting: Annotated[bool, IfAny] = False
    # The round whose parts the member is still encoding, or 0.
    encoding: Annotated[Count, IfAny] = 0
    holding: Annotated[HeldSamples | None, IfAny] = None


class SignedStatement(Message, tag="Attestation"):
    statement: Signed


class SignedReport(Message, tag="Judged"):
    report: Signed


class NoContribution(Message, tag="Abstention"):
    round: Count


class UploadReceived(Message, tag="Stocked"):
    """Tells the leader that this reducer has all its parts of a peer's async upload."""

    round: Count
    peer: PeerId


class Unreachable(Message, tag="Unreachable"):
    round: Count
    reducer: PeerId


# The control stream, from the leader to a member.


class Rewind(Message, tag="Rewind"):
    """Answers `Hello.logged` with the last commit that both logs share. The later commits follow, then `Welcome`."""

    head: Head
    # Given if the logs share nothing, and `head` is where the leader's starts.
    accounts: Accounts


class Welcome(Message, tag="Welcome"):
    """The leader's answer to `Hello`. The commits after `head` follow this message."""

    manifest: Signed
    term: Term
    head: Head
    # The peers from which the member can download the state. Empty if its own state is still good.
    donors: tuple[Contact, ...]
    # Whether the member's steps are not in the leader's history.
    forked: bool = False
    run_step: Count
    # The accounts as of `head`. A peer that may lead gets everyone's, and any other gets only its own.
    accounts: Accounts
    # The optimizer's options, for a standby that takes over before it has applied a commit.
    groups: tuple[Options, ...]
    # Whether the leader would put the state in its bucket, beside the steps after it.
    has_bucket_snapshot: bool = False
    # The step at which `max_tokens` or `num_train_epochs` ends the run, if the leader knows it yet.
    token_end: Count | None = None
    # The founder's orders, which may have moved the run's end.
    orders: tuple[Signed, ...] = ()
    earliest_end: Count = 0


class StandbyList(Message, tag="Roll"):
    """The peers that a member should poll if the leader is lost."""

    standbys: Contacts = ()
    # Peers that may lead but are not ready, followed by other members that a restarted peer can dial.
    others: Contacts = ()
    # The number of members, not counting the leader. Only the standbys get every change of it.
    members: Count = 0


class Plan(Message, tag="Plan"):
    """Opens a round. It is sent again, with a higher revision, when a peer drops out."""

    round: Count
    revision: Count
    parent: Head
    contributors: tuple[PeerId, ...]
    # Contributors that nobody should wait for any longer.
    dropped: tuple[PeerId, ...]
    reducers: tuple[Contact, ...]
    part_values: PartValues
    # Whether this round covers all values, in a run whose rounds usually cover only a slice each.
    dense: bool = False
    # The buffers whose parts follow those of the update.
    buffers: Annotated[BufferMask, IfAny] = b""
    # Whether this is a flush, which takes all local progress because the run is stopping.
    flush: Annotated[bool, IfAny] = False
    # For each part, an index into `reducers`.
    deal: tuple[Count, ...]
    # Contributors whose parts the reducers already hold, from async uploads.
    uploaded: tuple[PeerId, ...] = ()
    # Peers that may make an async upload, each with the round whose assignment of parts it must follow.
    invited: tuple[tuple[PeerId, Count], ...] = ()
    # In a validated run: each sender's key for signing parts, and the round that each async upload was signed for.
    keys: Annotated[dict[PeerId, Digest], IfAny] = Field(default={})
    signed_for: Annotated[dict[PeerId, Count], IfAny] = Field(default={})
    # The factors that scale down the weights of contributors with a bad track record.
    trust: Annotated[dict[PeerId, Annotated[float, Field(gt=0, le=1)]], IfAny] = Field(default={})

    def reducer_of(self, part: int) -> str:
        return self.reducers[self.deal[part]].peer

    def parts_of(self, reducer: str) -> list[int]:
        """This takes a pass over all parts, so use `parts_by_reducer` to ask about many reducers."""
        indices = {index for index, contact in enumerate(self.reducers) if contact.peer == reducer}
        return [part for part, index in enumerate(self.deal) if index in indices]

    def parts_by_reducer(self) -> dict[str, list[int]]:
        parts: dict[str, list[int]] = {contact.peer: [] for contact in self.reducers}
        for part in range(len(self.deal)):
            parts[self.reducer_of(part)].append(part)
        return parts


class Quota(Message, tag="Quota"):
    """The member may start a micro-batch while it has fewer samples than this. The next plan ends the quota."""

    samples: Count
    # If set, no round waits for the work, and the quota stands until another comes.
    may_be_late: bool = False


class Deal(Message, tag="Deal"):
    """More samples for the trainer to compute, by their indices in the run."""

    serial: Count
    samples: SampleSpans = ()
    # Whether the leader has no more for now, so that the trainer should not wait for a full micro-batch.
    is_short: Annotated[bool, IfAny] = False
    # The range that later deals will probably come from, so that its shards can be fetched in time.
    ahead: tuple[Count, Count] | None = None
    # Whether the leader takes back every earlier sample that is not yet in a statement, computed or not.
    recalls: Annotated[bool, IfAny] = False


class Encoding(Message, tag="Encoding"):
    """These contributors are still encoding their parts, so reducers should go on waiting for them."""

    round: Count
    peers: tuple[PeerId, ...]


class NextRoundFull(Message, tag="Enough"):
    """The next round is full, so members that overlap should wait for `step` rather than compute more."""

    step: Count


class Window(Message, tag="Window"):
    """The next round opens in this many seconds, unless its samples come sooner."""

    seconds: Annotated[float, Field(ge=0, le=1e6)]


class Committed(Message, tag="Committed"):
    commit: Signed


class Broadcast(Message, tag="Broadcast"):
    """An encoded message, which this member is to act on and also to forward to the members that ask for it."""

    body: bytes


class BroadcastNotice(Message, tag="BroadcastNotice"):
    """Stands for a large message, which the member is to get from the forwarder, or failing that from the leader."""

    hash: Digest
    size: Count
    forwarder: Contact


class SlowFetch(Message, tag="SlowFetch"):
    """Tells the leader how long a forwarder took to give this member a message. A quick fetch is not reported."""

    hash: Digest
    milliseconds: Count


class Abandoned(Message, tag="Abandoned"):
    round: Count


class Fingerprinted(Message, tag="Fingerprinted"):
    fingerprint: Signed


class Notice(Message, tag="Notice"):
    text: Text


class Heartbeat(Message, tag="Heartbeat"):
    pass


class SteppedDown(Message, tag="Farewell"):
    # Whether the run goes on, either under a standby or when a leader that keeps it on disk comes back.
    resumable: bool
    # A leader whose history has won over this one's.
    successor: Contact | None = None
    # Why the run has ended, if that is not obvious.
    reason: Text = ""


# The data stream, which a member opens to a reducer.


class Subscribe(Message, tag="Subscribe"):
    """Asks for a round's reduced parts, and tells which plan the contributions after it follow."""

    round: Count
    revision: Count


class Contribution(Message, tag="Contribution"):
    round: Count
    part: Count
    weight: Weight
    async_upload: bool = False
    # The contributor's signature, in a validated run, so that neither it nor its reducer can blame the other.
    signature: Annotated[Ed25519Signature, IfAny] = b""

    def signed_text(self, payload_hash: bytes) -> bytes:
        return b"hivetrain/Contribution/" + struct.pack(">QQd", self.round, self.part, self.weight) + payload_hash


class Reduced(Message, tag="Reduced"):
    """A reducer's mean of one part. It has no payload if every contributor is absent."""

    round: Count
    part: Count
    absent: Indices
    # With a timing reducer's last part: the milliseconds that each contributor took, or 0 if it was not timed.
    timings: Indices = ()
    clipped: Annotated[Indices, IfAny] = ()
    refused: Annotated[Indices, IfAny] = ()


class ObjectRef(Record):
    """A range of bytes in a bucket object, which lies under the sender's own prefix."""

    # The bucket's name, or empty if the store is a plain folder.
    bucket: Annotated[str, Field(max_length=1024)]
    name: ObjectName
    # A presigned or public URL for the object.
    link: Annotated[str, Field(pattern=r"^[!-~]+$", max_length=8192)] | None
    offset: Count
    size: Annotated[int, Field(gt=0, le=MAX_SPAN)]
    hash: Digest


class Stored(Message, tag="Stored"):
    """Points to a payload in a bucket. It is sent in place of `message`, or of a `Chunk` that answers a request."""

    ref: ObjectRef
    message: bytes = b""


class Collected(Message, tag="Collected"):
    """Answers `Stored` on a data stream. If the read failed, the message is to be sent again, with its payload."""

    name: ObjectName
    failed: bool


# Request streams: one request, then its answers.


class Describe(Message, tag="Describe"):
    pass


class Description(Message, tag="Description"):
    """Answers `Describe`. Its tag and `version` field never change, so any two releases can tell that they differ."""

    version: Count
    manifest: Signed | None = None
    # The leader first, as far as this peer knows, and then other peers that may lead.
    leaders: Contacts = ()
    wall_time: float | None = None
    # In a run by invitation: the entries that prove that the leaders and the asker were invited.
    credentials: Annotated[AccessEntries, IfAny] = AccessEntries()
    # Why the asker would not be admitted.
    objection: Annotated[Text, IfAny] = ""


class Enrol(Message, tag="Enrol"):
    """Asks the leader to bind an invitation to the asker. Answered with an `AccessListUpdate`."""

    claim: Claim


class LinkHotkey(Message, tag="LinkHotkey"):
    """Asks a subnet's leader to admit the asker, with its signed `HotkeyLink`. Answered with an `AccessListUpdate`."""

    link: Signed


class Delegation(TaggedRecord, tag="Deputy"):
    """The founder's signed word that another peer speaks for it, since one key cannot run two peers."""

    genesis: Text
    peer: PeerId


class Introduce(Message, tag="Introduce"):
    delegation: Signed


class GetAccessList(Message, tag="GetRegister"):
    """Asks for the access list. Answered with an `AccessListUpdate`."""


class GetAccounts(Message, tag="GetAccounts"):
    pass


class AccountsAt(Message, tag="AccountsAt"):
    step: Count
    accounts: Accounts


class GetTrainers(Message, tag="GetSeats"):
    pass


class Trainers(Message, tag="Seats"):
    # For each of the leader's trainers, whether it is in sync.
    in_sync: dict[PeerId, bool]


class GetInputs(Message, tag="GetInputs"):
    """A validator's request for a reducer's inputs.

    The answer has, for each part, an `Input` from each of `peers`. If `peers` is None, it has every `Input` and then
    the `Reduced`. An `End` closes it.
    """

    round: Count
    parts: Annotated[tuple[Count, ...], Field(max_length=1 << 17)]
    peers: Annotated[tuple[PeerId, ...], Field(max_length=256)] | None = None


class Input(Message, tag="Input"):
    peer: PeerId
    contribution: Contribution


class ElectionStatus(Message, tag="Standing"):
    """A peer's view of the election, which is both the question and the answer of a poll."""

    genesis: Text
    role: Role
    # The peer's place in the order of taking over, or None if it cannot lead.
    turn: Count | None
    term: Term
    # The last step whose bytes the peer has, and the number of samples in its history.
    step: Count
    samples: Count
    addresses: Addresses
    # The leader that the peer follows.
    leader: Contact | None = None
    # Proof that the peer and its leader were invited, for a receiver that was away at the time.
    credentials: Annotated[AccessEntries, IfAny] = AccessEntries()


class DialBack(Message, tag="DialBack"):
    """Asks to be dialled on a new connection, at these addresses and at their ports on the host that it calls from."""

    addresses: Addresses


class Dialled(Message, tag="Dialled"):
    # None if no dial got through.
    address: Annotated[str, Field(pattern=r"^/[!-~]{1,400}$")] | None
    relays: Contacts = ()


class RollbackOrder(TaggedRecord, tag="RollbackOrder"):
    genesis: Text
    step: Count
    # The term that the order is meant for, so that it cannot be used twice.
    term: Term


class RollBack(Message, tag="RollBack"):
    """Asks the leader to roll the run back. Answered with `End` once that is done."""

    order: Signed


class GetFile(Message, tag="GetFile"):
    hash: Text
    offset: Count = 0


class GetBroadcast(Message, tag="GetBroadcast"):
    """Asks for the message that a `BroadcastNotice` stands for. Answered with its bytes, in chunks."""

    hash: Digest


class GetCommits(Message, tag="GetCommits"):
    after: Head


class GetRecentCommits(Message, tag="GetRecentCommits"):
    """Asks a subnet's leader for the commits that the weights follow. Answered with each `Committed`, then `End`."""

    # The last commit that the asker has. If it is one of those, the answer begins with it.
    known: Head | None = None


class GetParts(Message, tag="GetParts"):
    step: Count
    parts: tuple[Count, ...]
    # Whether the answers may be `Stored`.
    as_objects: bool = False


class GetBucketSnapshot(Message, tag="GetArchivedState"):
    """Asks for a snapshot in a bucket. Answered with a `SnapshotHeader`, then a `Stored` for each range of bytes."""


class GetSnapshot(Message, tag="GetSnapshot"):
    min_step: Count
    # The id of a snapshot whose download broke off.
    resume: Digest | None = None
    # Whether the header should list the chunks' hashes, so that mirrors can send some of the chunks.
    with_hashes: bool = False
    # Whether the asker uses this peer only as a mirror of another donor's snapshot, and so will not resume.
    as_mirror: bool = False


class GetChunk(Message, tag="GetChunk"):
    """Follows a `SnapshotHeader` on its stream. Chunks are sent in the order asked, until the joiner sends `End`."""

    index: Count


class GetFingerprint(Message, tag="GetFingerprint"):
    min_step: Count


class SnapshotHeader(Message, tag="SnapshotHeader"):
    id: Digest
    skeleton: str
    # The name, dtype and shape of each tensor whose bytes follow.
    tensors: tuple[tuple[str, str, Annotated[tuple[Count, ...], Field(max_length=16)]], ...]
    # Each chunk's hash, if the joiner asked for them.
    hashes: tuple[Digest, ...] = ()


class Chunk(Message, tag="Chunk"):
    """Carries a payload that answers a request. Sent back without a payload, it acknowledges a snapshot's chunk."""


class End(Message, tag="End"):
    pass
