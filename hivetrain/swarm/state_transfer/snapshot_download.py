"""The joiner's end of a snapshot's transfer, which goes to the disk, and resumes if it breaks.

One donor answers for the snapshot. Other members, the mirrors, send chunks of their own snapshots at the same time,
and a chunk is kept only if it has the hash that the donor listed. So a mirror that lies, is at another step or rounds
differently changes nothing, and a false state has one author.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from hivetrain.durable import cure_for
from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol.messages import Chunk, Contact, End, GetChunk, GetSnapshot, SnapshotHeader
from hivetrain.protocol.wire import Payload, digest
from hivetrain.swarm.fetch_commits import copy_seconds
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.snapshot_file import SnapshotFile, require_fit
from hivetrain.transport.interface import NobodyListensError
from hivetrain.transport.requests import Progress, ask
from hivetrain.transport.stream import MAX_PAYLOAD, RefusedError, Stream

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long a joiner tries to take up a transfer that broke off.
RESUME_SECONDS = 30.0
# How much is asked of one peer at a time. The bytes exceed a donor's window, so that it never waits for a request.
_BYTES_ASKED, _CHUNKS_ASKED = 6 * MAX_PAYLOAD, 256


class NoRoomError(SyncError):
    """This peer's own disk cannot hold the snapshot."""


