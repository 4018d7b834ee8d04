"""Moves a run's bytes into this peer's bucket and out of others', off the event loop and within deadlines."""

import asyncio
import contextlib
import logging
import re
import secrets
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hivetrain.protocol import timing
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import ObjectRef, Plan
from hivetrain.protocol.wire import Payload, digest
from hivetrain.swarm.buckets.timeouts import BucketTimeout, RetryBackoff, background_timeout
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.object_store.access import prefix_of
from hivetrain.transport.object_store.bucket import PIECE_BYTES, BucketError
from hivetrain.transport.runtime import TICK_SECONDS, Tasks, in_thread

logger = logging.getLogger(__name__)

READS_AT_ONCE = 3
# Small writes are limited by the store's latency and large ones by the link, so more small ones run at once.
_SMALL_WRITES_AT_ONCE, _LARGE_WRITES_AT_ONCE, _LARGE = 16, 3, 256 << 10
# A write and a read each get this share of a reducer's timeout, which leaves time to send the part directly.
_SHARE_OF_TIMEOUT = 0.4
_ROUNDS_KEPT = 2
_SWEEP_SECONDS = 2.0
_MOST_READING_THREADS = 256
_PART = re.compile(r"(?P<name>[0-9a-f]{24})(\.partial)?")


@dataclass(eq=False)
class OutgoingPart:
    """A part that is written once, however many peers it goes to."""

    payload: Payload
    is_mean: bool = False
    name: str = field(default_factory=lambda: f"parts/{secrets.token_hex(12)}")
    # The task that writes the part. Its result is None if the part has to be sent directly.
    stored: asyncio.Task[ObjectRef | None] | None = None


@dataclass
class _Source:
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(READS_AT_ONCE))
    threads: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(2 * READS_AT_ONCE))
    backoff: RetryBackoff = field(default_factory=RetryBackoff)
    pace: BucketTimeout = field(default_factory=BucketTimeout)
    why: str = ""


