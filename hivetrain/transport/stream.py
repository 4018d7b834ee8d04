"""Framed messages on one libp2p stream.

A frame is two big-endian 32-bit lengths, a message and a payload. Both lengths are checked before anything is read.
"""

import asyncio
import contextlib
import socket
import struct
from collections import deque
from dataclasses import dataclass
from typing import TypeVar

from hivetrain.compression.memory import allocate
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
_SMALL_READ = 1 << 16

M = TypeVar("M", bound=Message)


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0
    throttle: Throttle | None = None


class Stream:
    """Reads and writes the daemon's socket directly: asyncio's streams would copy every payload twice more."""

    def __init__(self, peer: str, sock: socket.socket, unread: bytes, traffic: Traffic) -> None:
        self.peer = peer
        # Where the peer calls from, if it opened the stream.
        self.address = ""
        self.received = 0
        self.queued = 0
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._sock = sock
        self._unread = memoryview(unread)
        self._traffic = traffic
        self._frames = 0
        self._outbox: deque[memoryview] = deque()
        # Under a throttle: the bytes that this stream has had its turn for.
        self._allowed = 0
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._readable: asyncio.Future[None] | None = None

    @classmethod
    async def take_over(
        cls, peer: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, traffic: Traffic
    ) -> "Stream":
        try:
            sock = writer.get_extra_info("socket").dup()
        finally:
            writer.transport.abort()
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_PAYLOAD)
        reader.feed_eof()
        return cls(peer, sock, await reader.read(), traffic)

    def send(self, message: Message | bytes, payload: Payload | None = None) -> None:
        """Queue a frame; never blocks. The payload is not copied. A broken stream shows in `receive` and `flush`."""
        if self.closed:
            return
        encoded = message if isinstance(message, bytes) else encode_message(message)
        size = payload.nbytes if payload is not None else 0
        self._outbox.append(memoryview(_LENGTHS.pack(len(encoded), size) + encoded))
        if payload is not None and size:
            self._outbox.append(payload)
        self.queued += _LENGTHS.size + len(encoded) + size
        if self._flushed.is_set():
            self._write()

    def _write(self) -> None:
        try:
            while self._outbox:
                if (throttle := self._traffic.throttle) is None:
                    written = self._sock.send(self._outbox[0])
                elif self._allowed or self._take_turn(throttle):
                    written = self._sock.send(self._outbox[0][: self._allowed])
                    self._allowed -= written
                else:
                    return
                self.queued -= written
                self._traffic.sent += written
                if (rest := self._outbox.popleft()[written:]).nbytes:
                    self._outbox.appendleft(rest)
        except BlockingIOError:
            self._flushed.clear()
            self._loop.add_writer(self._sock.fileno(), self._write)
            return
        except OSError:
            # What the peer sent before it left can still be read.
            self._outbox.clear()
        if not self._flushed.is_set():
            self._loop.remove_writer(self._sock.fileno())
            self._flushed.set()

    def _take_turn(self, throttle: Throttle) -> bool:
        """False if the turn is later. Writing then goes on by itself."""
        self._allowed = min(self.queued, throttle.turn_bytes)
        if delay := throttle.reserve(self._allowed):
            self._flushed.clear()
            self._loop.remove_writer(self._sock.fileno())
            self._loop.call_later(delay, self._write)
        return not delay

    async def flush(self) -> None:
        """Wait until the daemon has taken all that was sent."""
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
            raise RefusedError(printable(message.reason), message.final, message.shuts_out)
        return message, payload

    async def expect(self, kind: type[M], max_payload: int = 0, seconds: float = FRAME_SECONDS) -> tuple[M, Payload]:
        message, payload = await self.answer(max_payload, seconds)
        if not isinstance(message, kind):
            raise ProtocolError(f"{self.peer} sent {type(message).__name__} in place of {kind.__name__}")
        return message, payload

    async def _read(self, size: int) -> memoryview:
        buffer = memoryview(bytearray(size)) if size <= _SMALL_READ else allocate(size, "cpu").numpy().data
        filled = min(size, len(self._unread))
        if filled:
            buffer[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        while filled < size:
            try:
                count = self._sock.recv_into(buffer[filled:])
            except BlockingIOError:
                await self._until_readable()
                continue
            except OSError:
                count = 0
            if count == 0:
                raise NetworkError(f"the connection to {self.peer} has closed")
            filled += count
            self.received += count
            self._traffic.received += count
        return buffer

    async def _until_readable(self) -> None:
        self._readable = self._loop.create_future()
        self._loop.add_reader(self._sock.fileno(), self._wake)
        try:
            await self._readable
        finally:
            if not self.closed:
                self._loop.remove_reader(self._sock.fileno())

    def _wake(self) -> None:
        if self._readable is not None and not self._readable.done():
            self._readable.set_result(None)

    def close(self) -> None:
        """Drop what is still queued. A pending `receive` raises NetworkError."""
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self._outbox.clear()
        self._flushed.set()
        self._wake()


class RefusedError(NetworkError):
    """The peer answered, and the answer is no."""

    def __init__(self, reason: str, final: bool = False, shuts_out: bool = False) -> None:
        super().__init__(reason)
        self.final, self.shuts_out = final, shuts_out
