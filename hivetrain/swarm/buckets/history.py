"""The recent steps that a leader keeps in its bucket: an object for each, with its parts end to end."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections import deque
from collections.abc import Sequence

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Commit, Entry, Head, Update
from hivetrain.protocol.messages import ObjectRef
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.runtime import in_thread

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(history|state)/(?P<step>[0-9]{1,19})-[0-9a-f]{16}(\.partial)?")
_SMALLEST_QUEUE_BYTES = 32 << 20
_RETRY_SECONDS = 1.0


def name_of(kind: str, head: Head) -> str:
    """Name an object by its step and commit hash, so that one from an abandoned branch is never mistaken for it."""
    return f"{kind}/{head.step}-{head.hash.hex()[:16]}"


class BucketHistory:
    """Runs on the event loop. Without a bucket it holds nothing."""

    def __init__(self, run: RunState, update_format: UpdateFormat, bucket_io: BucketIO, max_history: int) -> None:
        self.max_history = max_history if bucket_io.bucket is not None else 0
        self._run, self._format, self._bucket_io = run, update_format, bucket_io
        # The step of each object.
        self._steps: dict[str, int] = {}
        self._queue: deque[Update] = deque()
        self._newest = 0
        self._is_listed = False
        self._has_work, self._is_idle = asyncio.Event(), asyncio.Event()
        self._is_idle.set()

    async def start(self) -> None:
        """Start the writer, and wait briefly for it to list what an earlier process left, which a joiner may need."""
        if self._bucket_io.bucket is not None:
            self._run.tasks.spawn(self._work())
            self._wake()
            await self.settle()

    async def settle(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), timing.GRACE_SECONDS)

    def add(self, update: Update) -> None:
        """Queue the update for the bucket if this peer leads. A former leader only goes on deleting its old objects."""
        if self._bucket_io.bucket is None:
            return
        self._newest = update.entry.commit.step
        if self._run.leads and self.max_history:
            self._queue.append(update)
            budget = max(_SMALLEST_QUEUE_BYTES, 2 * self._format.largest_update_bytes)
            # If the bucket is slower than the run, skip steps rather than slow the run or fill the memory.
            while len(self._queue) > min(self.max_history, budget // update.size):
                self._queue.popleft()
        self._wake()

    def adopt(self, name: str, step: int) -> None:
        """Track an object, so that it is deleted once its step is old."""
        self._steps[name] = step

    def has(self, name: str) -> bool:
        return name in self._steps

    def holds(self, head: Head) -> bool:
        return self.has(name_of("history", head))

    async def refs(self, entry: Entry, sizes: Sequence[int], parts: Sequence[int]) -> list[ObjectRef]:
        return await self._bucket_io.refs(name_of("history", entry.head), _spans(entry.commit, sizes, parts))

    def _wake(self) -> None:
        self._is_idle.clear()
        self._has_work.set()

    async def _work(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            try:
                await self._catch_up()
            except BucketError as error:
                logger.debug("The history in the bucket is behind: %s", error)
                # A write may land after its deadline, and a deletion may have failed.
                self._is_listed = False
                self._is_idle.set()
                await asyncio.sleep(_RETRY_SECONDS)
                if self._queue:
                    self._wake()
            if not self._has_work.is_set():
                self._is_idle.set()

    async def _catch_up(self) -> None:
        bucket, prefix = self._bucket_io.bucket, self._bucket_io.prefix
        assert bucket is not None
        if not self._is_listed:
            names = await in_thread(bucket.names, prefix)
            self._steps.update({name: int(found["step"]) for name in names if (found := _NAME.fullmatch(name))})
            self._is_listed = True
        for update in list(self._queue):
            await self._bucket_io.write(name := name_of("history", update.entry.head), update.payloads)
            self.adopt(name, update.entry.commit.step)
            if self._queue and self._queue[0] is update:
                self._queue.popleft()
        old = {name: step for name, step in self._steps.items() if step <= self._newest - self.max_history}
        for name in old:
            del self._steps[name]
        if old:
            await in_thread(bucket.delete, prefix, list(old))


def _spans(commit: Commit, sizes: Sequence[int], parts: Sequence[int]) -> list[tuple[int, int, bytes]]:
    offsets = [0, *itertools.accumulate(sizes)]
    return [(offsets[part], sizes[part], commit.parts[part].hash) for part in parts]
