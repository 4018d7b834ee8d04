"""What a simulated replica tells its leader. Mirrors `swarm/member`."""

from functools import partial
from typing import TYPE_CHECKING, Any

from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Entry, Update
from hivetrain.protocol.messages import Contact, Hello, Status, SteppedDown, Welcome
from simulator.network import Stream
from simulator.procedures import Procedure, Request
from simulator.replica import Log

if TYPE_CHECKING:
    from simulator.peer import Peer

_DIAL_SECONDS = 10.0
_WELCOME_SECONDS = 18.0
_RETRY_SECONDS = 0.25
_LONGEST_DOWNLOAD_SECONDS = 1.5


class Membership:
    """A commit travels as its `Entry` and an attestation as its `Statement`, since nothing is signed."""

    def __init__(self, peer: "Peer") -> None:
        self.stream: Stream | None = None
        self._peer = peer
        self._instance = peer.world.chance.randbytes(32)
        self._greeting: Stream | None = None
        self._last_heard = 0.0
        # Whole updates that wait for a snapshot.
        self._pending: list[Update] = []

    def hello(self) -> Hello:
        peer = self._peer
        return Hello(
            public_key=b"",
            instance=self._instance,
            head=peer.rounds.member.head if peer.replica.in_sync else None,
            trains=peer.spec.trains,
            addresses=peer.contact.addresses,
            bandwidth=None,
        )

    def tell_leader(self, message: object) -> None:
        if self.stream is not None:
            self.stream.send(message)

    def report(self) -> None:
        if self.stream is None:
            return
        peer, trainer = self._peer, self._peer.trainer
        peer.rounds.upload_if_invited()
        status = Status(
            in_sync=peer.replica.in_sync,
            applied_step=peer.replica.head.step,
            held_step=peer.rounds.member.held_step,
            samples=trainer.waiting_samples,
            base_step=trainer.pending.base_step,
            sealed_round=trainer.sealed_round,
            can_lead=peer.can_lead,
        )
        self.stream.send(status)

    def silence(self, now: float) -> float:
        return now - self._last_heard if self.stream is not None else 0.0

    def greet(self, leader: Contact) -> None:
        peer = self._peer
        peer.world.network.open(peer, leader.peer, _accept, _DIAL_SECONDS, self._opened)

    def _opened(self, stream: Stream | None) -> None:
        if stream is None or stream.closed:
            return self._greeting_failed()
        self._greeting = stream
        stream.on_message, stream.on_close = partial(self._answered, stream), self._greeting_failed
        stream.send(self.hello())
        self._peer.clock.after(
            _WELCOME_SECONDS, self._peer, lambda: stream.fail() if self._greeting is stream else None
        )

    def _greeting_failed(self) -> None:
        peer, self._greeting = self._peer, None
        peer.clock.after(_RETRY_SECONDS, peer, peer.seek)

    def _answered(self, stream: Stream, welcome: Welcome | messages.Refusal, _: None) -> None:
        if not isinstance(welcome, Welcome):
            return stream.fail()
        peer, self._greeting = self._peer, None
        self.attach(stream)
        if welcome.donors:
            peer.world.history.gives_up(peer, stream.other.host.name, welcome)
            peer.lose_sync()
            peer.log, self._pending = Log(welcome.head, welcome.accounts), []
            peer.procedures.start(self._download(welcome))
        peer.log.cut(welcome.head.step)
        peer.rounds.restart(welcome.head)
        peer.trainer.skip_to(welcome.accounts[peer.name][1])
        peer.election.welcomed(welcome.term)
        self.report()

    def attach(self, stream: Stream) -> None:
        self.stream, self._last_heard = stream, self._peer.clock.now
        stream.on_message, stream.on_close = self._handle, self.lose_leader

    def _download(self, welcome: Welcome) -> Procedure:
        peer, replica = self._peer, self._peer.replica
        for donor in welcome.donors:
            yield peer.world.chance.random() * _LONGEST_DOWNLOAD_SECONDS / len(welcome.donors)
            (snapshot,) = yield Request([donor.peer], lambda other: other.replica.snapshot(welcome.head.step))
            # The leader's fingerprint would expose a state from another history.
            if snapshot is not None and snapshot[0] in peer.log and snapshot[0].step <= peer.rounds.member.held_step:
                replica.load(*snapshot)
                replica.in_sync = True
                for update in self._pending:
                    if update.entry.commit.step > replica.head.step:
                        self.deliver(update)
                peer.trainer.wake()
                return self.report()
        self.fall_behind()

    def deliver(self, update: Update) -> None:
        peer = self._peer
        if peer.replica.in_sync:
            peer.apply(update)
        else:
            self._pending.append(update)

    def fall_behind(self) -> None:
        """Ask the same leader for the state afresh."""
        peer = self._peer
        assert peer.election.leader is not None
        peer.note("fell behind")
        self.detach()
        peer.lose_sync()
        self.greet(peer.election.leader)

    def _handle(self, message: Any, _: None) -> None:
        peer, kind = self._peer, type(message)
        self._last_heard = peer.clock.now
        if kind is messages.Plan:
            peer.rounds.planned(message)
        elif kind is Entry:
            if peer.leading is None:
                peer.log.append(message)
            peer.rounds.committed(message)
        elif kind is messages.StandbyList:
            peer.election.set_standby_list(message)
        elif kind is messages.NextRoundFull:
            peer.trainer.held_for = message.step
        elif kind is messages.Abandoned:
            peer.rounds.abandoned()
        elif kind is SteppedDown:
            peer.election.remember([message.successor] if message.successor else [])
            self.lose_leader(stepped_down=True)

    def tick(self, now: float) -> None:
        if self._peer.leading is None and self.silence(now) > timing.SILENCE_SECONDS:
            self.lose_leader(was_silent=True)

    def lose_leader(self, stepped_down: bool = False, was_silent: bool = False) -> None:
        self.detach()
        self._peer.seek(stepped_down, was_silent)

    def detach(self) -> None:
        peer = self._peer
        if self.stream is not None:
            self.stream.close()
        self.stream = None
        peer.procedures.cancel_all()
        peer.rounds.lost_leader()
        peer.log.cut(peer.rounds.member.head.step)
        peer.trainer.sealed_round = 0


def _accept(leader: "Peer", stream: Stream) -> bool:
    return leader.leading is not None and leader.leading.accept(stream)