class SnapshotDownload:
    def __init__(
        self,
        peer: Peer,
        run: RunState,
        donor: Contact,
        min_step: int,
        progress: Progress | None = None,
        mirrors: Sequence[Contact] = (),
    ) -> None:
        self._node, self._runtime, self._run, self._folder = peer.node, peer.runtime, run, peer.folder
        self._donor, self._mirrors = donor, mirrors
        self._min_step = min_step
        self._progress = progress or (lambda done, total: None)
        self._snapshot: SnapshotFile | None = None
        self._has_header = asyncio.Event()
        # The indices of the chunks that have been asked of anyone, and of those that are on the disk.
        self._asked: set[int] = set()
        self._filled: set[int] = set()
        self._filled_bytes = 0
        self._last_progress = 0.0

    async def run(self) -> Any:
        """Download and return the snapshot, whose tensors are on the disk until `close`. Only its size is checked."""
        # All are asked at once, so that their snapshots are of the same step, and the run waits for them only once.
        mirrors = [asyncio.create_task(self._receive_from_mirror(mirror)) for mirror in self._mirrors]
        try:
            try:
                await self._receive_all()
            finally:
                for task in mirrors:
                    task.cancel()
            if mirrors:
                await asyncio.wait(mirrors)
                # A mirror's last write must not land after the snapshot has been checked.
                await self._on_disk(tuple)
            assert self._snapshot is not None
            return self._snapshot.tree()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if (snapshot := self._snapshot) is not None:
            self._snapshot = None
            self._runtime.disk.submit(snapshot.close)

    async def _receive_all(self) -> None:
        while True:
            try:
                return await self._receive()
            except (NobodyListensError, RefusedError):
                raise
            except NetworkError:
                if not self._filled or self._runtime.now() - self._last_progress > RESUME_SECONDS:
                    raise
            await asyncio.sleep(0.5)

    async def _receive(self) -> None:
        resume = self._snapshot.header.id if self._snapshot is not None else None
        request = GetSnapshot(min_step=self._min_step, resume=resume, with_hashes=bool(self._mirrors))
        async with ask(self._node, self._donor, request) as stream:
            header = await self._await_header(stream)
            snapshot = await self._make_room(header) if self._snapshot is None else self._snapshot
            if header != snapshot.header:
                raise RefusedError("it no longer has the snapshot that it began to send")
            self._has_header.set()
            await self._fetch(stream, snapshot, self._chunks_for_donor(snapshot), is_mirror=False)

    async def _receive_from_mirror(self, mirror: Contact) -> None:
        try:
            async with ask(self._node, mirror, GetSnapshot(min_step=self._min_step, as_mirror=True)) as stream:
                header = await self._await_header(stream)
                await self._has_header.wait()
                snapshot = self._snapshot
                assert snapshot is not None
                if header.tensors != snapshot.header.tensors or len(snapshot.header.hashes) != len(snapshot):
                    raise ProtocolError("its snapshot does not have the donor's layout")
                # Mirrors work from the end, so that they rarely hold a chunk that the donor has reached.
                shared = (
                    i for i in reversed(range(len(snapshot))) if snapshot.spans[i].start not in snapshot.local_span
                )
                await self._fetch(stream, snapshot, (i for i in shared if i not in self._asked), is_mirror=True)
        except (NetworkError, ProtocolError, SyncError) as error:
            logger.info("Downloading the state without the help of %s (%s)", mirror.peer, error)

    def _chunks_for_donor(self, snapshot: SnapshotFile) -> Iterator[int]:
        """Yield those that nobody was asked for, and then those that are overdue, so that no mirror is waited for."""
        left_to_others = []
        for index in range(len(snapshot)):
            if index in self._asked:
                left_to_others.append(index)
            else:
                yield index
        yield from (index for index in left_to_others if index not in self._filled)

    async def _fetch(self, stream: Stream, snapshot: SnapshotFile, wanted: Iterator[int], is_mirror: bool) -> None:
        awaited: deque[int] = deque()
        awaited_bytes = 0
        while True:
            while awaited_bytes < _BYTES_ASKED and len(awaited) < _CHUNKS_ASKED:
                if (index := next(wanted, None)) is None:
                    break
                stream.send(GetChunk(index=index))
                self._asked.add(index)
                awaited.append(index)
                awaited_bytes += len(snapshot.spans[index])
            if not awaited:
                break
            size = len(snapshot.spans[index := awaited.popleft()])
            awaited_bytes -= size
            # Whole chunks only, each within a deadline, so that a trickle does not count as progress.
            _, chunk = await stream.expect(Chunk, size)
            if chunk.nbytes != size:
                raise ProtocolError(f"{stream.peer} sent a chunk of the wrong size")
            await self._keep(snapshot, index, chunk, snapshot.header.hashes[index] if is_mirror else None)
            stream.send(Chunk())
        stream.send(End())
        with contextlib.suppress(NetworkError):
            await stream.flush()

    async def _keep(self, snapshot: SnapshotFile, index: int, chunk: Payload, expected: bytes | None) -> None:
        def write() -> None:
            if expected is not None and digest(chunk) != expected:
                raise ProtocolError("its bytes differ from the donor's, as on unlike hardware or at another step")
            snapshot.file.write(snapshot.spans[index].start, chunk)

        await self._on_disk(write)
        if index not in self._filled:
            self._filled.add(index)
            self._filled_bytes += chunk.nbytes
        self._last_progress = self._runtime.now()
        self._progress(self._filled_bytes, snapshot.nbytes)

    async def _await_header(self, stream: Stream) -> SnapshotHeader:
        seconds = None if stream.peer == self._run.leader.peer else copy_seconds(self._run.manifest.blueprint)
        try:
            async with asyncio.timeout(seconds):
                while not isinstance(message := (await stream.answer())[0], SnapshotHeader):
                    pass
        except TimeoutError:
            raise NetworkError(f"{stream.peer} did not begin its snapshot in {seconds:.0f} s") from None
        return message

    async def _make_room(self, header: SnapshotHeader) -> SnapshotFile:
        require_fit(header, self._run.manifest.blueprint)
        snapshot = self._snapshot = await self._on_disk(SnapshotFile, header, self._folder)
        return snapshot

    async def _on_disk(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._runtime.loop.run_in_executor(self._runtime.disk, function, *arguments)
        except OSError as error:
            raise NoRoomError(f"this peer's disk cannot hold it ({error.strerror}); {cure_for(error)}") from None
