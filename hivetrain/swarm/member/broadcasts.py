"""A member's part in forwarding: it serves some of the leader's large messages, and fetches others."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from typing import Self

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.messages import Broadcast, BroadcastNotice, Contact, GetBroadcast, Heartbeat, SlowFetch
from hivetrain.protocol.wire import Message, decode_message, digest
from hivetrain.swarm.member.broadcast_cache import BroadcastCache
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.requests import ask, receive_bytes
from hivetrain.transport.runtime import Tasks
from hivetrain.transport.stream import MAX_LARGE_MESSAGE, Stream

logger = logging.getLogger(__name__)

_MOST_WAITING = 1024
# When many peers drop out at once, there is a plan for each, and fetching them in turn would take many round trips.
_FETCHES_AT_ONCE = 8


class Broadcasts:
    """Keeps one control stream's messages in order while some of them are fetched. Runs on the event loop.

    The stream is read all the while, so a fetch does not delay noticing that the leader is lost.
    """

    def __init__(self, peer: Peer, leader: Contact, stream: Stream, handle: Callable[[Message], None]) -> None:
        self._peer, self._leader, self._stream, self._handle = peer, leader, stream, handle
        self._cache = BroadcastCache()
        # A notice whose message is being fetched, and all that has come after it.
        self._waiting: deque[Message] = deque()
        self._fetches: dict[bytes, asyncio.Task[bytes]] = {}
        self._failed_forwarder: str | None = None
        self._tasks = Tasks(self._fail)
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        self._peer.requests[GetBroadcast] = self._cache.answer
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Drop what still waits. If a fetch or `handle` has failed and so closed the stream, raise its error."""
        self._tasks.abandon()
        self._peer.requests.pop(GetBroadcast, None)
        if self._error is not None and kind is not asyncio.CancelledError:
            raise self._error

    def receive(self, message: Message) -> Message | None:
        """Return the message if its turn is now. Otherwise it goes to `handle` later."""
        if isinstance(message, Broadcast):
            self._cache.add(message.body)
            message = decode_message(message.body)
        if isinstance(message, Heartbeat) or not (self._waiting or isinstance(message, BroadcastNotice)):
            return message
        if len(self._waiting) >= _MOST_WAITING:
            raise NetworkError("the leader's messages come faster than this peer can fetch them")
        if not self._waiting:
            self._tasks.spawn(self._catch_up())
        self._waiting.append(message)
        # Fetch at once, so that the waits for several slow forwarders overlap instead of adding up.
        self._start_fetches()
        return None

    async def _catch_up(self) -> None:
        while self._waiting:
            if isinstance(message := self._waiting[0], BroadcastNotice):
                self._start_fetches()
                body = await self._fetches[message.hash]
                del self._fetches[message.hash]
                message = decode_message(body)
            if self._stream.closed:
                return
            self._handle(message)
            self._waiting.popleft()
        self._failed_forwarder = None

    def _start_fetches(self) -> None:
        notices = (message for message in self._waiting if isinstance(message, BroadcastNotice))
        for notice in itertools.islice(notices, _FETCHES_AT_ONCE):
            if notice.hash not in self._fetches:
                self._fetches[notice.hash] = self._tasks.spawn(self._fetch(notice))

    async def _fetch(self, notice: BroadcastNotice) -> bytes:
        if notice.size > MAX_LARGE_MESSAGE:
            raise ProtocolError(f"the leader announced a message of {notice.size} bytes, which is too large")
        # The notices that piled up behind a failed forwarder must not each wait for it again.
        if notice.forwarder.peer != self._failed_forwarder:
            try:
                async with asyncio.timeout(timing.forwarding_timeout(notice.size)):
                    return await self._download_and_time(notice)
            except (NetworkError, ProtocolError, TimeoutError) as error:
                logger.debug("Asking the leader for what %s did not forward: %r", notice.forwarder.peer, error)
                self._failed_forwarder = notice.forwarder.peer
        return await self._download(self._leader, notice)

    async def _download_and_time(self, notice: BroadcastNotice) -> bytes:
        clock = asyncio.get_running_loop().time
        started = clock()
        body = await self._download(notice.forwarder, notice)
        if (seconds := clock() - started) > timing.QUICK_FETCH_SECONDS:
            self._stream.send(SlowFetch(hash=notice.hash, milliseconds=round(1000 * seconds)))
        return body

    async def _download(self, source: Contact, notice: BroadcastNotice) -> bytes:
        async with ask(self._peer.node, source, GetBroadcast(hash=notice.hash)) as stream:
            body = b"".join([chunk async for chunk in receive_bytes(stream, notice.size)])
        if digest(body) != notice.hash:
            raise ProtocolError(f"{source.peer} sent a message that is not the leader's")
        return body

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stream.close()
