"""This peer's data streams to the reducers: contributions go up them, and reduced parts come down."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.member import ToReducer
from hivetrain.protocol.messages import Contact, Reduced
from hivetrain.protocol.wire import Payload, encode_message
from hivetrain.swarm.allreduce.data_stream import DataStream
from hivetrain.swarm.buckets.bucket_io import BucketIO, OutgoingPart
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.interface import Transport
from hivetrain.transport.requests import DATA_PROTOCOL
from hivetrain.transport.runtime import TICK_SECONDS, Tasks

logger = logging.getLogger(__name__)

# Shorter than a reducer's timeout, so that an unreachable reducer is blamed before its contributors are.
_DIAL_SECONDS = timing.GRACE_SECONDS - 1
_ROUNDS_UNUSED = 8
_SLOWEST_TICK_BYTES = timing.MIN_RATE * TICK_SECONDS / 32


@dataclass
class _Link:
    round: int
    data_stream: DataStream[Reduced] | None = None
    # Messages that wait for the stream to open.
    backlog: list[ToReducer] = field(default_factory=list)
    received_by_last_tick: int = 0
    task: asyncio.Task[None] | None = None


class ReducerStreams:
    def __init__(
        self,
        node: Transport,
        tasks: Tasks,
        bucket_io: BucketIO,
        update_format: UpdateFormat,
        wants: Callable[[str, Reduced], bool],
        on_reduced: Callable[[str, Reduced, Payload], None],
        on_lost: Callable[[str, int, bool], None],
    ) -> None:
        self._node, self._tasks, self._bucket_io, self._format = node, tasks, bucket_io, update_format
        self._wants = wants
        self._on_reduced = on_reduced
        self._on_lost = on_lost
        self._links: dict[str, _Link] = {}

    def send(self, action: ToReducer) -> None:
        peer = action.reducer.peer
        if peer not in self._links:
            self._links[peer] = _Link(action.message.round)
            self._links[peer].task = self._tasks.spawn(self._listen(action.reducer, self._links[peer]))
        link = self._links[peer]
        link.round = max(link.round, action.message.round)
        if link.data_stream is None:
            link.backlog.append(action)
        else:
            link.data_stream.send(
                encode_message(action.message), None if action.payload is None else OutgoingPart(action.payload)
            )

    async def _listen(self, reducer: Contact, link: _Link) -> None:
        wants, take = functools.partial(self._wants, reducer.peer), functools.partial(self._on_reduced, reducer.peer)
        try:
            stream = await self._node.open(reducer, DATA_PROTOCOL, _DIAL_SECONDS)
            with contextlib.closing(
                DataStream(self._bucket_io, self._format, stream, Reduced, wants, take)
            ) as link.data_stream:
                while link.backlog:
                    self.send(link.backlog.pop(0))
                raise ProtocolError(f"a reducer sent {type(await link.data_stream.receive()).__name__}")
        except (NetworkError, ProtocolError) as error:
            logger.debug("No data stream to %s: %s", reducer.peer, error)
            self._on_lost(reducer.peer, link.round, link.data_stream is not None)
        finally:
            if self._links.get(reducer.peer) is link:
                del self._links[reducer.peer]

    def close_all(self) -> None:
        """Close every stream, since a reducer may be blocked on one, waiting for a plan that will never come."""
        while self._links:
            if (task := self._links.popitem()[1].task) is not None:
                task.cancel()

    def close_unused(self, round_number: int) -> None:
        for link in self._links.values():
            if link.data_stream is not None and round_number - link.round > _ROUNDS_UNUSED:
                link.data_stream.stream.close()

    @property
    def connected(self) -> set[str]:
        return set(self._links)

    def take_sending(self) -> set[str]:
        """The reducers whose bytes have come since the last call, or are being read from a bucket."""
        sending = set()
        for peer, link in self._links.items():
            if (data_stream := link.data_stream) is not None:
                if (
                    data_stream.is_collecting
                    or data_stream.stream.received - link.received_by_last_tick > _SLOWEST_TICK_BYTES
                ):
                    sending.add(peer)
                link.received_by_last_tick = data_stream.stream.received
        return sending
