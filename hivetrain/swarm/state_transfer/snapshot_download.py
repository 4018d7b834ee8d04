"""The joiner's end of a snapshot's transfer, which goes to the disk, and resumes if it breaks."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from hivetrain.durable import cure_for
from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol.messages import Chunk, Contact, GetSnapshot, SnapshotHeader
from hivetrain.swarm.fetch_commits import copy_seconds
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.snapshot_file import SnapshotFile, require_fit
from hivetrain.transport.interface import NobodyListensError
from hivetrain.transport.requests import Progress, ask
from hivetrain.transport.stream import RefusedError, Stream

T = TypeVar("T")

# How long a joiner tries to take up a transfer that broke off.
RESUME_SECONDS = 30.0


class NoRoomError(SyncError):
    """This peer's own disk cannot hold the snapshot."""


class SnapshotDownload:
    def __init__(
        self, peer: Peer, run: RunState, donor: Contact, min_step: int, progress: Progress | None = None
    ) -> None:
        self._node, self._runtime, self._run, self._folder = peer.node, peer.runtime, run, peer.folder
        self._donor = donor
        self._min_step = min_step
        self._progress = progress or (lambda done, total: None)
        self._snapshot: SnapshotFile | None = None
        self._filled = 0
        self._last_progress = 0.0

    async def run(self) -> Any:
        """Download and return the snapshot, whose tensors are on the disk until `close`. Only its size is checked."""
        try:
            await self._receive_all()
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
        request = GetSnapshot(min_step=self._min_step, resume=resume, offset=self._filled)
        async with ask(self._node, self._donor, request) as stream:
            header = await self._await_header(stream)
            snapshot = await self._make_room(header) if self._snapshot is None else self._snapshot
            if header != snapshot.header:
                raise RefusedError("it no longer has the snapshot that it began to send")
            for span in snapshot.spans[self._filled :]:
                # Whole chunks only, each within a deadline, so that a trickle does not count as progress.
                _, chunk = await stream.expect(Chunk, len(span))
                if chunk.nbytes != len(span):
                    raise ProtocolError(f"{stream.peer} sent a chunk of the wrong size")
                await self._on_disk(snapshot.file.write, span.start, chunk)
                stream.send(Chunk())
                self._filled, self._last_progress = self._filled + 1, self._runtime.now()
                self._progress(span.stop, snapshot.nbytes)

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
