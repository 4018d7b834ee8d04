"""A copy of the run's state in the leader's bucket. It is written when a joiner asks, and serves many."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from blake3 import blake3

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.messages import MAX_SPAN, GetBucketSnapshot, ObjectRef, Refusal, SnapshotHeader, Stored
from hivetrain.swarm.buckets.bucket_io import READS_AT_ONCE, BucketIO
from hivetrain.swarm.buckets.history import name_of
from hivetrain.swarm.history import History
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.snapshots import SnapshotDownload, copy_state
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.requests import Progress, ask, send_heartbeats
from hivetrain.transport.runtime import Runtime, in_thread
from hivetrain.transport.stream import RefusedError, Stream


@dataclass(frozen=True)
class _Copy:
    head: Head
    header: SnapshotHeader
    spans: list[tuple[int, int, bytes]]

    @property
    def name(self) -> str:
        return name_of("state", self.head)


def _groups(chunks: Sequence[memoryview]) -> Iterator[list[memoryview]]:
    """Group consecutive chunks into reads. The writer and the reader compute the same groups."""
    group: list[memoryview] = []
    size = 0
    for chunk in chunks:
        if size + chunk.nbytes > MAX_SPAN:
            yield group
            group, size = [], 0
        group.append(chunk)
        size += chunk.nbytes
    if group:
        yield group


def _spans(chunks: Sequence[memoryview]) -> list[tuple[int, int, bytes]]:
    spans, offset = [], 0
    for group in _groups(chunks):
        hasher, size = blake3(), sum(chunk.nbytes for chunk in group)
        for chunk in group:
            hasher.update(chunk)
        spans.append((offset, size, hasher.digest()))
        offset += size
    return spans


class BucketSnapshotServer:
    """Runs on the event loop."""

    def __init__(self, runtime: Runtime, history: History, bucket_io: BucketIO, reader: Executor) -> None:
        self._runtime, self._history, self._log = runtime, history, history.log
        self._replica, self._format, self._bucket_io = history.replica, history.format, bucket_io
        self._reader = reader
        self._copy: _Copy | None = None
        self._writing = asyncio.Lock()

    async def send(self, stream: Stream) -> None:
        heartbeats = asyncio.create_task(send_heartbeats(stream))
        try:
            async with self._writing:
                if self._copy is None or not self._is_recent(self._copy):
                    self._copy = await self._write()
                copy = self._copy
            refs = await self._bucket_io.refs(copy.name, copy.spans)
        except BucketError:
            return stream.send(Refusal(reason="it cannot write to its bucket"))
        finally:
            heartbeats.cancel()
        stream.send(copy.header)
        for ref in refs:
            stream.send(Stored(ref=ref))

    def _is_recent(self, copy: _Copy) -> bool:
        """Whether the copy is reusable: the steps after it must outlast a download, and be smaller than the state."""
        age, size = self._log.head.step - copy.head.step, sum(size for _, size, _ in copy.spans)
        is_young = 2 * age <= self._history.bucket.max_history and age * self._format.update_bytes <= size
        is_there = copy.head in self._log and self._history.bucket.has(copy.name)
        return is_young and is_there and self._history.can_replay_from(copy.head.step)

    async def _write(self) -> _Copy:
        state = await self._runtime.loop.run_in_executor(self._reader, copy_state, self._replica)
        copy = _Copy(state.head, state.header, await in_thread(_spans, state.chunks))
        try:
            await self._bucket_io.write(copy.name, state.chunks)
        finally:
            # Track the object even on failure, since a write may land after its deadline.
            self._history.bucket.adopt(copy.name, copy.head.step)
        return copy


class BucketSnapshotDownload(SnapshotDownload):
    def __init__(self, peer: Peer, run: RunState, bucket_io: BucketIO, progress: Progress) -> None:
        super().__init__(peer, run, run.leader, 0, progress)
        self._bucket_io = bucket_io

    async def _receive(self) -> None:
        async with ask(self._node, self._donor, GetBucketSnapshot()) as stream:
            self._make_room(await self._await_header(stream))
            pieces = [(group, (await stream.expect(Stored))[0].ref) for group in _groups(self._chunks)]
        if any(ref.size != sum(room.nbytes for room in group) for group, ref in pieces):
            raise ProtocolError(f"{stream.peer} announced a state that does not fit its header")
        total, done = sum(ref.size for _, ref in pieces), 0
        for start in range(0, len(pieces), 2 * READS_AT_ONCE):
            self._progress(done := done + await self._fill(pieces[start : start + 2 * READS_AT_ONCE]), total)

    async def _fill(self, pieces: Sequence[tuple[list[memoryview], ObjectRef]]) -> int:
        try:
            payloads = await self._bucket_io.read_all(self._donor.peer, [ref for _, ref in pieces])
        except BucketError as error:
            raise RefusedError(str(error)) from None
        for (group, _), payload in zip(pieces, payloads, strict=True):
            for room in group:
                room[:], payload = payload[: room.nbytes], payload[room.nbytes :]
        return sum(ref.size for _, ref in pieces)
