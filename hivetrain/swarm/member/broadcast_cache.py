"""The large messages that a leader or a forwarder holds for the members that ask for them."""

import asyncio
import contextlib

from hivetrain.protocol.messages import NOT_HERE, GetBroadcast
from hivetrain.protocol.wire import digest
from hivetrain.transport.requests import send_bytes
from hivetrain.transport.stream import FRAME_SECONDS, MAX_LARGE_MESSAGE, Stream

_MOST_BYTES = 2 * MAX_LARGE_MESSAGE


class BroadcastCache:
    """Keeps the newest messages, by their hashes. Runs on the event loop."""

    def __init__(self) -> None:
        self._bodies: dict[bytes, bytes] = {}
        self._bytes = 0
        self._added = asyncio.Event()

    def add(self, body: bytes) -> None:
        body_hash = digest(body)
        self._bytes += len(body) - len(self._bodies.pop(body_hash, b""))
        self._bodies[body_hash] = body
        while self._bytes > _MOST_BYTES:
            self._bytes -= len(self._bodies.pop(next(iter(self._bodies))))
        self._added.set()
        self._added = asyncio.Event()

    async def answer(self, stream: Stream, request: GetBroadcast) -> None:
        # A notice is smaller than its message, so the asker is often here before the message is.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FRAME_SECONDS):
                while request.hash not in self._bodies:
                    await self._added.wait()
        if (body := self._bodies.get(request.hash)) is None:
            return stream.send(NOT_HERE)
        await send_bytes(stream, memoryview(body))
