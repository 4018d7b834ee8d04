"""Carries a peer's canvasses, and passes on what its `Succession` makes of them."""

import asyncio
import contextlib
from collections.abc import Callable

from hivetrain.errors import AdmissionError, MismatchError, NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.election import Follow, Poll, StepDown, TakeOver
from hivetrain.protocol.messages import Contact, ElectionStatus
from hivetrain.swarm.requests import ask
from hivetrain.swarm.session import NEW_RUN, Session
from hivetrain.transport.libp2p.node import NobodyListensError
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.transport.stream import RefusedError, Stream

_HURRIED_TICK_SECONDS = 0.05


class ElectionPoller:
    """Runs on the event loop. `progress` gives this peer's turn to lead, its last whole step and its samples."""

    def __init__(self, session: Session, progress: Callable[[], tuple[int | None, int, int]]) -> None:
        self.orders: asyncio.Queue[Follow | TakeOver] = asyncio.Queue()
        # Set while this peer leads.
        self.is_member: Callable[[str], bool] = lambda peer: False
        self.step_down: Callable[[Contact], None] = lambda winner: None
        self._session = session
        self._progress = progress

    def start(self) -> None:
        self._session.peer.requests[ElectionStatus] = self._answer
        self._session.tasks.spawn(self._keep_time())

    def election_status(self) -> ElectionStatus:
        session, election = self._session, self._session.election
        turn, step, samples = self._progress()
        known = [session.peer.peer_id, *([election.leader.peer] if election.leader else [])]
        return ElectionStatus(
            genesis=session.manifest.genesis,
            role=election.role,
            turn=turn,
            term=election.term,
            step=step,
            samples=samples,
            addresses=session.node.contact.addresses,
            leader=election.leader if election.role == "following" else None,
            credentials=session.peer.access.access_list.credentials(known),
        )

    def decide(self) -> None:
        session = self._session
        if session.election.role == "following":
            return
        for action in session.election.decide(self.election_status(), session.runtime.now(), self.is_member):
            match action:
                case Poll(contact):
                    session.tasks.spawn(self._ask(contact))
                case StepDown(winner):
                    self.step_down(winner)
                case _:
                    self.orders.put_nowait(action)

    async def _keep_time(self) -> None:
        while True:
            self.decide()
            hurried = self._session.election.role in ("seeking", "claiming")
            await asyncio.sleep(_HURRIED_TICK_SECONDS if hurried else TICK_SECONDS)

    async def _ask(self, contact: Contact) -> None:
        session = self._session
        answer, refused = None, False
        with contextlib.suppress(NetworkError, ProtocolError, TimeoutError):
            try:
                async with asyncio.timeout(timing.POLL_SECONDS):
                    async with ask(session.node, contact, self.election_status()) as stream:
                        answer, _ = await stream.expect(ElectionStatus)
            except NobodyListensError:
                refused = True
            except RefusedError as error:
                # Otherwise a peer that was shut out while it was away would take the leader for dead.
                is_sure = contact.peer == session.manifest.founder or error.final
                if error.shuts_out and is_sure and session.may_lead(contact.peer):
                    raise AdmissionError(str(error)) from None
        if answer is not None:
            session.peer.access.learn(answer.credentials)
        if answer is not None and answer.genesis != session.manifest.genesis:
            answer, refused = None, True
            others = (contact for contact in session.election.contacts if contact.peer != session.manifest.founder)
            alone = not session.leads and not any(session.may_lead(other.peer) for other in others)
            if contact.peer == session.manifest.founder and alone and self.election_status().turn is None:
                raise MismatchError(NEW_RUN)
        session.election.answered(contact.peer, answer, session.runtime.now(), refused)
        self.decide()

    async def _answer(self, stream: Stream, election_status: ElectionStatus) -> None:
        session = self._session
        stream.send(self.election_status())
        if election_status.genesis == session.manifest.genesis:
            session.election.called(stream.peer, election_status, session.runtime.now())
            self.decide()
