"""Both ends of a snapshot's transfer, which can be resumed, and which makes way for the donor's rounds."""

import asyncio
import contextlib
import json
import math
import mmap
import secrets
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import torch

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.messages import Chunk, Contact, GetSnapshot, SnapshotHeader
from hivetrain.replica.replica import Replica, snapshot_head
from hivetrain.replica.state_tree import flatten, unflatten
from hivetrain.swarm.fetch_commits import copy_seconds
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.interface import NobodyListensError
from hivetrain.transport.requests import Progress, ask, send_heartbeats
from hivetrain.transport.runtime import Runtime
from hivetrain.transport.stream import MAX_PAYLOAD, RefusedError, Stream

# How long a donor keeps a snapshot whose transfer broke off, and a joiner tries to take it up again.
KEEP_SECONDS, RESUME_SECONDS = 60.0, 30.0
# Each snapshot is a copy of the whole state in memory.
_SNAPSHOTS_AT_ONCE = 2
# The most unacknowledged bytes. The daemons would buffer many more, and a round's parts would queue behind them.
_WINDOW = 4 * MAX_PAYLOAD
_LONGEST_PAUSE, _POLL_SECONDS = 2.0, 0.02
# A snapshot may hold this many fp32 numbers for each of the model's values, which is more than optimizers keep.
_MAX_STATE_FACTOR = 16


def _chunks_of(tensors: Iterable[torch.Tensor]) -> list[memoryview]:
    flat = (tensor.view(-1).view(torch.uint8).numpy().data for tensor in tensors if tensor.numel())
    return [data[start : start + MAX_PAYLOAD] for data in flat for start in range(0, data.nbytes, MAX_PAYLOAD)]


@dataclass(eq=False)
class Offer:
    head: Head
    header: SnapshotHeader
    chunks: list[memoryview]
    readers: int = 0
    expiry: asyncio.TimerHandle | None = None


