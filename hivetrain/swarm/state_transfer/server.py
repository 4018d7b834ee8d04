"""Answers other peers' requests for this replica's commits, parts, state and fingerprint, and their probes."""

import asyncio
import contextlib
from collections.abc import Iterable
from concurrent.futures import Executor

from hivetrain.errors import CheckpointError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Update
from hivetrain.protocol.messages import (
    NOT_HERE,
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
    GetRecentCommits,
    GetSnapshot,
    ObjectRef,
    Refusal,
    Stored,
)
from hivetrain.protocol.probe import Probe
from hivetrain.protocol.sample_hashes import CompareSamples, SampleHashes
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.swarm.fetch_commits import copy_seconds
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer.link_probe import ProbeServer
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.bucket_snapshots import BucketSnapshotServer
from hivetrain.swarm.state_transfer.snapshot_server import SnapshotServer
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.requests import send_heartbeats
from hivetrain.transport.stream import Stream

# Anyone may ask a subnet's leader for its commits, so all who do share this many bytes a second.
_RECENT_COMMITS_RATE = 5e6
_POLL_SECONDS = 0.02


class StateServer:
    def __init__(
        self, peer: Peer, run: RunState, history: History, inbox: Inbox, bucket_io: BucketIO, reader: Executor
    ) -> None:
        self._node, self._runtime, self._peer = peer.node, peer.runtime, peer
        self._run, self._history, self._log = run, history, history.log
        self._replica, self._format, self._inbox = history.replica, history.format, inbox
        self._bucket_io, self._reader = bucket_io, reader
        self._snapshots = SnapshotServer(peer, history, inbox, reader)
        self._bucket_snapshots = BucketSnapshotServer(peer, history, bucket_io, reader)
        self.sample_hashes = SampleHashes(peer.peer_id)
        self._fingerprints = asyncio.Lock()
        self._recent_commits_turn = asyncio.Lock()
        # Each reader holds a whole update in memory.
        self._disk_readers = asyncio.Semaphore(2)

    def start(self) -> None:
        self._peer.requests.update(
            {
                GetParts: self._parts,
                GetCommits: self._commits,
                GetRecentCommits: self._recent_commits,
                GetSnapshot: self._snapshot,
                GetBucketSnapshot: self._bucket_snapshot,
                GetFingerprint: self._fingerprint,
                GetAccounts: self._accounts,
                CompareSamples: self._compare_samples,
                Probe: ProbeServer().answer,
            }
        )

    def close(self) -> None:
        self._snapshots.close()

    async def _parts(self, stream: Stream, request: GetParts) -> None:
        entry = None
        with contextlib.suppress(CheckpointError):
            entry = self._log.entry_at(request.step)
        if entry is not None and request.as_objects and (refs := await self._refs_in_bucket(entry, request.parts)):
            for ref in refs:
                stream.send(Stored(ref=ref))
        elif (update := self._inbox.updates.find(request.step)) is not None or entry is None:
            await _send_parts(stream, update, request)
        else:
            async with self._disk_readers:
                await _send_parts(stream, await self._read_back(entry), request)

    async def _refs_in_bucket(self, entry: Entry, parts: Iterable[int]) -> list[ObjectRef]:
        with contextlib.suppress(BucketError):
            if self._history.bucket.holds(entry.head):
                wanted = _each_once(parts, len(entry.commit.parts))
                return await self._history.bucket.refs(entry, self._format.part_sizes(entry.commit), wanted)
        return []

    async def _read_back(self, entry: Entry) -> Update | None:
        """Read an update from the disk or, for an asker that cannot read it there itself, from the bucket."""
        update = None
        if self._history.state_dir is not None:
            update = await self._runtime.loop.run_in_executor(self._runtime.disk, self._history.stored_update, entry)
        if update is None and (refs := await self._refs_in_bucket(entry, range(len(entry.commit.parts)))):
            with contextlib.suppress(BucketError):
                update = Update(entry, tuple(await self._bucket_io.read_all(self._node.peer_id, refs)))
        return update

    async def _bucket_snapshot(self, stream: Stream, request: GetBucketSnapshot) -> None:
        if self._run.leads and self._history.bucket.max_history and await self._reaches(0):
            await self._bucket_snapshots.send(stream)
        else:
            stream.send(NOT_HERE)

    async def _commits(self, stream: Stream, request: GetCommits) -> None:
        log = self._log
        with contextlib.suppress(CheckpointError):
            for step in range(request.after.step, log.head.step) if request.after in log else ():
                stream.send(Committed(commit=log.signed_at(step + 1)))
                await stream.flush()
        stream.send(End())

    async def _recent_commits(self, stream: Stream, request: GetRecentCommits) -> None:
        log = self._log
        if not self._run.leads:
            return stream.send(NOT_HERE)
        last, known = log.head.step, request.known
        first = max(log.base.step, last - self._run.settings.credit_steps) + 1
        try:
            for step in range(max(first, known.step) if known is not None and known in log else first, last + 1):
                stream.send(Committed(commit=(signed := log.signed_at(step))))
                async with self._recent_commits_turn:
                    await asyncio.sleep(len(signed.body) / _RECENT_COMMITS_RATE)
                await stream.flush()
        except CheckpointError:
            # A rollback has cut the log, and the asker must not take a part of it for the whole.
            return stream.send(NOT_HERE)
        stream.send(End())

    async def _snapshot(self, stream: Stream, request: GetSnapshot) -> None:
        if self._snapshots.can_resume(request):
            await self._snapshots.send(stream, request)
        elif self._snapshots.busy and not self._run.leads:
            stream.send(Refusal(reason="it is busy with other joiners"))
        elif request.resume is None and await self._reaches(request.min_step):
            await self._snapshots.send(stream, request)
        else:
            stream.send(NOT_HERE)

    async def _fingerprint(self, stream: Stream, request: GetFingerprint) -> None:
        if not self._run.leads:
            return stream.send(NOT_HERE)
        heartbeats = asyncio.create_task(send_heartbeats(stream))
        try:
            await self._catch_up_to(min(request.min_step, self._log.head.step))
            # The seed is drawn only now, so no donor can have made a state to fit it.
            async with self._fingerprints:
                fingerprint = await self._runtime.loop.run_in_executor(
                    self._reader, self._replica.fingerprint, self._runtime.random.randbytes(32)
                )
        finally:
            heartbeats.cancel()
        stream.send(Fingerprinted(fingerprint=self._node.identity.sign(fingerprint)))

    async def _accounts(self, stream: Stream, request: GetAccounts) -> None:
        log = self._log
        stream.send(AccountsAt(step=log.head.step, accounts=log.ledger.accounts) if self._run.leads else NOT_HERE)

    async def _compare_samples(self, stream: Stream, request: CompareSamples) -> None:
        stream.send(self.sample_hashes.compare(stream.peer, request.hashes) if self._run.leads else NOT_HERE)

    async def _catch_up_to(self, step: int) -> None:
        """Wait for `step` while the replica advances, since a fingerprint of an earlier one wastes a download."""
        # A coordinator applies nothing while it writes a checkpoint.
        writes_checkpoints = self._history.state_dir is not None
        seconds = copy_seconds(self._run.manifest.blueprint) if writes_checkpoints else timing.GRACE_SECONDS
        while self._replica.step < step and await self._reaches(self._replica.step + 1, seconds):
            pass

    async def _reaches(self, step: int, seconds: float = timing.GRACE_SECONDS) -> bool:
        """Wait for the caller to bring the replica to `step`, and return whether it got there."""
        inbox = self._inbox
        deadline = self._runtime.now() + seconds
        while inbox.sync.in_sync and not inbox.sync.diverged and self._runtime.now() < deadline:
            if self._replica.step >= step:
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
