"""A stream over one of the libp2p daemon's sockets."""

import asyncio
import socket
from collections import deque

from hivetrain.compression.memory import allocate
from hivetrain.errors import NetworkError
from hivetrain.transport.stream import MAX_PAYLOAD, Stream, Traffic
from hivetrain.transport.throttle import Throttle

_SMALL_READ = 1 << 16


class SocketStream(Stream):
    """Reads and writes the daemon's socket directly: asyncio's streams would copy every payload twice more."""

    def __init__(self, peer: str, sock: socket.socket, unread: bytes, traffic: Traffic) -> None:
        super().__init__(peer)
        self._loop = asyncio.get_running_loop()
        self._sock = sock
        self._unread = memoryview(unread)
        self._traffic = traffic
        self._outbox: deque[memoryview] = deque()
        # Under a throttle, this is how many bytes the stream may still write in its turn.
        self._allowed = 0
        self._readable: asyncio.Future[None] | None = None

    @classmethod
    async def take_over(
        cls, peer: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, traffic: Traffic
    ) -> "SocketStream":
        try:
            sock = writer.get_extra_info("socket").dup()
        finally:
            writer.transport.abort()
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_PAYLOAD)
        reader.feed_eof()
        return cls(peer, sock, await reader.read(), traffic)

    def _queue(self, pieces: list[memoryview]) -> None:
        self._outbox.extend(pieces)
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
        """Reserve a turn under the throttle. If the turn is later, schedule the write for then and return False."""
        self._allowed = min(self.queued, throttle.turn_bytes)
        if delay := throttle.reserve(self._allowed):
            self._flushed.clear()
            self._loop.remove_writer(self._sock.fileno())
            self._loop.call_later(delay, self._write)
        return not delay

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
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self._outbox.clear()
        self._flushed.set()
        self._wake()
