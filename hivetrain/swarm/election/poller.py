"""Asks the standbys who leads, and feeds their answers to the election state machine."""

import asyncio
import contextlib
from collections.abc import Callable

from hivetrain.errors import AdmissionError, MismatchError, NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.election import Follow, Poll, StepDown, TakeOver
from hivetrain.protocol.messages import Contact, ElectionStatus
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import NEW_RUN, RunState
from hivetrain.transport.interface import NobodyListensError
from hivetrain.transport.requests import ask
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.transport.stream import RefusedError, Stream

_HURRIED_TICK_SECONDS = 0.05


class ElectionPoller:
    """Runs on the event loop. `progress` gives this peer's turn to lead, its last whole step and its samples."""

    def __init__(
        self, peer: Peer, run: RunState, link: LeaderLink, progress: Callable[[], tuple[int | None, int, int]]
    ) -> None:
        self._node, self._runtime, self._access = peer.node, peer.runtime, peer.access
        self._peer, self._run, self._tasks = peer, run, run.tasks
        self._link = link
        self.orders: asyncio.Queue[Follow | TakeOver] = asyncio.Queue()
        # A rival leader whose history outranks this one's. It is set only on a leader, which should then step down.
        self.outranked_by: Contact | None = None
        self._progress = progress

    def start(self) -> None:
        self._peer.requests[ElectionStatus] = self._answer
        self._tasks.spawn(self._keep_time())

    def election_status(self) -> ElectionStatus:
        election = self._run.election
        turn, step, samples = self._progress()
        known = [self._node.peer_id, *([election.leader.peer] if election.leader else [])]
        return ElectionStatus(
            genesis=self._run.manifest.genesis,
            role=election.role,
            turn=turn,
            term=election.term,
            step=step,
            samples=samples,
            addresses=self._node.contact.addresses,
            leader=election.leader if election.role == "following" else None,
            credentials=self._access.access_list.credentials(known),
        )

    def decide(self) -> None:
        if self._run.election.role == "following":
            return
        for action in self._run.election.decide(self.election_status(), self._runtime.now(), self._is_member):
            match action:
                case Poll(contact):
                    self._tasks.spawn(self._ask(contact))
                case StepDown(winner):
                    self.outranked_by = winner
                case _:
                    self.orders.put_nowait(action)

    def _is_member(self, peer: str) -> bool:
        return self._link.local is not None and self._link.local.is_member(peer)

    async def _keep_time(self) -> None:
        while True:
            self.decide()
            hurried = self._run.election.role in ("seeking", "claiming")
            await asyncio.sleep(_HURRIED_TICK_SECONDS if hurried else TICK_SECONDS)

    async def _ask(self, contact: Contact) -> None:
        answer, refused = None, False
        with contextlib.suppress(NetworkError, ProtocolError, TimeoutError):
            try:
                async with asyncio.timeout(timing.POLL_SECONDS):
                    async with ask(self._node, contact, self.election_status()) as stream:
                        answer, _ = await stream.expect(ElectionStatus)
            except NobodyListensError:
                refused = True
            except RefusedError as error:
                # Stop here, or a peer that was banned while it was away would conclude that the leader is dead.
                is_sure = contact.peer == self._run.manifest.founder or error.final
                if error.shuts_out and is_sure and self._run.may_lead(contact.peer):
                    raise AdmissionError(str(error)) from None
        if answer is not None:
            self._access.learn(answer.credentials)
        if answer is not None and answer.genesis != self._run.manifest.genesis:
            answer, refused = None, True
            others = (contact for contact in self._run.election.contacts if contact.peer != self._run.manifest.founder)
            alone = not self._run.leads and not any(self._run.may_lead(other.peer) for other in others)
            if contact.peer == self._run.manifest.founder and alone and self.election_status().turn is None:
                raise MismatchError(NEW_RUN)
        self._run.election.answered(contact.peer, answer, self._runtime.now(), refused)
        self.decide()

    async def _answer(self, stream: Stream, election_status: ElectionStatus) -> None:
        stream.send(self.election_status())
        if election_status.genesis == self._run.manifest.genesis:
            self._run.election.called(stream.peer, election_status, self._runtime.now())
            self.decide()
