"""The donor's end of a snapshot's transfer, which can be resumed, and which makes way for the donor's rounds."""

import asyncio
import contextlib
import logging
from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.messages import Chunk, End, GetChunk, GetSnapshot, Refusal
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.state_transfer.snapshot_file import SnapshotFile, write_snapshot
from hivetrain.transport.requests import send_heartbeats
from hivetrain.transport.stream import FRAME_SECONDS, MAX_PAYLOAD, Stream

logger = logging.getLogger(__name__)

# How long a donor keeps a snapshot whose transfer broke off.
KEEP_SECONDS = 60.0
# Each snapshot is a copy of the whole state on the disk.
_SNAPSHOTS_AT_ONCE = 2
# The most unacknowledged bytes. The daemons would buffer many more, and a round's parts would queue behind them.
_WINDOW = 4 * MAX_PAYLOAD
_LONGEST_PAUSE, _POLL_SECONDS = 2.0, 0.02


@dataclass(eq=False)
class Offer:
    head: Head
    snapshot: SnapshotFile
    readers: int = 0
    expiry: asyncio.TimerHandle | None = None


class _Requests:
    """The chunks that a joiner has asked for, and those that it has yet to acknowledge."""

    def __init__(self, stream: Stream, offer: Offer, first_wait: float) -> None:
        self._stream, self._spans, self._seconds = stream, offer.snapshot.spans, first_wait
        self._asked: set[int] = set()
        self._wanted: deque[range] = deque()
        self._unacknowledged: deque[int] = deque()
        self._ended = False

    async def next_span(self) -> range | None:
        """Wait until a chunk is wanted. Returns None once the joiner has all that it needs."""
        while not self._wanted and not self._ended:
            await self._receive()
        return None if self._ended else self._wanted.popleft()

    def send(self, chunk: memoryview) -> None:
        self._stream.send(Chunk(), chunk)
        self._unacknowledged.append(chunk.nbytes)

    async def drain(self, down_to: int) -> None:
        while sum(self._unacknowledged) > down_to and not self._ended:
            await self._receive()

    async def _receive(self) -> None:
        message, _ = await self._stream.answer(seconds=self._seconds)
        self._seconds = FRAME_SECONDS
        match message:
            # Each chunk is sent only once, so that no joiner can keep its slot for ever.
            case GetChunk(index=index) if index < len(self._spans) and index not in self._asked:
                self._asked.add(index)
                self._wanted.append(self._spans[index])
            case Chunk() if self._unacknowledged:
                self._unacknowledged.popleft()
            case End():
                self._ended = True
            case _:
                raise ProtocolError(f"{self._stream.peer} sent an unexpected {type(message).__name__}")


def refuse_for_the_disk(stream: Stream, error: OSError) -> None:
    """The joiner is not told the error, which names this peer's folder."""
    logger.warning("Cannot keep a snapshot for %s on the disk (%s); training goes on", stream.peer, error.strerror)
    stream.send(Refusal(reason="the donor's disk cannot hold a snapshot"))


