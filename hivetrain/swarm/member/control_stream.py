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
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.member.broadcasts import Broadcasts
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.requests import CONTROL_PROTOCOL
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.transport.stream import FRAME_SECONDS, MAX_LARGE_MESSAGE, Stream

logger = logging.getLogger(__name__)


class DeniedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Follower(Protocol):
    @property
    def step(self) -> int:
        """The step of the last commit that the follower has heard of."""

    def hello(self) -> Hello: ...

    def catch_up(self, message: Message) -> None:
        """Take a message that comes before the welcome."""

    def note_fork(self) -> None:
        """The leader has said that this peer's steps are not the run's."""

    def accept(self, welcome: Welcome) -> None: ...

    def handle(self, message: Message) -> None: ...

    def lost_leader(self) -> None: ...

    def check_wait(self, waited: float) -> None:
        """May raise, if the wait for a leader is hopeless."""


class ControlStream:
    """Runs on the event loop."""

    def __init__(
        self, peer: Peer, run: RunState, link: LeaderLink, election_poller: ElectionPoller, follower: Follower
    ) -> None:
        self._node, self._runtime, self._access = peer.node, peer.runtime, peer.access
        self._peer, self._run, self._link = peer, run, link
        self._election_poller = election_poller
        self._follower = follower
        # When the leader was last heard, and how many bytes its stream had brought by then.
        self._last_heard, self._bytes_heard = 0.0, 0
        self._was_silent = False
        self._greet_again = False
        self._last_notice = ""
        self._last_leader: str | None = None
        self._lost_at = self._runtime.now()
        self._refused_at: float | None = None

    def tick(self, now: float) -> None:
        if (stream := self._link.stream) is None:
            return
        if stream.received != self._bytes_heard:
            # A commit of many megabytes may take longer to arrive than the leader may be silent.
            self._last_heard, self._bytes_heard = now, stream.received
        elif now - self._last_heard > timing.SILENCE_SECONDS:
            self._was_silent = True
            stream.close()

    def greet_again(self) -> None:
        self._greet_again = True
        if self._link.stream is not None:
            self._link.stream.close()

    def seek(self, stepped_down: bool = False, was_silent: bool = False) -> None:
        """Start to look for a leader, after losing one or stepping down."""
        self._lost_at, self._last_leader = self._runtime.now(), self._run.leader.peer
        self._run.election.lost(self._lost_at, stepped_down=stepped_down, was_silent=was_silent)
        self._election_poller.decide()

    async def follow_until_elected(self) -> TakeOver:
        """Follow one leader after another, until it is this peer's turn to lead."""
        while isinstance(order := await self._next_order(), Follow):
            await self._follow(order.leader)
        return order

    async def _next_order(self) -> Follow | TakeOver:
        while True:
            waited = self._runtime.now() - self._lost_at
            self._follower.check_wait(waited)
            time_limit = self._node.settings.leader_timeout if self._last_leader else self._node.settings.join_timeout
            if (
                waited > time_limit
                and self._run.election.role == "seeking"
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
        goodbye = None
        while True:
            if not await self._greet(leader):
                await asyncio.sleep(TICK_SECONDS)
                self._run.election.lost(self._runtime.now())
                return
            assert self._link.stream is not None
            with contextlib.closing(self._link.stream) as stream, contextlib.suppress(NetworkError):
                try:
                    goodbye = None if self._greet_again else await self._listen(leader, stream)
                finally:
                    self._link.stream = None
            step = self._follower.step
            self._follower.lost_leader()
            if goodbye is not None or not self._greet_again:
                break
            self._lost_at = self._runtime.now()
        if goodbye is not None:
            self._on_step_down(goodbye, step)
        elif self._access.admits(self._node.peer_id):
            time_limit = self._node.settings.leader_timeout
            logger.warning("Lost the leader at step %d; waiting up to %.0f s for it or a standby", step, time_limit)
        if self._was_silent:
            # The connection may be dead, and libp2p would go on using it.
            await self._node.hang_up(leader.peer)
        self.seek(goodbye is not None, self._was_silent)

    def _on_step_down(self, goodbye: SteppedDown, step: int) -> None:
        if self._run.is_last(step) and self._follower.step < step:
            raise NetworkError(f"the run ended at step {step} before its last bytes came; use its checkpoint")
        if not goodbye.resumable or self._run.is_last(step):
            why = f" ({printable(goodbye.reason)})" if goodbye.reason else ""
            raise RunClosedError(f"the leader closed the run at step {step}{why}; save the model to keep it")
        logger.info("The leader has stepped down at step %d; waiting for the next", step)
        if goodbye.successor is not None:
            self._run.election.remember([goodbye.successor])

    async def _greet(self, leader: Contact) -> bool:
        try:
            with contextlib.ExitStack() as on_failure:
                stream = await self._node.open(leader, CONTROL_PROTOCOL)
                on_failure.callback(stream.close)
                self._greet_again = False
                stream.send(self._follower.hello())
                welcome = await self._await_welcome(stream)
                if welcome.forked:
                    self._follower.note_fork()
                self._run.adopt(welcome.manifest)
                self._run.earliest_end = welcome.earliest_end
                self._access.update_access_list(AccessEntries(orders=welcome.orders))
                self._run.token_end = welcome.token_end
                on_failure.pop_all()
        except DeniedError as denial:
            self._refused_at = self._refused_at or self._runtime.now()
            # A refusal may last only until the leader notices that this peer's earlier process has gone.
            if denial.refusal.final or self._runtime.now() - self._refused_at > timing.SILENCE_SECONDS + 1:
                raise NetworkError(f"the leader refused this peer: {printable(denial.refusal.reason)}") from None
            return False
        except (NetworkError, TimeoutError):
            return False
        self._note_leader(leader, welcome)
        self._link.stream, self._was_silent, self._refused_at = stream, False, None
        self._last_heard, self._bytes_heard = self._runtime.now(), stream.received
        self._follower.accept(welcome)
        self._run.election.welcomed(welcome.term)
        self._run.share_contacts()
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
        known = self._run.election.term
        if self._last_leader is not None and welcome.term.rollbacks > known.rollbacks:
            logger.warning("The run was rolled back, and is at step %d", welcome.run_step)
        elif self._last_leader not in (None, leader.peer):
            logger.info("%s leads the run now, from step %d", leader.peer, welcome.run_step)
        elif self._last_leader is not None and welcome.term != known:
            logger.info("The leader is back")
        self._last_leader = leader.peer

    async def _listen(self, leader: Contact, stream: Stream) -> SteppedDown:
        with Broadcasts(self._peer, leader, stream, self.handle) as broadcasts:
            while True:
                message, _ = await stream.receive(MAX_LARGE_MESSAGE)
                self._last_heard, self._bytes_heard = self._runtime.now(), stream.received
                if isinstance(message, SteppedDown):
                    return message
                if (due := broadcasts.receive(message)) is not None:
                    self.handle(due)

    def handle(self, message: Message) -> None:
        match message:
            case messages.Heartbeat():
                pass
            case messages.StandbyList():
                self._run.election.set_standby_list(message)
                self._run.share_contacts()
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
        """Merge the leader's access list, and send back what the leader lacks.

        A coordinator sends any entries, such as a ban that was made while the run was stopped. Other members send only
        orders, which the last leader may have told to just some of them.
        """
        access = self._access
        if update.is_whole and self._run.manifest.is_coordinator(self._node.peer_id):
            leaders = self._run.description.access_list_of(update.entries)
            if lacking := leaders.merge(access.access_list.whole()):
                self._link.send(messages.AccessListUpdate(entries=lacking))
        elif update.is_whole:
            access.access_list.forget_rulings()
            for order in set(access.access_list.orders.values()) - set(update.entries.orders):
                self._link.send(SubmitOrder(order=order))
        self._run.earliest_end = update.earliest_end or self._run.earliest_end
        access.update_access_list(update.entries, overrule=True)


class RunClosedError(NetworkError):
    """The leader has ended the run, at its last step or before."""
