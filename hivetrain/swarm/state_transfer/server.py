"""Answers other peers' requests for this replica's commits, parts, state and fingerprint, and their probes."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable

from hivetrain.errors import CheckpointError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Update
from hivetrain.protocol.messages import (
    AccountsAt,
    Chunk,
    Committed,
    End,
    Fingerprinted,
    GetAccounts,
    GetBucketSnapshot,
    GetCommits,
    GetFingerprint,
    GetParts,
    GetSnapshot,
    ObjectRef,
    Refusal,
    Stored,
)
from hivetrain.protocol.probe import Probe
from hivetrain.protocol.sample_hashes import CompareSamples
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.peer.link_probe import ProbeServer
from hivetrain.swarm.peer.peer import NOT_HERE
from hivetrain.swarm.state_transfer.bucket_snapshots import BucketSnapshotServer
from hivetrain.swarm.state_transfer.snapshots import SnapshotServer
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.stream import Stream

_POLL_SECONDS = 0.02


class StateServer:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._snapshots = SnapshotServer(context)
        self._bucket_snapshots = BucketSnapshotServer(context)
        self._fingerprints = asyncio.Lock()
        # Each holds a whole update in memory.
        self._disk_readers = asyncio.Semaphore(2)

    def start(self) -> None:
        self._context.peer.requests.update(
            {
                GetParts: self._parts,
                GetCommits: self._commits,
                GetSnapshot: self._snapshot,
                GetBucketSnapshot: self._bucket_snapshot,
                GetFingerprint: self._fingerprint,
                GetAccounts: self._accounts,
                CompareSamples: self._compare_samples,
                Probe: ProbeServer().answer,
            }
        )

    async def _parts(self, stream: Stream, request: GetParts) -> None:
        context, entry = self._context, None
        with contextlib.suppress(CheckpointError):
            entry = context.log.entry_at(request.step)
        if entry is not None and request.as_objects and (refs := await self._refs_in_bucket(entry, request.parts)):
            for ref in refs:
                stream.send(Stored(ref=ref))
        elif (update := context.inbox.find(request.step)) is not None or entry is None:
            await _send_parts(stream, update, request)
        else:
            async with self._disk_readers:
                await _send_parts(stream, await self._read_back(entry), request)

    async def _refs_in_bucket(self, entry: Entry, parts: Iterable[int]) -> list[ObjectRef]:
        context = self._context
        with contextlib.suppress(BucketError):
            if context.bucket_history.holds(entry.head):
                wanted = _each_once(parts, len(entry.commit.parts))
                return await context.bucket_history.refs(entry, context.part_sizes(entry.commit), wanted)
        return []

    async def _read_back(self, entry: Entry) -> Update | None:
        """From the disk or, for a peer that cannot read the bucket itself, from there."""
        context, update = self._context, None
        if context.folder is not None:
            update = await context.runtime.loop.run_in_executor(context.runtime.disk, context.stored_update, entry)
        if update is None and (refs := await self._refs_in_bucket(entry, range(len(entry.commit.parts)))):
            with contextlib.suppress(BucketError):
                update = Update(entry, tuple(await context.bucket_io.read_all(context.peer.peer_id, refs)))
        return update

    async def _bucket_snapshot(self, stream: Stream, request: GetBucketSnapshot) -> None:
        context = self._context
        if context.leads and context.bucket_history.max_history and await self._reaches(0):
            await self._bucket_snapshots.send(stream)
        else:
            stream.send(NOT_HERE)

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
                context.reader, context.replica.fingerprint, secrets.token_bytes(32)
            )
        stream.send(Fingerprinted(fingerprint=context.node.identity.sign(fingerprint)))

    async def _accounts(self, stream: Stream, request: GetAccounts) -> None:
        log = self._context.log
        stream.send(AccountsAt(step=log.head.step, accounts=log.ledger.accounts) if self._context.leads else NOT_HERE)

    async def _compare_samples(self, stream: Stream, request: CompareSamples) -> None:
        context = self._context
        stream.send(context.sample_hashes.compare(stream.peer, request.hashes) if context.leads else NOT_HERE)

    async def _reaches(self, step: int) -> bool:
        """Give the caller's `step()` a moment to bring the replica there."""
        context, inbox = self._context, self._context.inbox
        deadline = context.runtime.now() + timing.GRACE_SECONDS
        while inbox.sync is Sync.IN_SYNC and not inbox.diverged and context.runtime.now() < deadline:
            if context.replica.step >= step:
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False


def _each_once(parts: Iterable[int], count: int) -> list[int]:
    return list(dict.fromkeys(part for part in parts if part < count))


async def _send_parts(stream: Stream, update: Update | None, request: GetParts) -> None:
    if update is None:
        return stream.send(NOT_HERE)
    for part in _each_once(request.parts, len(update.payloads)):
        stream.send(Chunk(), update.payloads[part])
        await stream.flush()