def copy_state(replica: Replica) -> Offer:
    """Call it in the `state` thread."""
    snapshot = replica.snapshot()
    skeleton, tensors = flatten(snapshot)
    listing = tuple((name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in tensors.items())
    header = SnapshotHeader(id=secrets.token_bytes(32), skeleton=json.dumps(skeleton), tensors=listing)
    return Offer(snapshot_head(snapshot), header, _chunks_of(tensors.values()))


class SnapshotServer:
    """Runs on the event loop."""

    def __init__(self, runtime: Runtime, history: History, inbox: Inbox, reader: Executor) -> None:
        self._runtime, self._log, self._replica = runtime, history.log, history.replica
        self._format, self._inbox, self._reader = history.format, inbox, reader
        self._slots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        self._offers: list[Offer] = []

    @property
    def busy(self) -> bool:
        return self._slots.locked()

    def can_resume(self, request: GetSnapshot) -> bool:
        return any(offer.header.id == request.resume for offer in self._offers)

    async def send(self, stream: Stream, request: GetSnapshot) -> None:
        """Send a snapshot once a slot is free, with heartbeats meanwhile. The leader, as the last resort, queues
        joiners.
        """
        heartbeats = asyncio.create_task(send_heartbeats(stream))
        try:
            # A broken transfer may still hold its slot, until this peer notices.
            async with contextlib.nullcontext() if self._is_sole_resumer(request) else self._slots:
                offer = await self._offer_for(request)
                heartbeats.cancel()
                await self._send(stream, offer, request.offset if offer.header.id == request.resume else 0)
        finally:
            heartbeats.cancel()

    def _is_sole_resumer(self, request: GetSnapshot) -> bool:
        return any(offer.header.id == request.resume and offer.readers == 1 for offer in self._offers)

    async def _offer_for(self, request: GetSnapshot) -> Offer:
        for offer in self._offers:
            if offer.header.id == request.resume:
                return offer
        idle = [offer for offer in self._offers if not offer.readers]
        while idle and len(self._offers) >= _SNAPSHOTS_AT_ONCE:
            self._drop(idle.pop(0))
        offer = await self._runtime.loop.run_in_executor(self._reader, copy_state, self._replica)
        self._offers.append(offer)
        return offer

    async def _send(self, stream: Stream, offer: Offer, first_chunk: int) -> None:
        offer.readers += 1
        if offer.expiry is not None:
            offer.expiry.cancel()
        try:
            stream.send(offer.header)
            await self._send_chunks(stream, offer, first_chunk)
            self._drop(offer)
        finally:
            offer.readers -= 1
            if not offer.readers and offer in self._offers:
                offer.expiry = self._runtime.loop.call_later(KEEP_SECONDS, self._drop, offer)

    def _drop(self, offer: Offer) -> None:
        if offer.expiry is not None:
            offer.expiry.cancel()
        if offer in self._offers:
            self._offers.remove(offer)

    async def _send_chunks(self, stream: Stream, offer: Offer, first_chunk: int) -> None:
        """Send the chunks. While a round is open, send a megabyte at a time and then pause for as long as that took."""
        now, on_the_way = self._runtime.now, deque[int]()

        async def drain(down_to: int) -> None:
            while on_the_way and sum(on_the_way) > down_to:
                await stream.expect(Chunk)
                on_the_way.popleft()

        burst, burst_started = 0, now()
        for chunk in offer.chunks[first_chunk:]:
            stream.send(Chunk(), chunk)
            on_the_way.append(chunk.nbytes)
            burst += chunk.nbytes
            if not self._should_make_way(offer):
                await drain(_WINDOW)
            elif burst < MAX_PAYLOAD:
                continue
            else:
                await drain(0)
                until = now() + min(now() - burst_started, _LONGEST_PAUSE)
                while (left := until - now()) > 0 and self._should_make_way(offer):
                    await asyncio.sleep(min(left, _POLL_SECONDS))
            burst, burst_started = 0, now()
        await drain(0)

    def _should_make_way(self, offer: Offer) -> bool:
        """Whether to yield the link to an open round. There is a limit, since the joiner must queue every new
        update.
        """
        buffered = (self._log.head.step - offer.head.step) * self._format.update_bytes
        return self._inbox.awaited_step > self._log.head.step and 3 * buffered < self._inbox.updates.backlog_budget


class SnapshotDownload:
    def __init__(
        self, peer: Peer, run: RunState, donor: Contact, min_step: int, progress: Progress | None = None
    ) -> None:
        self._node, self._runtime, self._run = peer.node, peer.runtime, run
        self._donor = donor
        self._min_step = min_step
        self._progress = progress or (lambda done, total: None)
        self._header: SnapshotHeader | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._chunks: list[memoryview] = []
        self._filled = 0
        self._last_progress = 0.0

    async def run(self) -> Any:
        """Download and return the snapshot. Only its size is checked."""
        while True:
            try:
                await self._receive()
                break
            except (NobodyListensError, RefusedError):
                raise
            except NetworkError:
                if not self._filled or self._runtime.now() - self._last_progress > RESUME_SECONDS:
                    raise
            await asyncio.sleep(0.5)
        assert self._header is not None
        tensors, self._tensors, self._chunks = self._tensors, {}, []
        try:
            return unflatten(json.loads(self._header.skeleton), tensors)
        except (ValueError, RecursionError):
            raise ProtocolError(f"{self._donor.peer} sent a malformed snapshot") from None

    async def _receive(self) -> None:
        resume = self._header.id if self._header else None
        request = GetSnapshot(min_step=self._min_step, resume=resume, offset=self._filled)
        async with ask(self._node, self._donor, request) as stream:
            if (header := await self._await_header(stream)) != self._header:
                if self._header is not None:
                    raise RefusedError("it no longer has the snapshot that it began to send")
                self._make_room(header)
            total, done = (sum(chunk.nbytes for chunk in self._chunks[:end]) for end in (None, self._filled))
            for room in self._chunks[self._filled :]:
                # Whole chunks only, each within a deadline, so that a trickle does not count as progress.
                _, chunk = await stream.expect(Chunk, room.nbytes)
                if chunk.nbytes != room.nbytes:
                    raise ProtocolError(f"{stream.peer} sent a chunk of the wrong size")
                room[:] = chunk
                stream.send(Chunk())
                self._filled, self._last_progress = self._filled + 1, self._runtime.now()
                self._progress(done := done + chunk.nbytes, total)

    async def _await_header(self, stream: Stream) -> SnapshotHeader:
        seconds = None if stream.peer == self._run.leader.peer else copy_seconds(self._run.manifest.blueprint)
        try:
            async with asyncio.timeout(seconds):
                while not isinstance(message := (await stream.answer())[0], SnapshotHeader):
                    pass
        except TimeoutError:
            raise NetworkError(f"{stream.peer} did not begin its snapshot in {seconds:.0f} s") from None
        return message

    def _make_room(self, header: SnapshotHeader) -> None:
        blueprint = self._run.manifest.blueprint
        listing = [(name, _dtype_named(dtype), shape) for name, dtype, shape in header.tensors]
        total = sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in listing)
        model = (*blueprint.parameters, *blueprint.buffers)
        limit = 4 * _MAX_STATE_FACTOR * sum(spec.size + 1 for spec in model)
        if total > limit or len(listing) > 2 * _MAX_STATE_FACTOR * len(model):
            raise ProtocolError(f"{self._donor.peer} offers a snapshot that is too large for this model")
        try:
            self._tensors = {name: _empty(shape, dtype, name.startswith("weights.")) for name, dtype, shape in listing}
            self._header, self._chunks = header, _chunks_of(self._tensors.values())
        except (RuntimeError, TypeError):
            raise ProtocolError(f"{self._donor.peer} offers a tensor that cannot be made") from None


def _empty(shape: tuple[int, ...], dtype: torch.dtype, short_lived: bool) -> torch.Tensor:
    size = dtype.itemsize * math.prod(shape)
    if not short_lived or size < MAX_PAYLOAD:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Use mmap, because the allocator would keep the freed memory for this thread, which never needs it again.
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=dtype).view(shape)


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise ProtocolError("a snapshot names an unknown dtype")
    return dtype
