"""Answers other peers' requests for this replica's commits, parts, state and fingerprint."""

import asyncio
import contextlib
import secrets

from hivetrain.errors import CheckpointError
from hivetrain.network.stream import Stream
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Update
from hivetrain.protocol.messages import (
    Chunk,
    Committed,
    End,
    Fingerprinted,
    GetCommits,
    GetFingerprint,
    GetParts,
    GetSnapshot,
    Refusal,
)
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.peer import NOT_HERE
from hivetrain.swarm.snapshots import SnapshotServer

_POLL_SECONDS = 0.02


class Serving:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._snapshots = SnapshotServer(context)
        self._fingerprints = asyncio.Lock()
        # Each holds a whole update in memory.
        self._disk_readers = asyncio.Semaphore(2)

    def start(self) -> None:
        self._context.peer.requests.update(
            {
                GetParts: self._parts,
                GetCommits: self._commits,
                GetSnapshot: self._snapshot,
                GetFingerprint: self._fingerprint,
            }
        )

    async def _parts(self, stream: Stream, request: GetParts) -> None:
        context = self._context
        update = context.inbox.find(request.step)
        if update is not None or context.folder is None:
            return await _send_parts(stream, update, request)
        async with self._disk_readers:
            with contextlib.suppress(CheckpointError):
                entry = context.log.entry_at(request.step)
                update = await context.runtime.loop.run_in_executor(context.runtime.disk, context.stored_update, entry)
            await _send_parts(stream, update, request)

    async def _commits(self, stream: Stream, request: GetCommits) -> None:
        log = self._context.log
        with contextlib.suppress(CheckpointError):
            for step in range(request.after.step, log.head.step) if request.after in log else ():
                stream.send(Committed(commit=log.signed_at(step + 1)))
                await stream.flush()
        stream.send(End())

    async def _snapshot(self, stream: Stream, request: GetSnapshot) -> None:
        if self._snapshots.can_resume(request):
            await self._snapshots.send(stream, request)
        elif self._snapshots.busy and not self._context.leads:
            stream.send(Refusal(reason="it is busy with other joiners"))
        elif request.resume is None and await self._reaches(request.min_step):
            await self._snapshots.send(stream, request)
        else:
            stream.send(NOT_HERE)

    async def _fingerprint(self, stream: Stream, request: GetFingerprint) -> None:
        context = self._context
        if not context.leads:
            return stream.send(NOT_HERE)
        await self._reaches(request.min_step)
        # The seed is drawn only now, so no donor can have made a state to fit it.
        async with self._fingerprints:
            fingerprint = await context.runtime.loop.run_in_executor(
                context.runtime.state, context.replica.fingerprint, secrets.token_bytes(32)
            )
        stream.send(Fingerprinted(fingerprint=context.node.identity.sign(fingerprint)))

    async def _reaches(self, step: int) -> bool:
        """Give the caller's `step()` a moment to bring the replica there."""
        context, inbox = self._context, self._context.inbox
        deadline = context.runtime.now() + timing.GRACE_SECONDS
        while inbox.sync is Sync.IN_SYNC and not inbox.diverged and context.runtime.now() < deadline:
            if context.replica.step >= step:
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False


async def _send_parts(stream: Stream, update: Update | None, request: GetParts) -> None:
    if update is None:
        return stream.send(NOT_HERE)
    for part in dict.fromkeys(part for part in request.parts if part < len(update.payloads)):
        stream.send(Chunk(), update.payloads[part])
        await stream.flush()
