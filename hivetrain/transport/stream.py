"""Framed messages on one stream between two peers.

A frame is two big-endian 32-bit lengths, a message and a payload. Both lengths are checked before anything is read.
"""

import asyncio
import contextlib
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.messages import Refusal
from hivetrain.protocol.wire import Message, Payload, decode_message, encode_message, printable
from hivetrain.transport.throttle import Throttle

MAX_PAYLOAD = 1 << 20
MAX_MESSAGE = 1 << 20
# Manifests, commits and snapshot headers grow with the model and the number of peers.
MAX_LARGE_MESSAGE = 16 << 20
# How long a request may go unanswered, and a frame of the largest size may take.
FRAME_SECONDS = timing.GRACE_SECONDS * 2 + MAX_PAYLOAD / timing.MIN_RATE

_LENGTHS = struct.Struct(">II")
_EMPTY = memoryview(b"")
_FRAMES_PER_TURN = 16

M = TypeVar("M", bound=Message)


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0
    throttle: Throttle | None = None
    _reported: int = 0

    def take_sent(self) -> int:
        """Return the bytes that were sent since the last call."""
        before, self._reported = self._reported, self.sent
        return self.sent - before


class Stream(ABC):
    """Turns messages into frames and back. A subclass moves the bytes."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        # If the peer opened the stream, this is the address that it calls from.
        self.address = ""
        # The bytes that have been read, and those that wait to be written.
        self.received = self.queued = 0
        self.closed = False
        self._frames = 0
        # A subclass clears this while it has bytes that it could not write yet.
        self._flushed = asyncio.Event()
        self._flushed.set()

    @abstractmethod
    def _queue(self, pieces: list[memoryview]) -> None:
        """Write these bytes when there is room, and subtract them from `queued`."""

    @abstractmethod
    async def _read(self, size: int) -> memoryview:
        """Return exactly `size` bytes and add them to `received`, or raise NetworkError."""

    @abstractmethod
    def close(self) -> None:
        """Drop what is still queued. A pending `receive` raises NetworkError."""

    def send(self, message: Message | bytes, payload: Payload | None = None) -> None:
        """Queue a frame; never blocks. The payload is not copied. A broken stream shows in `receive` and `flush`."""
        if self.closed:
            return
        encoded = message if isinstance(message, bytes) else encode_message(message)
        size = payload.nbytes if payload is not None else 0
        header = memoryview(_LENGTHS.pack(len(encoded), size) + encoded)
        self.queued += header.nbytes + size
        self._queue([header, payload] if payload is not None and size else [header])

    async def flush(self) -> None:
        """Wait until all that was sent has left this process."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FRAME_SECONDS + self.queued / timing.MIN_RATE):
                await self._flushed.wait()
        if self.queued or self.closed:
            raise NetworkError(f"{self.peer} has stopped reading")
        await asyncio.sleep(0)

    async def finish(self) -> None:
        """Let the peer read all that was sent and hang up first, since the daemon may reset a stream that we close."""
        await self.flush()
        with contextlib.suppress(NetworkError, TimeoutError):
            await asyncio.wait_for(self._read(1), 4 * FRAME_SECONDS)

    async def receive(self, max_message: int = MAX_MESSAGE, max_payload: int = 0) -> tuple[Message, Payload]:
        self._frames += 1
        if self._frames % _FRAMES_PER_TURN == 0:
            # A peer that never pauses must not starve the others.
            await asyncio.sleep(0)
        message_size, payload_size = _LENGTHS.unpack(await self._read(_LENGTHS.size))
        if message_size > max_message or payload_size > max_payload:
            raise ProtocolError(f"{self.peer} sent a frame of {message_size + payload_size} bytes, which is too large")
        message = decode_message(await self._read(message_size))
        return message, await self._read(payload_size) if payload_size else _EMPTY

    async def answer(self, max_payload: int = 0, seconds: float = FRAME_SECONDS) -> tuple[Message, Payload]:
        """The next frame in answer to a request, within a deadline."""
        try:
            async with asyncio.timeout(seconds):
                message, payload = await self.receive(MAX_LARGE_MESSAGE, max_payload)
        except TimeoutError:
            raise NetworkError(f"{self.peer} did not answer for {seconds:.0f} s") from None
        if isinstance(message, Refusal):
            kind = NotHereError if message.is_not_here else RefusedError
            raise kind(printable(message.reason), message.final, message.shuts_out)
        return message, payload

    async def expect(self, kind: type[M], max_payload: int = 0, seconds: float = FRAME_SECONDS) -> tuple[M, Payload]:
        message, payload = await self.answer(max_payload, seconds)
        if not isinstance(message, kind):
            raise ProtocolError(f"{self.peer} sent {type(message).__name__} in place of {kind.__name__}")
        return message, payload


class RefusedError(NetworkError):
    """The peer answered, and the answer is no."""

    def __init__(self, reason: str, final: bool = False, shuts_out: bool = False) -> None:
        super().__init__(reason)
        self.final, self.shuts_out = final, shuts_out


class NotHereError(RefusedError):
    """The peer does not have what was asked for, or does not lead the run."""
