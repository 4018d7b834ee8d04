"""A copy of the run's state in the leader's bucket. It is written when a joiner asks, and serves many."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.messages import MAX_SPAN, GetBucketSnapshot, ObjectRef, Refusal, SnapshotHeader, Stored
from hivetrain.swarm.buckets.bucket_io import READS_AT_ONCE, BucketIO
from hivetrain.swarm.buckets.history import name_of
from hivetrain.swarm.history import History
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.snapshot_download import SnapshotDownload
from hivetrain.swarm.state_transfer.snapshot_file import SnapshotFile, write_snapshot
from hivetrain.swarm.state_transfer.snapshot_server import refuse_for_the_disk
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.requests import Progress, ask, send_heartbeats
from hivetrain.transport.runtime import in_thread
from hivetrain.transport.stream import RefusedError, Stream


@dataclass(frozen=True)
class _Copy:
    head: Head
    header: SnapshotHeader
    spans: list[tuple[int, int, bytes]]

    @property
    def name(self) -> str:
        return name_of("state", self.head)


def _reads(snapshot: SnapshotFile) -> Iterator[range]:
    """Group consecutive chunks into reads. The writer and the reader compute the same groups."""
    start = 0
    for span in snapshot.spans:
        if span.stop - start > MAX_SPAN:
            yield range(start, start := span.start)
    if start < snapshot.nbytes:
        yield range(start, snapshot.nbytes)


def _hashed_reads(snapshot: SnapshotFile) -> list[tuple[int, int, bytes]]:
    return [(span.start, len(span), snapshot.hash_of(span)) for span in _reads(snapshot)]


class BucketSnapshotServer:
    """Runs on the event loop."""

    def __init__(self, peer: Peer, history: History, bucket_io: BucketIO, reader: Executor) -> None:
        self._peer, self._runtime, self._history, self._log = peer, peer.runtime, history, history.log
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
        except OSError as error:
            return refuse_for_the_disk(stream, error)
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
        loop = self._runtime.loop
        head, snapshot = await loop.run_in_executor(self._reader, write_snapshot, self._replica, self._peer.folder)
        try:
            copy = _Copy(head, snapshot.header, await in_thread(_hashed_reads, snapshot))
            try:
                await self._bucket_io.write(copy.name, snapshot, size=snapshot.nbytes)
            finally:
                # Track the object even on failure, since a write may land after its deadline.
                self._history.bucket.adopt(copy.name, copy.head.step)
        finally:
            self._runtime.disk.submit(snapshot.close)
        return copy


class BucketSnapshotDownload(SnapshotDownload):
    def __init__(self, peer: Peer, run: RunState, bucket_io: BucketIO, progress: Progress) -> None:
        super().__init__(peer, run, run.leader, 0, progress)
        self._bucket_io = bucket_io

    async def _receive(self) -> None:
        async with ask(self._node, self._donor, GetBucketSnapshot()) as stream:
            snapshot = await self._make_room(await self._await_header(stream))
            reads = [(span, (await stream.expect(Stored))[0].ref) for span in _reads(snapshot)]
        if any(ref.size != len(span) for span, ref in reads):
            raise ProtocolError(f"{stream.peer} announced a state that does not fit its header")
        for start in range(0, len(reads), 2 * READS_AT_ONCE):
            await self._fill(snapshot, reads[start : start + 2 * READS_AT_ONCE])

    async def _fill(self, snapshot: SnapshotFile, reads: Sequence[tuple[range, ObjectRef]]) -> None:
        try:
            payloads = await self._bucket_io.read_all(self._donor.peer, [ref for _, ref in reads])
        except BucketError as error:
            raise RefusedError(str(error)) from None
        for (span, _), payload in zip(reads, payloads, strict=True):
            await self._on_disk(snapshot.file.write, span.start, payload)
            self._progress(span.stop, snapshot.nbytes)
