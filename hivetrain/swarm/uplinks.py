"""This peer's data streams to the reducers: contributions go up them, and reduced parts come down."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.network.stream import MAX_PAYLOAD, Stream
from hivetrain.protocol import timing
from hivetrain.protocol.member import ToReducer
from hivetrain.protocol.messages import Contact, Reduced
from hivetrain.protocol.wire import Payload
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.requests import DATA_PROTOCOL
from hivetrain.swarm.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

# Shorter than a reducer's patience, so that an unreachable reducer is blamed before its contributors are.
_DIAL_SECONDS = timing.GRACE_SECONDS - 1
_ROUNDS_UNUSED = 8
_SLOWEST_TICK_BYTES = timing.MIN_RATE * TICK_SECONDS / 32


@dataclass
class _Link:
    round: int
    stream: Stream | None = None
    # What waits for the stream to open.
    backlog: list[ToReducer] = field(default_factory=list)
    received_by_last_tick: int = 0
    task: asyncio.Task[None] | None = None


class Uplinks:
    def __init__(
        self,
        context: RunContext,
        on_reduced: Callable[[str, Reduced, Payload], None],
        on_lost: Callable[[str, int, bool], None],
    ) -> None:
        self._context = context
        self._on_reduced = on_reduced
        self._on_lost = on_lost
        self._links: dict[str, _Link] = {}

    def send(self, action: ToReducer) -> None:
        peer = action.reducer.peer
        if peer not in self._links:
            self._links[peer] = _Link(action.message.round)
            self._links[peer].task = self._context.tasks.spawn(self._listen(action.reducer, self._links[peer]))
        link = self._links[peer]
        link.round = max(link.round, action.message.round)
        if link.stream is None:
            link.backlog.append(action)
        elif link.stream.queued > 2 * self._context.largest_update_bytes + MAX_PAYLOAD:
            link.stream.close()
        else:
            link.stream.send(action.message, action.payload)

    async def _listen(self, reducer: Contact, link: _Link) -> None:
        try:
            with contextlib.closing(await self._context.node.open(reducer, DATA_PROTOCOL, _DIAL_SECONDS)) as stream:
                link.stream = stream
                while link.backlog:
                    self.send(link.backlog.pop(0))
                while True:
                    message, payload = await stream.receive(max_payload=MAX_PAYLOAD)
                    if not isinstance(message, Reduced):
                        raise ProtocolError(f"a reducer sent {type(message).__name__}")
                    self._on_reduced(reducer.peer, message, payload)
        except (NetworkError, ProtocolError) as error:
            logger.debug("No data stream to %s: %s", reducer.peer, error)
            self._on_lost(reducer.peer, link.round, link.stream is not None)
        finally:
            if self._links.get(reducer.peer) is link:
                del self._links[reducer.peer]

    def close_all(self) -> None:
        """A reducer may be waiting on one of them for a plan that it will never get."""
        while self._links:
            if (task := self._links.popitem()[1].task) is not None:
                task.cancel()

    def close_unused(self, round_number: int) -> None:
        for link in self._links.values():
            if link.stream is not None and round_number - link.round > _ROUNDS_UNUSED:
                link.stream.close()

    @property
    def connected(self) -> set[str]:
        return set(self._links)

    def take_sending(self) -> set[str]:
        """The reducers whose bytes have come since the last call."""
        sending = set()
        for peer, link in self._links.items():
            if link.stream is not None:
                if link.stream.received - link.received_by_last_tick > _SLOWEST_TICK_BYTES:
                    sending.add(peer)
                link.received_by_last_tick = link.stream.received
        return sending
