"""A data stream whose parts may travel through a bucket. If the bucket fails, they go on the stream instead."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from hivetrain.errors import ProtocolError
from hivetrain.protocol.messages import Collected, ObjectRef, Stored
from hivetrain.protocol.wire import Message, Payload, decode_message
from hivetrain.swarm.buckets.bucket_io import READS_AT_ONCE, BucketIO, OutgoingPart
from hivetrain.swarm.buckets.timeouts import RetryBackoff
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.stream import MAX_PAYLOAD, Stream

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

_MAX_MESSAGE = 1 << 16
_UPDATES_ON_THE_WAY = 2
# Every object counts as at least this large, so that a limit on bytes also limits the number of objects.
_LEAST_BYTES = 1024


class DataStream(Generic[M]):
    """Hands each part, a message of `kind`, to `take`. An object may overtake another, but never an earlier message."""

    def __init__(
        self,
        bucket_io: BucketIO,
        update_format: UpdateFormat,
        stream: Stream,
        kind: type[M],
        wants: Callable[[M], bool],
        take: Callable[[M, Payload], None],
    ) -> None:
        self.stream = stream
        self._bucket_io = bucket_io
        self._kind, self._wants, self._take = kind, wants, take
        self._budget = _UPDATES_ON_THE_WAY * update_format.largest_update_bytes + MAX_PAYLOAD
        self._offered: dict[str, tuple[bytes, Payload]] = {}
        self._offered_bytes = self._collecting_bytes = 0
        self._backoff = RetryBackoff()
        self._slots = asyncio.Semaphore(READS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_collecting(self) -> bool:
        return self._collecting_bytes > 0

    def send(self, message: bytes, outgoing: OutgoingPart | None = None) -> None:
        if self.stream.queued + self._offered_bytes > self._budget:
            # The peer has stopped reading. It can still fetch what it lacks from the leader.
            self.stream.close()
        if outgoing is None or not self._goes_as_object(outgoing):
            return self.stream.send(message, None if outgoing is None else outgoing.payload)
        self._offered[outgoing.name] = message, outgoing.payload
        self._offered_bytes += outgoing.payload.nbytes
        self._bucket_io.awaited[outgoing.name] += 1
        self._own(self._bucket_io.tasks.spawn(self._announce(message, outgoing)))

    def _goes_as_object(self, outgoing: OutgoingPart) -> bool:
        is_open = not self.stream.closed and self._bucket_io.now() >= self._backoff.until
        return (
            self._bucket_io.can_store and is_open and outgoing.payload.nbytes > 0 and outgoing.name not in self._offered
        )

    async def _announce(self, message: bytes, outgoing: OutgoingPart) -> None:
        if (ref := await asyncio.shield(self._bucket_io.store(outgoing))) is not None:
            self.stream.send(Stored(ref=ref, message=message))
        else:
            self._settle(outgoing.name, resend=True)

    def _settle(self, name: str, resend: bool) -> None:
        if (offer := self._offered.pop(name, None)) is None:
            return
        self._offered_bytes -= offer[1].nbytes
        self._bucket_io.awaited[name] -= 1
        if not self._bucket_io.awaited[name]:
            del self._bucket_io.awaited[name]
        if resend:
            self.stream.send(*offer)

    async def receive(self) -> Message:
        """Receive until a message comes that is not a part, and return it."""
        while True:
            message, payload = await self.stream.receive(_MAX_MESSAGE, MAX_PAYLOAD)
            if isinstance(message, self._kind):
                self._take(message, payload)
            elif isinstance(message, Stored):
                self._expect(decode_message(message.message), message.ref)
            elif isinstance(message, Collected):
                if message.failed:
                    self._backoff.failed(self._bucket_io.now())
                else:
                    self._backoff.worked()
                self._settle(message.name, resend=message.failed)
            else:
                return message

    def _expect(self, message: Message, ref: ObjectRef) -> None:
        if not isinstance(message, self._kind) or ref.size > MAX_PAYLOAD:
            raise ProtocolError(f"{self.stream.peer} announced an object that is not a part")
        if self._collecting_bytes + self.stream.queued > 2 * self._budget:
            raise ProtocolError(f"{self.stream.peer} announced more objects than a round has")
        self._collecting_bytes += max(ref.size, _LEAST_BYTES)
        self._own(self._bucket_io.tasks.spawn(self._collect(message, ref)))

    async def _collect(self, message: M, ref: ObjectRef) -> None:
        failed = False
        try:
            async with self._slots:
                # Check just before the read, so that announcing one part many times does not get it read many times.
                if self._wants(message):
                    self._take(message, await self._bucket_io.read(self.stream.peer, ref, in_a_round=True))
        except BucketError:
            failed = True
        except ProtocolError as error:
            logger.debug("Closing the data stream of %s: %s", self.stream.peer, error)
            self.stream.close()
        finally:
            self._collecting_bytes -= max(ref.size, _LEAST_BYTES)
        self.stream.send(Collected(name=ref.name, failed=failed))

    def _own(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for name in list(self._offered):
            self._settle(name, resend=False)
        self.stream.close()