class SnapshotServer:
    """Runs on the event loop."""

    def __init__(self, peer: Peer, history: History, inbox: Inbox, reader: Executor) -> None:
        self._peer, self._runtime, self._log, self._replica = peer, peer.runtime, history.log, history.replica
        self._format, self._inbox, self._reader = history.format, inbox, reader
        self._slots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        # By the snapshot's id, the oldest first.
        self._offers: dict[bytes | None, Offer] = {}
        self._being_written = 0

    @property
    def busy(self) -> bool:
        return self._slots.locked()

    def can_resume(self, request: GetSnapshot) -> bool:
        return request.resume in self._offers

    async def send(self, stream: Stream, request: GetSnapshot) -> None:
        """Send a snapshot once a slot is free, with heartbeats meanwhile. The leader, as the last resort, queues
        joiners.
        """
        heartbeats = asyncio.create_task(send_heartbeats(stream))
        try:
            # A broken transfer may still hold its slot, until this peer notices.
            async with contextlib.nullcontext() if self._is_sole_resumer(request) else self._slots:
                offer = self._offers.get(request.resume) or await self._new_offer(request.with_hashes)
                heartbeats.cancel()
                await self._send(stream, offer, request.as_mirror)
        except OSError as error:
            refuse_for_the_disk(stream, error)
        finally:
            heartbeats.cancel()

    def _is_sole_resumer(self, request: GetSnapshot) -> bool:
        return self.can_resume(request) and self._offers[request.resume].readers == 1

    async def _new_offer(self, with_hashes: bool) -> Offer:
        idle = [offer for offer in self._offers.values() if not offer.readers]
        while idle and len(self._offers) + self._being_written >= _SNAPSHOTS_AT_ONCE:
            self._drop(idle.pop(0))
        self._being_written += 1
        try:
            offer = await self._write(with_hashes)
        finally:
            self._being_written -= 1
        self._offers[offer.snapshot.header.id] = offer
        return offer

    async def _write(self, with_hashes: bool) -> Offer:
        loop = self._runtime.loop
        # Dropped snapshots give their space back first.
        await loop.run_in_executor(self._runtime.disk, tuple)
        offer = Offer(*await loop.run_in_executor(self._reader, write_snapshot, self._replica, self._peer.folder))
        if with_hashes:
            # One job for each chunk lets a leader's commits reach the disk in between.
            snapshot, disk = offer.snapshot, self._runtime.disk
            hashes = [await loop.run_in_executor(disk, snapshot.hash_of, span) for span in snapshot.spans]
            snapshot.header = snapshot.header.model_copy(update={"hashes": tuple(hashes)})
        return offer

    async def _send(self, stream: Stream, offer: Offer, as_mirror: bool) -> None:
        offer.readers += 1
        if offer.expiry is not None:
            offer.expiry.cancel()
        try:
            stream.send(offer.snapshot.header)
            # A mirror is asked for nothing until the joiner has the main donor's header.
            await self._send_chunks(_Requests(stream, offer, KEEP_SECONDS if as_mirror else FRAME_SECONDS), offer)
            self._drop(offer)
        finally:
            offer.readers -= 1
            if not offer.readers and not as_mirror and offer.snapshot.header.id in self._offers:
                offer.expiry = self._runtime.loop.call_later(KEEP_SECONDS, self._drop, offer)
            elif not offer.readers:
                self._drop(offer)

    def _drop(self, offer: Offer) -> None:
        """Withdraw an offer. Its file stays until its last reader has finished."""
        if offer.expiry is not None:
            offer.expiry.cancel()
        self._offers.pop(offer.snapshot.header.id, None)
        if not offer.readers:
            self._runtime.disk.submit(offer.snapshot.close)

    def close(self) -> None:
        for offer in list(self._offers.values()):
            self._drop(offer)

    async def _send_chunks(self, requests: _Requests, offer: Offer) -> None:
        """Send the chunks. While a round is open, send a megabyte at a time and then pause for as long as that took."""
        now = self._runtime.now
        burst, burst_started = 0, now()
        while (span := await requests.next_span()) is not None:
            chunk = await self._runtime.loop.run_in_executor(self._runtime.disk, offer.snapshot.read, span)
            requests.send(chunk)
            burst += chunk.nbytes
            if not self._should_make_way(offer):
                await requests.drain(_WINDOW)
            elif burst < MAX_PAYLOAD:
                continue
            else:
                await requests.drain(0)
                until = now() + min(now() - burst_started, _LONGEST_PAUSE)
                while (left := until - now()) > 0 and self._should_make_way(offer):
                    await asyncio.sleep(min(left, _POLL_SECONDS))
            burst, burst_started = 0, now()

    def _should_make_way(self, offer: Offer) -> bool:
        """Whether to yield the link to an open round. There is a limit, since the joiner must queue every new
        update.
        """
        buffered = (self._log.head.step - offer.head.step) * self._format.update_bytes
        return self._inbox.awaited_step > self._log.head.step and 3 * buffered < self._inbox.updates.backlog_budget
