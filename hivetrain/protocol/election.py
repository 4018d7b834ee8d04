"""Who leads: finding the leader, taking over from a lost one, and choosing between two after a partition.

Peers learn all of this by *polling*: one sends its `ElectionStatus` to another, and gets that peer's in return.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Term
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.messages import Contact, ElectionStatus, Role, StandbyList

_MAX_CONTACTS = 48
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_FIRST_RIVAL_PAUSE, _LONGEST_RIVAL_PAUSE = 1.0, 15.0


@dataclass(frozen=True)
class Poll:
    """Poll this peer, and call `Election.answered` within `timing.POLL_SECONDS`."""

    contact: Contact


@dataclass(frozen=True)
class Follow:
    """Greet this leader. Then call `Election.welcomed`, or `Election.lost` if that fails."""

    leader: Contact


@dataclass(frozen=True)
class TakeOver:
    """Get the steps that these peers have and this one lacks, and then call `Election.lead`."""

    survivors: tuple[Contact, ...]


@dataclass(frozen=True)
class StepDown:
    """Send the members to this leader, whose history wins, and then call `Election.lost`."""

    winner: Contact


Action = Poll | Follow | TakeOver | StepDown


@dataclass
class _PollState:
    pause: float
    due: float = 0.0
    waiting: bool = False
    tried: bool = False


class Election:
    """The election state machine. Report each event to it, and call `decide` after each and often in between."""

    def __init__(self, me: str, founder: Contact, may_lead: Callable[[str], bool], term: Term) -> None:
        self.role: Role = "seeking"
        self.term = term
        self.leader: Contact | None = None
        self.standby_list = StandbyList()
        self._me = me
        self._founder = founder
        self._may_lead = may_lead
        self._highest_term = term.number
        # The peers to poll, with the most recently heard of last.
        self._contacts: dict[str, Contact] = {}
        self._polls: dict[str, _PollState] = {}
        self._heard: dict[str, tuple[ElectionStatus, float]] = {}
        self._since = 0.0
        self._leader_is_gone = False
        self._leader_was_silent = False
        self._taking_over = False

    @property
    def contacts(self) -> list[Contact]:
        """The other peers that this one could dial."""
        known = {self._founder.peer: self._founder, **self._contacts}
        return [contact for peer, contact in known.items() if peer != self._me]

    def remember(self, contacts: Iterable[Contact]) -> None:
        for contact in contacts:
            if contact.peer == self._founder.peer:
                self._founder = _merged(contact, self._founder)
            elif contact.peer != self._me:
                self._contacts[contact.peer] = _merged(contact, self._contacts.pop(contact.peer, contact))
        while len(self._contacts) > _MAX_CONTACTS:
            del self._contacts[next(iter(self._contacts))]

    def standby_rank(self) -> int | None:
        """This peer's position among the standbys. A peer that was not ready, or has just led, comes after them."""
        order = [contact.peer for contact in (*self.standby_list.standbys, *self.standby_list.others)]
        if self.leader is not None and self.leader.peer == self._me:
            order.append(self._me)
        return order.index(self._me) if self._me in order else None

    def set_standby_list(self, standby_list: StandbyList) -> None:
        self.standby_list = standby_list
        self.remember(
            contact for contact in (*standby_list.others, *standby_list.standbys) if self._may_lead(contact.peer)
        )

    def welcomed(self, term: Term) -> None:
        self.term, self._highest_term = term, max(self._highest_term, term.number)

    def lost(self, now: float, *, stepped_down: bool = False, was_silent: bool = False) -> None:
        """Look for a leader, because the control stream ended, or this peer stepped down or has just started."""
        self._enter("seeking", now)
        self._leader_is_gone, self._leader_was_silent = stepped_down, was_silent

    def answered(self, peer: str, status: ElectionStatus | None, now: float, refused: bool = False) -> None:
        """Record a poll's result. `refused` means that the host refused the connection, so the peer is really gone."""
        if (poll := self._polls.get(peer)) is not None and poll.waiting:
            longest = _LONGEST_RIVAL_PAUSE if self.role == "leading" else _LONGEST_PAUSE
            poll.waiting, poll.tried, poll.due = False, True, now + poll.pause
            poll.pause = min(1.5 * poll.pause, longest)
            if status is not None:
                self.called(peer, status, now)
            elif refused and self.leader is not None and peer == self.leader.peer:
                self._leader_is_gone = True

    def called(self, peer: str, status: ElectionStatus, now: float) -> None:
        if peer in self._heard or len(self._heard) < 2 * MAX_MEMBERS:
            self._heard[peer] = status, now
        if self._may_lead(peer):
            self._highest_term = max(self._highest_term, status.term.number)
            if status.role in ("claiming", "leading"):
                self.remember([Contact(peer=peer, addresses=status.addresses)])
        if status.leader is not None and self._may_lead(status.leader.peer):
            self.remember([status.leader])

    def claim(self, now: float) -> None:
        """Claim the run at once, so that others wait for this peer. The caller calls `lead` without a `TakeOver`."""
        self._enter("claiming", now)
        self._taking_over = True

    def lead(self, own: Contact, rollbacks: int, now: float) -> Term:
        self._enter("leading", now)
        self._highest_term += 1
        self.leader, self.term = own, Term(number=self._highest_term, rollbacks=rollbacks)
        return self.term

    def survivors(self) -> tuple[Contact, ...]:
        """The peers that have been heard since the leader was lost, those with the most steps first."""
        return self.survivors_past(-1)

    def survivors_past(self, step: int) -> tuple[Contact, ...]:
        """The survivors that are ahead of `step`, the furthest first."""
        furthest = sorted(self._heard.items(), key=lambda item: -item[1][0].step)
        return tuple(Contact(peer=peer, addresses=s.addresses) for peer, (s, _) in furthest if s.step > step)

    def decide(
        self, mine: ElectionStatus, now: float, is_member: Callable[[str], bool] = lambda peer: False
    ) -> list[Action]:
        """Return what to do now. `is_member` tells whether a peer follows this one."""
        if self.role == "following":
            return []
        if self.role == "leading":
            rivals = [c for c in self.contacts if self._may_lead(c.peer) and not is_member(c.peer)]
            self._polls = {contact.peer: poll for contact in rivals if (poll := self._polls.get(contact.peer))}
            return self._step_down(mine) or self._ask(rivals, _FIRST_RIVAL_PAUSE, now)
        actions = self._ask(self.contacts, _FIRST_PAUSE, now)
        if self.role == "seeking":
            actions += self._choose(mine, now)
        if self.role == "claiming" and not self._taking_over and self._has_gathered(now):
            self._taking_over = True
            actions.append(TakeOver(self.survivors()))
        return actions

    def _enter(self, role: Role, now: float) -> None:
        self.role, self._since, self._taking_over = role, now, False
        self._polls, self._heard = {}, {}

    def _ask(self, contacts: Iterable[Contact], first_pause: float, now: float) -> list[Action]:
        actions: list[Action] = []
        for contact in contacts:
            poll = self._polls.setdefault(contact.peer, _PollState(first_pause))
            if not poll.waiting and poll.due <= now:
                poll.waiting = True
                actions.append(Poll(contact))
        return actions

    def _merit(self, peer: str, status: ElectionStatus) -> tuple[int, int, bool, int, str]:
        return *_weight(status), peer == self._founder.peer, status.term.number, peer

    def _step_down(self, mine: ElectionStatus) -> list[Action]:
        # A rival's sample count is older than this peer's own, so two leaders never both step down.
        heard, self._heard = self._heard, {}
        rivals = {peer: s for peer, (s, _) in heard.items() if s.role == "leading" and self._may_lead(peer)}
        winner, status = max([(self._me, mine), *rivals.items()], key=lambda item: self._merit(*item))
        return [] if winner == self._me else [StepDown(self._contact_of(winner, status))]

    def _contact_of(self, peer: str, status: ElectionStatus) -> Contact:
        given = Contact(peer=peer, addresses=status.addresses)
        return next((_merged(given, known) for known in self.contacts if known.peer == peer), given)

    def _choose(self, mine: ElectionStatus, now: float) -> list[Action]:
        fresh = now - timing.POLL_SECONDS - _LONGEST_PAUSE
        trusted = {peer: s for peer, (s, at) in self._heard.items() if at >= fresh and self._may_lead(peer)}
        leaders = {peer: s for peer, s in trusted.items() if s.role == "leading"}
        contenders = {
            peer: s
            for peer, s in {**trusted, self._me: mine}.items()
            if s.role == "claiming" or (s.role == "seeking" and s.turn is not None)
        }
        if leaders:
            peer, best = max(leaders.items(), key=lambda item: self._merit(*item))
            contenders = {other: s for other, s in contenders.items() if _weight(s) > _weight(best)}
            # A leader that has fewer steps than this peer may be the losing side of a partition.
            if not contenders and (best.step >= mine.step or self._has_tried_all()):
                self.leader = self._contact_of(peer, best)
                self.remember([self.leader])
                self._enter("following", now)
                return [Follow(self.leader)]
        if self._me in contenders and self._is_first(contenders) and self._may_claim(trusted, now):
            self.role, self._since = "claiming", now
        return []

    def _is_first(self, contenders: dict[str, ElectionStatus]) -> bool:
        """Whether this peer is next to lead. Each peer states its own turn, since their standby lists may differ."""
        if any(status.role == "claiming" for status in contenders.values()):
            return False
        first = min(contenders, key=lambda peer: (-contenders[peer].term.rollbacks, contenders[peer].turn, peer))
        return first == self._me

    def _may_claim(self, trusted: dict[str, ElectionStatus], now: float) -> bool:
        # If a standby still follows a leader that this peer cannot hear, this peer's own link is at fault.
        leaders = {peer for peer, status in trusted.items() if status.role == "leading"}
        if any(status.leader is not None and status.leader.peer not in leaders for status in trusted.values()):
            return False
        cut_off = self.leader is not None and not self._heard and not self._leader_is_gone
        return self._has_tried_all() and not (cut_off and now - self._since < timing.CUT_OFF_SECONDS)

    def _has_tried_all(self) -> bool:
        excused = self.leader.peer if self.leader is not None and self._leader_was_silent else None
        return all(poll.tried or peer == excused for peer, poll in self._polls.items())

    def _has_gathered(self, now: float) -> bool:
        """Whether a new leader has waited long enough for the members to call it. Those in client mode cannot be
        polled.
        """
        former = self.leader.peer if self.leader is not None else None
        present = sum(peer != former and status.role != "following" for peer, (status, _) in self._heard.items())
        return present >= self.standby_list.members - (former != self._me) or now - self._since >= timing.GATHER_SECONDS


def _weight(status: ElectionStatus) -> tuple[int, int]:
    return status.term.rollbacks, status.samples


def _merged(new: Contact, old: Contact) -> Contact:
    """Merge the addresses. The old ones stay, since a peer may not know the address at which others reach it."""
    if set(new.addresses) <= set(old.addresses):
        return old
    addresses = dict.fromkeys((*old.addresses[:1], *new.addresses, *old.addresses))
    return Contact(peer=new.peer, addresses=tuple(addresses)[:32])
