"""Both ends of measuring the link to a peer."""

import asyncio
import time
from typing import NamedTuple

from hivetrain.display import duration
from hivetrain.errors import ProtocolError
from hivetrain.protocol.messages import Chunk, Contact, End, Refusal
from hivetrain.protocol.probe import MOST_BYTES, MOST_PROBES, MOST_SECONDS, Probe, ProbeLimit
from hivetrain.transport.interface import Transport
from hivetrain.transport.requests import ask, send_bytes
from hivetrain.transport.stream import MAX_PAYLOAD, Stream

_PINGS = 3
_FIRST_BYTES, _MOST_GROWTH = 1 << 15, 4
# A burst is long enough to time, and too short to make a heartbeat late.
_BURST_SECONDS = 1.0
_LARGEST_MESSAGE = 256


class Link(NamedTuple):
    upload_mbps: float
    download_mbps: float
    round_trip_seconds: float


class ProbeServer:
    """Answers one measurement at a time. Two would halve each other's result, and double the load on the run."""

    def __init__(self) -> None:
        self._limit = ProbeLimit()
        self._busy = asyncio.Lock()

    async def answer(self, stream: Stream, probe: Probe) -> None:
        if self._busy.locked():
            return stream.send(Refusal(reason="it is measuring another peer's link; try again in a minute"))
        if wait := self._limit.take(stream.peer, time.monotonic()):
            return stream.send(Refusal(reason=f"it has been probed enough for now; try again in {duration(wait)}"))
        async with self._busy, asyncio.timeout(MOST_SECONDS):
            await _answer_each(stream, probe)


async def _answer_each(stream: Stream, probe: Probe) -> None:
    up = down = 0
    for _ in range(MOST_PROBES):
        up, down = up + probe.up, down + probe.down
        if max(up, down) > MOST_BYTES:
            break
        await _discard(stream, probe.up)
        await send_bytes(stream, memoryview(bytes(probe.down)))
        stream.send(End())
        if not isinstance(following := (await stream.receive(_LARGEST_MESSAGE))[0], Probe):
            return
        probe = following
    stream.send(Refusal(reason="that is more than a measurement needs", final=True))


async def _discard(stream: Stream, size: int) -> None:
    while size:
        expected = min(size, MAX_PAYLOAD)
        if (await stream.expect(Chunk, expected))[1].nbytes != expected:
            raise ProtocolError(f"{stream.peer} sent a chunk of the wrong size")
        size -= expected


async def measure_link(node: Transport, contact: Contact) -> Link:
    """Measure the link to a peer. The result is the spare bandwidth of the slower end."""
    async with ask(node, contact, Probe()) as stream:
        await stream.expect(End)
        round_trip = min([await _time(stream, Probe()) for _ in range(_PINGS)])
        down, up = await _mbps(stream, "down", round_trip), await _mbps(stream, "up", round_trip)
        stream.send(End())
    return Link(up, down, round_trip)


async def _mbps(stream: Stream, direction: str, round_trip: float) -> float:
    """Send growing bursts until one is long enough to time. The earlier ones only open TCP's window."""
    size, left = _FIRST_BYTES, MOST_BYTES
    while True:
        elapsed = await _time(stream, Probe(**{direction: size}))
        seconds, left = max(elapsed - round_trip, elapsed / 2), left - size
        following = min(left, int(size * min(_MOST_GROWTH, _BURST_SECONDS / seconds)))
        if following < 1.5 * size:
            return 8 * size / seconds / 1e6
        size = following


async def _time(stream: Stream, probe: Probe) -> float:
    started = time.perf_counter()
    stream.send(probe)
    await send_bytes(stream, memoryview(bytes(probe.up)))
    await _discard(stream, probe.down)
    await stream.expect(End)
    return time.perf_counter() - started
