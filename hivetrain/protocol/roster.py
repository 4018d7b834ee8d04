"""The leader's view of its members: who may contribute, and who reduces what."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from hivetrain.protocol import timing
from hivetrain.protocol.limits import MAX_MEMBERS, MAX_STANDBYS
from hivetrain.protocol.messages import Contact, Hello, Roll, Status

_FIRST_REST_SECONDS = 15.0
_LONGEST_REST_SECONDS = 600.0

# (parts, each peer's bandwidth: 0 for one that cannot reduce, None if unknown) -> each peer's number of parts
Balance = Callable[[int, tuple[float | None, ...]], Sequence[int]]


@dataclass
class Bench:
    """Keeps a peer that held up a round out of the next ones, for twice as long each time."""

    strikes: int = 0
    until: float = 0.0

    def strike(self, now: float, first_free: bool = False) -> float:
        if now - self.until > _LONGEST_REST_SECONDS:
            self.strikes = 0
        rest = min(_LONGEST_REST_SECONDS, _FIRST_REST_SECONDS * 2.0 ** min(self.strikes, 10))
        if first_free and not self.strikes:
            rest = 0.0
        self.strikes += 1
        self.until = now + rest
        return rest


@dataclass
class Seat:
    contact: Contact
    hello: Hello
    last_heard: float
    last_worked: float
    status: Status | None = None
    # Counts from before this round's seal are already spent.
    named_in: int = 0
    # Rounds in a row in which it was much slower to deliver than the others.
    slow_rounds: int = 0
    # The end of the last samples that it has signed for.
    position: int = 0
    as_contributor: Bench = field(default_factory=Bench)
    as_reducer: Bench = field(default_factory=Bench)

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


class Roster:
    def __init__(self, leader: str, balance: Balance, may_reduce: Callable[[str], bool] = lambda peer: True) -> None:
        self.seats: dict[str, Seat] = {}
        self._leader = leader
        self._balance = balance
        self._may_reduce = may_reduce
        # The seats of peers that have left, oldest first, so that coming back does not clear a bench.
        self._former: dict[str, Seat] = {}
        # Each seat's count, fresh or not. Their sum settles most reports without a pass over the seats.
        self._counts: dict[str, int] = {}

    def seat(self, peer: str, hello: Hello, now: float) -> None:
        seat = self.seats[peer] = Seat(Contact(peer=peer, addresses=hello.addresses), hello, now, now)
        if (former := self._former.pop(peer, None)) is not None:
            seat.as_contributor, seat.as_reducer = former.as_contributor, former.as_reducer
            seat.position = former.position

    def position_of(self, peer: str) -> int:
        """Where a restarted peer goes on. The log may not show it yet, if its last work is in the open round."""
        return seat.position if (seat := self.last_seat(peer)) else 0

    def last_seat(self, peer: str) -> Seat | None:
        return self.seats.get(peer) or self._former.get(peer)

    def unseat(self, peer: str) -> Seat:
        if len(self._former) >= MAX_MEMBERS:
            del self._former[next(iter(self._former))]
        self._counts.pop(peer, None)
        seat = self._former[peer] = self.seats.pop(peer)
        return seat

    def report(self, peer: str, status: Status, now: float) -> None:
        seat = self.seats[peer]
        seat.status, seat.last_heard = status, now
        if status.samples:
            seat.last_worked = now
        self._counts[peer] = seat.samples_since(0)

    def forget_samples(self, peer: str) -> None:
        if (status := (seat := self.seats[peer]).status) is not None:
            seat.status, self._counts[peer] = status.model_copy(update={"samples": 0}), 0

    def name(self, peers: Iterable[str], round_number: int) -> None:
        for peer in peers:
            self.seats[peer].named_in, self._counts[peer] = round_number, 0

    def most_waiting(self) -> int:
        """No less than the sum of `waiting_samples`."""
        return sum(self._counts.values())

    def trainers(self) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.hello.trains and seat.in_sync]

    def roll(self, may_lead: Callable[[str], bool]) -> Roll:
        """Coordinators come first, then those that have been here longest, and those behind a relay last."""
        seats = [seat for peer, seat in self.seats.items() if peer != self._leader and seat.contact.addresses]
        seats.sort(key=lambda seat: (seat.hello.trains, not seat.contact.is_direct))
        able = [seat.contact for seat in seats if seat.can_lead and may_lead(seat.contact.peer)][:MAX_STANDBYS]
        # A joiner that may lead is listed at once, or it could take over unknown to the rest.
        seats.sort(key=lambda seat: not may_lead(seat.contact.peer))
        listed = (seat.contact for seat in seats if seat.in_sync or may_lead(seat.contact.peer))
        others = islice((contact for contact in listed if contact not in able), MAX_STANDBYS)
        return Roll(standbys=tuple(able), others=tuple(others), members=len(self.seats) - 1)

    def benched(self, now: float) -> list[str]:
        """The trainers that a round should not wait for. None, if there is nobody else to hold up."""
        trainers = self.trainers()
        playing = [seat for seat in trainers if seat.as_contributor.until <= now]
        if all(now - seat.last_worked > timing.SILENCE_SECONDS for seat in playing):
            return []
        return [seat.contact.peer for seat in trainers if seat.as_contributor.until > now]

    def waiting_samples(self, oldest_step: int, now: float) -> dict[str, int]:
        benched = self.benched(now)
        counts = {seat.contact.peer: seat.samples_since(oldest_step) for seat in self.trainers()}
        return {peer: count for peer, count in counts.items() if count and peer not in benched}

    def count_working(self, now: float) -> int:
        """The trainers that a round can expect work from."""
        playing = (seat for seat in self.trainers() if seat.as_contributor.until <= now)
        return sum(now - seat.last_worked <= timing.SILENCE_SECONDS for seat in playing)

    def deal(self, parts: int, now: float, without: Iterable[str] = ()) -> list[Contact]:
        """A reducer for each of `parts` parts, interleaved so that all reducers start at once."""
        seats, bandwidths = self._offers(now, set(without))
        if all(bandwidth == 0.0 for bandwidth in bandwidths):
            return [self.seats[self._leader].contact] * parts
        counts = self._balance(parts, bandwidths)
        turns = sorted(((turn + 0.5) / count, index) for index, count in enumerate(counts) for turn in range(count))
        return [seats[index].contact for _, index in turns]

    def count_reducers(self, now: float) -> int:
        return max(1, sum(bandwidth != 0.0 for bandwidth in self._offers(now, set())[1]))

    def _offers(self, now: float, excluded: set[str]) -> tuple[list[Seat], tuple[float | None, ...]]:
        seats = [seat for seat in self.seats.values() if seat.in_sync]
        # A leader that does not train carries others' traffic only if it offers bandwidth, or nobody else can.
        return seats, tuple(
            seat.hello.bandwidth
            if seat.contact.is_direct
            and (seat.hello.trains or seat.hello.auxiliary or seat.hello.bandwidth)
            and seat.as_reducer.until <= now
            and seat.contact.peer not in excluded
            and (seat.contact.peer == self._leader or self._may_reduce(seat.contact.peer))
            else 0.0
            for seat in seats
        )
