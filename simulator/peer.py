"""One process of a peer. Drives its `Election`, after `swarm/election/poller.py` and `swarm/roles.py`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Term, Update
from hivetrain.protocol.election import Election, Follow, Poll, StepDown, TakeOver
from hivetrain.protocol.messages import Contact, ElectionStatus, SteppedDown
from simulator.leading import Leading
from simulator.membership import Membership
from simulator.network import Host
from simulator.procedures import Procedure, Procedures
from simulator.replica import FIRST_WEIGHTS, GENESIS, Disk, Log, Replica
from simulator.rounds import Rounds
from simulator.scenario import FOUNDER, PeerSpec
from simulator.takeover import take_over
from simulator.trainer import Trainer

if TYPE_CHECKING:
    from simulator.world import World

TICK_SECONDS = 0.25
_HURRIED_TICK_SECONDS = 0.05
# To save events, ticks are hurried only for this long, and an idle peer ticks only for its heartbeat.
_HURRY_SECONDS = 0.3
_SETTLE_SECONDS = 15.0


def contact_of(name: str, client_mode: bool = False) -> Contact:
    return Contact(peer=name, addresses=() if client_mode else (f"/{name}",))


class Peer(Host):
    def __init__(self, world: "World", spec: PeerSpec, disk: Disk | None = None) -> None:
        super().__init__(spec.name, spec.client_mode)
        self.world, self.clock, self.spec = world, world.clock, spec
        self.contact = contact_of(spec.name, spec.client_mode)
        self.closing = False
        self.leading: Leading | None = None
        self.disk = disk
        self.log = Log(GENESIS, {}) if disk is None else disk.log.copy()
        self.replica = Replica(world.chance.randbytes(32), world.scenario.history)
        self._term_led = Term() if disk is None else disk.term
        if disk is not None:
            self.replica.checkpoints, self.replica.in_sync = disk.checkpoints, True
            self.replica.go_back(world.chance.choice((0, 0, 1, 3)))
        rollbacks = max(self._term_led.rollbacks, self.log.rollbacks_at(self.replica.head.step))
        term = Term(number=self._term_led.number, rollbacks=rollbacks)
        self.election = Election(spec.name, contact_of(FOUNDER), world.scenario.may_lead, term)
        self.election.remember(disk.contacts if disk else ())
        self.procedures = Procedures(self, world.network)
        self.trainer = Trainer(self)
        self.rounds = Rounds(self)
        self.membership = Membership(self)
        self._may_lead = world.scenario.may_lead(self.name) and not spec.client_mode
        self._hurried_until = self._last_beat = 0.0
        self._timer = 0
        world.network.hosts[self.name] = self

    def found(self) -> None:
        self.replica.load(GENESIS, FIRST_WEIGHTS)
        self.replica.in_sync = True
        self.lead(rollbacks=0)

    def join(self, contacts: Iterable[Contact] = ()) -> None:
        self.election.remember(contacts)
        self.rounds.restart(self.replica.head)
        self.seek()

    def note(self, event: str, *details: object) -> None:
        self.world.note(self, event, *details)

    @property
    def can_lead(self) -> bool:
        return self._may_lead and self.replica.in_sync and not self.closing

    def apply(self, update: Update) -> None:
        before = self.replica.head
        self.replica.apply(update)
        self.world.history.applied(self, before, update)
        self.trainer.wake()

    def save(self) -> None:
        if self.spec.has_disk and self.replica.in_sync:
            contacts = [*self.election.standby_list.others, *self.election.contacts]
            self.disk = Disk(self.log.copy(), list(self.replica.checkpoints), self._term_led, contacts)

    def lose_sync(self) -> None:
        self.save()
        self.replica.in_sync = False
        self.trainer.discard()

    def election_status(self) -> ElectionStatus:
        election, in_sync = self.election, self.replica.in_sync
        return ElectionStatus(
            genesis="",
            role=election.role,
            turn=self._turn() if self.can_lead else None,
            term=election.term,
            step=self.rounds.member.held_step if in_sync else 0,
            samples=self.log.ledger.samples if in_sync else 0,
            addresses=self.contact.addresses,
            leader=election.leader if election.role == "following" else None,
        )

    def _turn(self) -> int | None:
        standbys = self.world.scenario.settings.standbys or []
        if self.name == FOUNDER:
            return 0
        place = standbys.index(self.name) if self.name in standbys else self.election.standby_rank()
        return None if place is None else 1 + place

    def seek(self, stepped_down: bool = False, was_silent: bool = False) -> None:
        self.note("seeking")
        self.election.lost(self.clock.now, stepped_down=stepped_down, was_silent=was_silent)
        self._hurry()
        self._decide()

    def _decide(self) -> None:
        if self.election.role == "following":
            return
        mine = self.election_status()
        is_member = self.leading.streams if self.leading is not None else {}
        for action in self.election.decide(mine, self.clock.now, is_member.__contains__):
            match action:
                case Poll(Contact(peer=name)):
                    question, done = partial(_canvass, self.name, self.election_status()), partial(self._answered, name)
                    self.world.network.call(self, name, question, timing.POLL_SECONDS, done)
                case Follow(leader):
                    self.note("following", leader.peer)
                    self.membership.greet(leader)
                case TakeOver():
                    self.note("takeover")
                    self.procedures.start(take_over(self))
                case StepDown(winner):
                    self.note("giving way", winner.peer)
                    self.election.remember([winner])
                    self._step_down(SteppedDown(resumable=True, successor=winner))

    def _answered(self, name: str, election_status: ElectionStatus | None, refused: bool) -> None:
        if self.world.network.trace is not None:
            self.world.network.trace(self, f"asked {name}", "refused" if refused else election_status)
        self.election.answered(name, election_status, self.clock.now, refused)
        self._decide()

    def called(self, name: str, election_status: ElectionStatus) -> ElectionStatus:
        answer = self.election_status()
        self.election.called(name, election_status, self.clock.now)
        self._decide()
        return answer

    def lead(self, rollbacks: int) -> None:
        term = self._term_led = self.election.lead(self.contact, rollbacks, self.clock.now)
        self.note("leading", term)
        self.trainer.skip_to(self.log.ledger.account(self.name)[1])
        self.leading = Leading(self, term)
        self.leading.start()
        self._hurry()

    def _stop_leading(self, goodbye: SteppedDown) -> None:
        assert self.leading is not None
        # Before the farewell, so that no member who then canvasses is told that this peer still leads.
        self.election.claim(self.clock.now)
        self.leading.stop(goodbye)
        self.leading = None
        self.membership.detach()

    def _step_down(self, goodbye: SteppedDown) -> None:
        self._stop_leading(goodbye)
        if self.closing:
            self.world.crash(self)
        else:
            # The members' hanging up is waited for.
            self.clock.after(3 * self.world.network.latency, self, self.seek, True)

    def _settle(self, then: Callable[[], None]) -> Procedure:
        assert self.leading is not None
        leader, deadline = self.leading.leader, self.clock.now + _SETTLE_SECONDS
        leader.paused = True
        while not leader.is_settled and self.clock.now < deadline:
            yield TICK_SECONDS / 2
        then()

    def _hand_over(self) -> None:
        if self.leading is not None and not self.leading.leader.paused:
            self.note("hand-over")
            self.procedures.start(self._settle(partial(self._step_down, SteppedDown(resumable=True))))

    def close(self) -> None:
        self.closing = True
        if self.leading is None:
            self.world.crash(self)
        self._hand_over()

    def roll_back(self, steps: int, seconds: float) -> None:
        self._stop_leading(SteppedDown(resumable=True))
        self.clock.after(seconds, self, self._go_back, steps)

    def _go_back(self, steps: int) -> None:
        undone = self.replica.head
        self.replica.go_back(steps)
        self.log.cut(self.replica.head.step)
        self.trainer.discard()
        self.rounds.restart(self.replica.head)
        self.world.history.rolled_back(undone, self.replica.head, self.election.term.rollbacks + 1)
        self.note("rollback", self.replica.head.step)
        self.lead(self.election.term.rollbacks + 1)

    def _hurry(self) -> None:
        self._hurried_until, self._timer = self.clock.now + _HURRY_SECONDS, self._timer + 1
        self.clock.after(_HURRIED_TICK_SECONDS, self, self._tick, self._timer)

    def _tick(self, timer: int) -> None:
        if timer != self._timer:
            return
        now, membership = self.clock.now, self.membership
        if self.rounds.is_busy:
            self.rounds.tick(now)
        if beats := now - self._last_beat > timing.HEARTBEAT_SECONDS - 1e-6:
            self._last_beat = now
            membership.report()
        if self.leading is not None:
            self.leading.tick(now, beats)
            if self.leading.founder_is_back:
                self._hand_over()
        membership.tick(now)
        self._decide()
        if self.election.role in ("seeking", "claiming"):
            pause = _HURRIED_TICK_SECONDS if now < self._hurried_until else TICK_SECONDS
        elif self.rounds.is_busy or (self.leading is None and membership.silence(now) > timing.SILENCE_SECONDS - 1):
            pause = TICK_SECONDS
        else:
            pause = self._last_beat + timing.HEARTBEAT_SECONDS - now
        self.clock.after(pause, self, self._tick, timer)


def _canvass(caller: str, election_status: ElectionStatus, called: Peer) -> ElectionStatus:
    return called.called(caller, election_status)
