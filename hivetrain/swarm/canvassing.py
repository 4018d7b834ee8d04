"""Carries a peer's canvasses, and passes on what its `Succession` makes of them."""

import asyncio
import contextlib
from collections.abc import Callable

from hivetrain.errors import AdmissionError, MismatchError, NetworkError, ProtocolError
from hivetrain.network.node import NobodyListensError
from hivetrain.network.stream import RefusedError, Stream
from hivetrain.protocol import timing
from hivetrain.protocol.messages import Contact, Standing
from hivetrain.protocol.succession import Ask, Follow, GiveWay, TakeOver
from hivetrain.swarm.requests import ask
from hivetrain.swarm.runtime import TICK_SECONDS
from hivetrain.swarm.session import NEW_RUN, Session

_HURRIED_TICK_SECONDS = 0.05


class Canvassing:
    """Runs on the event loop. `progress` gives this peer's turn to lead, its last whole step and its samples."""

    def __init__(self, session: Session, progress: Callable[[], tuple[int | None, int, int]]) -> None:
        self.orders: asyncio.Queue[Follow | TakeOver] = asyncio.Queue()
        # Set while this peer leads.
        self.seated: Callable[[str], bool] = lambda peer: False
        self.give_way: Callable[[Contact], None] = lambda winner: None
        self._session = session
        self._progress = progress

    def start(self) -> None:
        self._session.peer.requests[Standing] = self._answer
        self._session.tasks.spawn(self._keep_time())

    def standing(self) -> Standing:
        session, succession = self._session, self._session.succession
        turn, step, samples = self._progress()
        known = [session.peer.peer_id, *([succession.leader.peer] if succession.leader else [])]
        return Standing(
            genesis=session.manifest.genesis,
            role=succession.role,
            turn=turn,
            term=succession.term,
            step=step,
            samples=samples,
            addresses=session.node.contact.addresses,
            leader=succession.leader if succession.role == "following" else None,
            credentials=session.peer.gate.register.credentials(known),
        )

    def decide(self) -> None:
        session = self._session
        if session.succession.role == "following":
            return
        for action in session.succession.decide(self.standing(), session.runtime.now(), self.seated):
            match action:
                case Ask(contact):
                    session.tasks.spawn(self._ask(contact))
                case GiveWay(winner):
                    self.give_way(winner)
                case _:
                    self.orders.put_nowait(action)

    async def _keep_time(self) -> None:
        while True:
            self.decide()
            hurried = self._session.succession.role in ("seeking", "claiming")
            await asyncio.sleep(_HURRIED_TICK_SECONDS if hurried else TICK_SECONDS)

    async def _ask(self, contact: Contact) -> None:
        session = self._session
        answer, refused = None, False
        with contextlib.suppress(NetworkError, ProtocolError, TimeoutError):
            try:
                async with asyncio.timeout(timing.CANVASS_SECONDS):
                    async with ask(session.node, contact, self.standing()) as stream:
                        answer, _ = await stream.expect(Standing)
            except NobodyListensError:
                refused = True
            except RefusedError as error:
                # Otherwise a peer that was shut out while it was away would take the leader for dead.
                is_sure = contact.peer == session.manifest.founder or error.final
                if error.shuts_out and is_sure and session.may_lead(contact.peer):
                    raise AdmissionError(str(error)) from None
        if answer is not None:
            session.peer.gate.learn(answer.credentials)
        if answer is not None and answer.genesis != session.manifest.genesis:
            answer, refused = None, True
            others = (contact for contact in session.succession.contacts if contact.peer != session.manifest.founder)
            alone = not session.leads and not any(session.may_lead(other.peer) for other in others)
            if contact.peer == session.manifest.founder and alone and self.standing().turn is None:
                raise MismatchError(NEW_RUN)
        session.succession.answered(contact.peer, answer, session.runtime.now(), refused)
        self.decide()

    async def _answer(self, stream: Stream, standing: Standing) -> None:
        session = self._session
        stream.send(self.standing())
        if standing.genesis == session.manifest.genesis:
            session.succession.called(stream.peer, standing, session.runtime.now())
            self.decide()
