"""A peer with no model, which lends the run its bandwidth: it reduces, and relays for peers behind NAT."""

import asyncio
import secrets

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Entry, Term
from hivetrain.protocol.messages import Hello, Status, Welcome
from hivetrain.protocol.wire import Message
from hivetrain.swarm.canvassing import Canvassing
from hivetrain.swarm.following import Following, RunClosedError
from hivetrain.swarm.peer import Peer
from hivetrain.swarm.reducing import Reducing
from hivetrain.swarm.runtime import TICK_SECONDS
from hivetrain.swarm.session import Session


class Auxiliary:
    """Serves the run that `peer.find_run()` found."""

    def __init__(self, peer: Peer) -> None:
        assert peer.run is not None
        self.step = 0
        self.parts_reduced = 0
        self._error: BaseException | None = None
        self._session = session = Session(peer, peer.run, Term(), self._fail)
        self._canvassing = Canvassing(session, lambda: (None, 0, 0))
        self._following = Following(session, self._canvassing, self)
        self._reducing = Reducing(session, self._count_part, self._following.send)
        self._instance = secrets.token_bytes(32)

    def run(self, seconds: float | None = None) -> bool:
        """Tells whether the run reached its last step in that time."""
        try:
            self._session.runtime.run(asyncio.wait_for(self._run(), seconds))
        except TimeoutError:
            return False
        except RunClosedError:
            if not self._session.is_last(self.step):
                raise
        return True

    async def _run(self) -> None:
        session, last_report = self._session, 0.0
        self._reducing.start()
        self._canvassing.start()
        session.tasks.spawn(self._following.follow_until_called())
        try:
            while self._error is None:
                if session.node.death.done():
                    raise NetworkError(session.node.death.result())
                now = session.runtime.now()
                self._reducing.tick(now)
                self._following.tick(now)
                if now - last_report >= timing.HEARTBEAT_SECONDS or session.is_last(self.step):
                    last_report = now
                    self._report()
                await asyncio.sleep(TICK_SECONDS)
            raise self._error
        finally:
            session.peer.leave_run()
            await session.courier.close()
            await session.tasks.cancel()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error

    def _count_part(self, *_: object) -> None:
        self.parts_reduced += 1

    def _report(self) -> None:
        step = self.step
        self._following.send(
            Status(in_sync=True, applied_step=step, held_step=step, samples=0, base_step=step, sealed_round=0)
        )

    def hello(self) -> Hello:
        node = self._session.node
        return Hello(
            public_key=node.identity.public.der,
            instance=self._instance,
            head=None,
            trains=False,
            addresses=node.contact.addresses,
            bandwidth=node.settings.bandwidth,
            auxiliary=True,
            name=node.settings.name or "",
        )

    def catch_up(self, message: Message) -> None:
        raise ProtocolError(f"the leader sent {type(message).__name__} in place of a welcome")

    def accept(self, welcome: Welcome) -> None:
        self.step = welcome.head.step
        self._report()

    def handle(self, message: Message) -> None:
        match message:
            case messages.Plan():
                self._reducing.planned(message)
            case messages.Committed(commit=signed):
                self._session.count_tokens(commit := Entry.open(signed).commit)
                self.step = commit.step
                self._reducing.round_over()
            case messages.Encoding():
                self._reducing.still_encoding(message)
            case messages.Abandoned():
                self._reducing.round_over()

    def lost_leader(self) -> None:
        self._reducing.lost_leader()

    def check_patience(self, waited: float) -> None:
        """It has no reason of its own to stop waiting."""
