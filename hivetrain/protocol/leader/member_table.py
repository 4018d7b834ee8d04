"""The leader's view of its members: who may contribute, and who reduces what."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from hivetrain.protocol import timing
from hivetrain.protocol.limits import MAX_MEMBERS, MAX_STANDBYS, UNSTATED_BANDWIDTH
from hivetrain.protocol.messages import Contact, Hello, StandbyList, Status

_FIRST_BACKOFF_SECONDS = 15.0
_LONGEST_BACKOFF_SECONDS = 600.0
# A member that has been silent for this long may be gone, so nobody is sent to it for a message.
_QUIET_SECONDS = 3 * timing.HEARTBEAT_SECONDS

# (parts, each peer's bandwidth: 0 for one that cannot reduce, None if unknown) -> each peer's number of parts
Balance = Callable[[int, tuple[float | None, ...]], Sequence[int]]


@dataclass
class Backoff:
    """Keeps a peer that held up a round out of the next ones, for twice as long each time."""

    failures: int = 0
    until: float = 0.0

    def record_failure(self, now: float, first_free: bool = False) -> float:
        if now - self.until > _LONGEST_BACKOFF_SECONDS:
            self.failures = 0
        seconds = min(_LONGEST_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2.0 ** min(self.failures, 10))
        if first_free and not self.failures:
            seconds = 0.0
        self.failures += 1
        self.until = now + seconds
        return seconds


@dataclass
class MemberState:
    contact: Contact
    hello: Hello
    last_heard: float
    last_worked: float
    status: Status | None = None
    # The last round whose plan named this member. Sample counts from before it sealed for that round are spent.
    named_in: int = 0
    # The number of rounds in a row in which the member was much slower to deliver than the others.
    slow_rounds: int = 0
    # The index after the last sample that the member has signed for.
    position: int = 0
    as_contributor: Backoff = field(default_factory=Backoff)
    as_reducer: Backoff = field(default_factory=Backoff)
    # While this lasts, the member gets its own copy of every message, and forwards none.
    in_forwarding: Backoff = field(default_factory=Backoff)

    @property
    def in_sync(self) -> bool:
        return self.status is not None and self.status.in_sync

    @property
    def can_lead(self) -> bool:
        return self.status is not None and self.status.in_sync and self.status.can_lead

    @property
    def unspent_status(self) -> Status | None:
        return self.status if self.status is not None and self.status.sealed_round >= self.named_in else None

    def samples_since(self, oldest_step: int) -> int:
        status = self.unspent_status
        if status is None or not status.in_sync:
            return 0
        return status.samples if status.base_step >= oldest_step else 0


class MemberTable:
    def __init__(self, leader: str, balance: Balance, may_reduce: Callable[[str], bool] = lambda peer: True) -> None:
        self.members: dict[str, MemberState] = {}
        self._leader = leader
        self._balance = balance
        self._may_reduce = may_reduce
        # The state of peers that have left, oldest first, so that rejoining does not clear a back-off.
        self._former: dict[str, MemberState] = {}
        # Each member's sample count, stale or not. The sum is a cheap upper bound that settles most reports.
        self._counts: dict[str, int] = {}
        self._total = 0

    def add(self, peer: str, hello: Hello, now: float) -> None:
        member = self.members[peer] = MemberState(Contact(peer=peer, addresses=hello.addresses), hello, now, now)
        if (former := self._former.pop(peer, None)) is not None:
            member.as_contributor, member.as_reducer = former.as_contributor, former.as_reducer
            member.in_forwarding, member.position = former.in_forwarding, former.position

    def position_of(self, peer: str) -> int:
        """The sample index at which a restarted peer continues. It is ahead of the log if the open round has its
        work.
        """
        return member.position if (member := self.last_state(peer)) else 0

    def last_state(self, peer: str) -> MemberState | None:
        return self.members.get(peer) or self._former.get(peer)

    def remove(self, peer: str) -> MemberState:
        if len(self._former) >= MAX_MEMBERS:
            del self._former[next(iter(self._former))]
        self._total -= self._counts.pop(peer, 0)
        member = self._former[peer] = self.members.pop(peer)
        return member

    def report(self, peer: str, status: Status, now: float) -> None:
        member = self.members[peer]
        member.status, member.last_heard = status, now
        if status.samples:
            member.last_worked = now
        self._set_count(peer, member.samples_since(0))

    def _set_count(self, peer: str, samples: int) -> None:
        self._total += samples - self._counts.get(peer, 0)
        self._counts[peer] = samples

    def forget_samples(self, peer: str) -> None:
        if (status := (member := self.members[peer]).status) is not None:
            member.status = status.model_copy(update={"samples": 0})
            self._set_count(peer, 0)

    def name(self, peers: Iterable[str], round_number: int) -> None:
        for peer in peers:
            self.members[peer].named_in = round_number
            self._set_count(peer, 0)

    def most_waiting(self) -> int:
        """Return a cheap upper bound on the sum of `waiting_samples`."""
        return self._total

    def trainers(self) -> list[MemberState]:
        return [member for member in self.members.values() if member.hello.trains and member.in_sync]

    def standby_list(self, may_lead: Callable[[str], bool]) -> StandbyList:
        """Order the standbys: coordinators first, then trainers. Within each, direct before relayed, then oldest
        first.
        """
        members = [member for peer, member in self.members.items() if peer != self._leader and member.contact.addresses]
        members.sort(key=lambda member: (member.hello.trains, not member.contact.is_direct))
        able = [member.contact for member in members if member.can_lead and may_lead(member.contact.peer)][
            :MAX_STANDBYS
        ]
        # A joiner that may lead is listed at once, or it could take over unknown to the rest.
        members.sort(key=lambda member: not may_lead(member.contact.peer))
        listed = (member.contact for member in members if member.in_sync or may_lead(member.contact.peer))
        others = islice((contact for contact in listed if contact not in able), MAX_STANDBYS)
        return StandbyList(standbys=tuple(able), others=tuple(others), members=len(self.members) - 1)

    def backed_off(self, now: float) -> list[str]:
        """The trainers that a round should not wait for. The list is empty if no other trainer is working."""
        trainers = self.trainers()
        active = [member for member in trainers if member.as_contributor.until <= now]
        if all(now - member.last_worked > timing.SILENCE_SECONDS for member in active):
            return []
        return [member.contact.peer for member in trainers if member.as_contributor.until > now]

    def waiting_samples(self, oldest_step: int, now: float) -> dict[str, int]:
        backed_off = set(self.backed_off(now))
        counts = {member.contact.peer: member.samples_since(oldest_step) for member in self.trainers()}
        return {peer: count for peer, count in counts.items() if count and peer not in backed_off}

    def count_working(self, now: float) -> int:
        """Count the trainers that a round can expect work from."""
        active = (member for member in self.trainers() if member.as_contributor.until <= now)
        return sum(now - member.last_worked <= timing.SILENCE_SECONDS for member in active)

    def deal(self, parts: int, now: float, without: Iterable[str] = ()) -> list[Contact]:
        """A reducer for each of `parts` parts, interleaved so that all reducers start at once."""
        members, bandwidths = self._offers(now, set(without))
        if all(bandwidth == 0.0 for bandwidth in bandwidths):
            return [self.members[self._leader].contact] * parts
        counts = self._balance(parts, bandwidths)
        turns = sorted(((turn + 0.5) / count, index) for index, count in enumerate(counts) for turn in range(count))
        return [members[index].contact for _, index in turns]

    def count_reducers(self, now: float) -> int:
        return max(1, sum(bandwidth != 0.0 for bandwidth in self._offers(now, set())[1]))

    def able_to_forward(self, now: float) -> list[MemberState]:
        """The members that could reduce and were heard just now: the fastest first, and then the longest-serving."""
        offers = zip(*self._offers(now, set()), strict=True)
        able = [each for each, bandwidth in offers if bandwidth != 0.0 and now - each.last_heard <= _QUIET_SECONDS]
        return sorted(able, key=lambda member: -(member.hello.bandwidth or UNSTATED_BANDWIDTH))

    def _offers(self, now: float, excluded: set[str]) -> tuple[list[MemberState], tuple[float | None, ...]]:
        members = [member for member in self.members.values() if member.in_sync]
        # A leader that does not train carries others' traffic only if it offers bandwidth, or nobody else can.
        return members, tuple(
            member.hello.bandwidth
            if member.contact.is_direct
            and (member.hello.trains or member.hello.auxiliary or member.hello.bandwidth)
            and member.as_reducer.until <= now
            and member.contact.peer not in excluded
            and (member.contact.peer == self._leader or self._may_reduce(member.contact.peer))
            else 0.0
            for member in members
        )
