"""A member's control stream: finding the leader, greeting it, and hearing it until it is lost."""

import asyncio
import contextlib
import logging
from typing import Protocol

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import messages, timing
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.election import Follow, TakeOver
from hivetrain.protocol.flush import Flushed
from hivetrain.protocol.messages import Contact, Hello, Refusal, SteppedDown, Welcome
from hivetrain.protocol.orders import SubmitOrder
from hivetrain.protocol.wire import Message, printable
from hivetrain.swarm.election.poller import ElectionPoller
from hivetrain.swarm.requests import CONTROL_PROTOCOL
from hivetrain.swarm.session import Session
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.transport.stream import FRAME_SECONDS, MAX_LARGE_MESSAGE, Stream

logger = logging.getLogger(__name__)


class DeniedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Follower(Protocol):
    @property
    def step(self) -> int:
        """The last commit that it has heard of."""

    def hello(self) -> Hello: ...

    def catch_up(self, message: Message) -> None:
        """Take a message that comes before the welcome."""

    def accept(self, welcome: Welcome) -> None: ...

    def handle(self, message: Message) -> None: ...

    def lost_leader(self) -> None: ...

    def check_wait(self, waited: float) -> None:
        """May raise, if the wait for a leader is hopeless."""


class ControlStream:
    """Runs on the event loop."""

    def __init__(self, session: Session, election_poller: ElectionPoller, follower: Follower) -> None:
        self.stream: Stream | None = None
        self._session = session
        self._election_poller = election_poller
        self._follower = follower
        self._last_heard = 0.0
        self._was_silent = False
        self._greet_again = False
        self._last_notice = ""
        self._last_leader: str | None = None
        self._lost_at = session.runtime.now()
        self._refused_at: float | None = None

    def send(self, message: Message) -> None:
        if self.stream is not None:
            self.stream.send(message)

    def tick(self, now: float) -> None:
        if self.stream is not None and now - self._last_heard > timing.SILENCE_SECONDS:
            self._was_silent = True
            self.stream.close()

    def greet_again(self) -> None:
        self._greet_again = True
        if self.stream is not None:
            self.stream.close()

    def seek(self, stepped_down: bool = False, was_silent: bool = False) -> None:
        """Start to look for a leader, having had one or been one."""
        session = self._session
        self._lost_at, self._last_leader = session.runtime.now(), session.leader.peer
        session.election.lost(self._lost_at, stepped_down=stepped_down, was_silent=was_silent)
        self._election_poller.decide()

    async def follow_until_called(self) -> TakeOver:
        """Follow one leader after another, until it is this peer's turn."""
        while isinstance(order := await self._next_order(), Follow):
            await self._follow(order.leader)
        return order

    async def _next_order(self) -> Follow | TakeOver:
        session = self._session
        while True:
            waited = session.runtime.now() - self._lost_at
            self._follower.check_wait(waited)
            time_limit = (
                session.peer.settings.leader_timeout if self._last_leader else session.peer.settings.join_timeout
            )
            if (
                waited > time_limit
                and session.election.role == "seeking"
                and self._election_poller.election_status().turn is None
            ):
                raise NetworkError(
                    f"the run's leader has not answered for {waited:.0f} s, and no standby has taken over; "
                    "start this peer again when it is back"
                )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    return await self._election_poller.orders.get()

    async def _follow(self, leader: Contact) -> None:
        session, goodbye = self._session, None
        while True:
            if not await self._greet(leader):
                await asyncio.sleep(TICK_SECONDS)
                session.election.lost(session.runtime.now())
                return
            assert self.stream is not None
            with contextlib.closing(self.stream) as stream, contextlib.suppress(NetworkError):
                try:
                    goodbye = None if self._greet_again else await self._listen(stream)
                finally:
                    self.stream = None
            step = self._follower.step
            self._follower.lost_leader()
            if goodbye is not None or not self._greet_again:
                break
            self._lost_at = session.runtime.now()
        if goodbye is not None:
            self._part(goodbye, step)
        elif session.peer.access.admits(session.peer.peer_id):
            time_limit = session.peer.settings.leader_timeout
            logger.warning("Lost the leader at step %d; waiting up to %.0f s for it or a standby", step, time_limit)
        if self._was_silent:
            # The connection may be dead, and libp2p would go on using it.
            await session.node.hang_up(leader.peer)
        self.seek(goodbye is not None, self._was_silent)

    def _part(self, goodbye: SteppedDown, step: int) -> None:
        if self._session.is_last(step) and self._follower.step < step:
            raise NetworkError(f"the run ended at step {step} before its last bytes came; use its checkpoint")
        if not goodbye.resumable or self._session.is_last(step):
            why = f" ({printable(goodbye.reason)})" if goodbye.reason else ""
            raise RunClosedError(f"the leader closed the run at step {step}{why}; save the model to keep it")
        logger.info("The leader has stepped down at step %d; waiting for the next", step)
        if goodbye.successor is not None:
            self._session.election.remember([goodbye.successor])

    async def _greet(self, leader: Contact) -> bool:
        session = self._session
        try:
            with contextlib.ExitStack() as on_failure:
                stream = await session.node.open(leader, CONTROL_PROTOCOL)
                on_failure.callback(stream.close)
                self._greet_again = False
                stream.send(self._follower.hello())
                welcome = await self._await_welcome(stream)
                if welcome.forked:
                    session.note_fork()
                session.adopt(welcome.manifest)
                session.earliest_end = welcome.earliest_end
                session.peer.access.update_access_list(AccessEntries(orders=welcome.orders))
                session.token_end = welcome.token_end
                on_failure.pop_all()
        except DeniedError as denial:
            self._refused_at = self._refused_at or session.runtime.now()
            # A refusal may last only until the leader notices that this peer's earlier process has gone.
            if denial.refusal.final or session.runtime.now() - self._refused_at > timing.SILENCE_SECONDS + 1:
                raise NetworkError(f"the leader refused this peer: {printable(denial.refusal.reason)}") from None
            return False
        except (NetworkError, TimeoutError):
            return False
        self._note_leader(leader, welcome)
        self.stream, self._last_heard, self._was_silent, self._refused_at = stream, session.runtime.now(), False, None
        self._follower.accept(welcome)
        session.election.welcomed(welcome.term)
        session.share_contacts()
        return True

    async def _await_welcome(self, stream: Stream) -> Welcome:
        while True:
            async with asyncio.timeout(FRAME_SECONDS):
                message, _ = await stream.receive(MAX_LARGE_MESSAGE)
            if isinstance(message, Welcome):
                return message
            if isinstance(message, Refusal):
                raise DeniedError(message)
            self._follower.catch_up(message)

    def _note_leader(self, leader: Contact, welcome: Welcome) -> None:
        known = self._session.election.term
        if self._last_leader is not None and welcome.term.rollbacks > known.rollbacks:
            logger.warning("The run was rolled back, and is at step %d", welcome.run_step)
        elif self._last_leader not in (None, leader.peer):
            logger.info("%s leads the run now, from step %d", leader.peer, welcome.run_step)
        elif self._last_leader is not None and welcome.term != known:
            logger.info("The leader is back")
        self._last_leader = leader.peer

    async def _listen(self, stream: Stream) -> SteppedDown:
        while True:
            message, _ = await stream.receive(MAX_LARGE_MESSAGE)
            self._last_heard = self._session.runtime.now()
            if isinstance(message, SteppedDown):
                return message
            self.handle(message)

    def handle(self, message: Message) -> None:
        match message:
            case messages.Heartbeat():
                pass
            case messages.StandbyList():
                self._session.election.set_standby_list(message)
                self._session.share_contacts()
            case messages.AccessListUpdate():
                self._update_access_list(message)
            case messages.Notice(text=text):
                level = logging.DEBUG if text == self._last_notice else logging.WARNING
                logger.log(level, "The leader says: %s", printable(text))
                self._last_notice = text
            case (
                messages.Plan()
                | messages.Committed()
                | messages.NextRoundFull()
                | messages.Abandoned()
                | messages.Deal()
            ):
                self._follower.handle(message)
            case messages.Fingerprinted() | messages.Window() | messages.Quota() | messages.Encoding() | Flushed():
                self._follower.handle(message)
            case _:
                raise ProtocolError(f"the leader sent {type(message).__name__}, which a member does not expect")

    def _update_access_list(self, update: messages.AccessListUpdate) -> None:
        """A coordinator passes on what the leader lacks, such as a ban that was made while it was stopped.

        So does any member with an order, which the last leader may have told to only some of them.
        """
        session, access = self._session, self._session.peer.access
        if update.is_whole and session.manifest.is_coordinator(session.peer.peer_id):
            leaders = session.run.access_list_of(update.entries)
            if lacking := leaders.merge(access.access_list.whole()):
                self.send(messages.AccessListUpdate(entries=lacking))
        elif update.is_whole:
            access.access_list.forget_rulings()
            for order in set(access.access_list.orders.values()) - set(update.entries.orders):
                self.send(SubmitOrder(order=order))
        session.earliest_end = update.earliest_end or session.earliest_end
        access.update_access_list(update.entries, overrule=True)


class RunClosedError(NetworkError):
    """The leader has ended the run, at its last step or before."""