class BucketIO:
    """Runs on the event loop."""

    def __init__(self, peer: Peer, manifest: Manifest, tasks: Tasks) -> None:
        self.bucket = peer.objects.own
        self.prefix = prefix_of(manifest.genesis, peer.peer_id)
        # For each part's name, how many peers have yet to say that they have read it.
        self.awaited = Counter[str]()
        self._peer = peer
        self._manifest = manifest
        self.tasks = tasks
        self.now = peer.runtime.now
        self._writes: dict[tuple[bool, int], asyncio.Semaphore] = {}
        self._threads = threading.Semaphore(_MOST_READING_THREADS)
        self._backoff, self._pace = RetryBackoff(), BucketTimeout()
        self._sources: dict[str, _Source] = {}
        self._reducers, self._round, self._rounds_seen = 1, 0, 0
        # For each part's name, the value of `_rounds_seen` when it was written.
        self._written: dict[str, int] = {}
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def can_store(self) -> bool:
        return self.bucket is not None and self.now() >= self._backoff.until

    def planned(self, plan: Plan) -> None:
        self._rounds_seen += plan.round != self._round
        self._reducers, self._round = len(plan.reducers), plan.round

    def _seconds_in_a_round(self, size: int, pace: BucketTimeout) -> float:
        ceiling = self._manifest.settings.averaging_timeout
        return pace.limit(size, _SHARE_OF_TIMEOUT * timing.part_timeout(size, self._reducers, ceiling))

    def store(self, outgoing: OutgoingPart) -> asyncio.Task[ObjectRef | None]:
        outgoing.stored = outgoing.stored or self.tasks.spawn(self._store(outgoing))
        self._sweeper = self._sweeper or self.tasks.spawn(self._keep_sweeping())
        return outgoing.stored

    async def _store(self, outgoing: OutgoingPart) -> ObjectRef | None:
        size = outgoing.payload.nbytes
        slots = _LARGE_WRITES_AT_ONCE if size >= _LARGE else _SMALL_WRITES_AT_ONCE
        # Means do not queue behind this peer's whole contribution, since everyone waits for them.
        async with self._writes.setdefault((outgoing.is_mean, slots), asyncio.Semaphore(slots)):
            self._written[outgoing.name], started = self._rounds_seen, self.now()
            try:
                await self.write(outgoing.name, [outgoing.payload], self._seconds_in_a_round(size, self._pace))
                self._pace.took(self.now() - started, size)
                return (await self.refs(outgoing.name, [(0, size, digest(outgoing.payload))]))[0]
            except BucketError:
                self._pace.forget()
                return None

    async def write(self, name: str, chunks: Sequence[Payload], seconds: float | None = None, size: int = 0) -> None:
        """Write an object to this peer's bucket. The timeout of `seconds` applies to each piece of a large object.

        Give the `size` of chunks that are read from the disk, so that they are not read on the event loop.
        """
        size, moved = size or sum(chunk.nbytes for chunk in chunks), threading.Event()
        if self.bucket is None or not self.can_store:
            raise BucketError("the bucket has just failed")
        if (throttle := self._peer.node.traffic.throttle) is not None:
            # The store's client cannot be throttled, so wait for the whole object's bandwidth before writing.
            for start in range(0, size, throttle.turn_bytes):
                await asyncio.sleep(throttle.reserve(min(throttle.turn_bytes, size - start)))
        writing = asyncio.ensure_future(in_thread(self.bucket.write, f"{self.prefix}/{name}", chunks, moved.set))
        try:
            while not (await asyncio.wait([writing], timeout=seconds or background_timeout(min(size, PIECE_BYTES))))[0]:
                if not moved.is_set():
                    raise BucketError("it is too slow")
                moved.clear()
            await writing
        except BucketError as error:
            if not self._backoff.seconds:
                logger.warning("Cannot write to the bucket (%s); parts go directly until it works again", error)
            self._backoff.failed(self.now())
            raise
        finally:
            writing.cancel()
        self._backoff.worked()
        self._peer.node.traffic.sent += size

    async def refs(self, name: str, spans: Sequence[tuple[int, int, bytes]]) -> list[ObjectRef]:
        """Return references to one of this peer's objects: one for each offset, size and hash in `spans`."""
        objects = self._peer.objects
        link = await in_thread(objects.link_to, f"{self.prefix}/{name}")
        where = {"bucket": objects.announced, "name": name, "link": link}
        try:
            return [ObjectRef.model_validate({**where, "offset": o, "size": n, "hash": h}) for o, n, h in spans]
        except ValueError:
            raise BucketError("its URL or its link is too long to announce") from None

    async def read(self, owner: str, ref: ObjectRef, in_a_round: bool = False) -> Payload:
        """Read an object. Raises BucketError on failure, and at once while backing off from `owner`'s bucket."""
        source = self._sources.setdefault(owner, _Source())
        async with source.slots:
            if (started := self.now()) < source.backoff.until:
                raise BucketError(source.why)
            longest_wait = background_timeout(READS_AT_ONCE * ref.size)
            seconds = self._seconds_in_a_round(ref.size, source.pace) if in_a_round else longest_wait
            try:
                async with asyncio.timeout(seconds):
                    payload = await in_thread(self._read_in_thread, owner, source, ref, seconds)
            except (BucketError, TimeoutError) as error:
                source.why = str(error) or "it comes too slowly"
                if not source.backoff.seconds:
                    logger.warning("Cannot read an object of %s (%s); asking for it directly", owner, source.why)
                source.backoff.failed(self.now())
                source.pace.forget()
                raise BucketError(source.why) from None
        source.backoff.worked()
        source.pace.took(self.now() - started, ref.size)
        self._peer.node.traffic.received += ref.size
        return payload

    def _read_in_thread(self, owner: str, source: _Source, ref: ObjectRef, seconds: float) -> Payload:
        """Read with a limit on threads, since a server can hold a thread and a socket long after the read timed out."""
        with contextlib.ExitStack() as held:
            for threads in (source.threads, self._threads):
                if not threads.acquire(blocking=False):
                    raise BucketError("earlier reads have not ended")
                held.callback(threads.release)
            return self._peer.objects.read(prefix_of(self._manifest.genesis, owner), ref, seconds)

    async def read_all(self, owner: str, refs: Sequence[ObjectRef]) -> list[Payload]:
        reads = [asyncio.ensure_future(self.read(owner, ref)) for ref in refs]
        try:
            return await asyncio.gather(*reads)
        finally:
            for read in reads:
                read.cancel()

    async def _keep_sweeping(self) -> None:
        swept_at = None
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            if swept_at != (swept_at := self._rounds_seen):
                kept = self._written.items()
                self._written = {name: at for name, at in kept if swept_at - at < _ROUNDS_KEPT or name in self.awaited}
                await self._sweep()

    async def _sweep(self) -> None:
        """Delete old parts. Listing the bucket also finds those of an earlier process, and writes that landed late."""
        assert self.bucket is not None
        folder = f"{self.prefix}/parts"
        try:
            found = map(_PART.fullmatch, await in_thread(self.bucket.names, folder))
            old = [part[0] for part in found if part and f"parts/{part['name']}" not in self._written]
            await in_thread(self.bucket.delete, folder, old)
        except BucketError as error:
            logger.debug("Cannot delete old parts: %s", error)

    async def close(self) -> None:
        """Give readers a moment, and delete this peer's parts."""
        if self._sweeper is None:
            return
        self._sweeper.cancel()
        deadline = self.now() + timing.STALL_SECONDS
        while self.awaited and self.now() < deadline:
            await asyncio.sleep(TICK_SECONDS / 10)
        self._backoff.until = float("inf")
        self._written.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._sweep(), timing.GRACE_SECONDS)
