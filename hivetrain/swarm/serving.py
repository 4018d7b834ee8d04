"""Answers other peers' requests for this replica's commits, parts, state and fingerprint."""

import asyncio
import contextlib
import secrets

from hivetrain.errors import CheckpointError
from hivetrain.network.stream import Stream
from hivetrain.protocol import messages, timing
from hivetrain.protocol.wire import Message
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.requests import send_snapshot

# Each is a copy of the whole state in memory.
_SNAPSHOTS_AT_ONCE = 2
_POLL_SECONDS = 0.02


async def _send_heartbeats(stream: Stream) -> None:
    while True:
        await asyncio.sleep(timing.HEARTBEAT_SECONDS)
        stream.send(messages.Heartbeat())


class Serving:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._snapshots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        self._fingerprints = asyncio.Lock()

    async def answer(self, stream: Stream, request: Message) -> None:
        context = self._context
        match request:
            case messages.GetParts(step=step, parts=parts) if update := context.inbox.find(step):
                for part in dict.fromkeys(part for part in parts if part < len(update.payloads)):
                    stream.send(messages.Chunk(), update.payloads[part])
                    await stream.flush()
            case messages.GetCommits(after=after):
                with contextlib.suppress(CheckpointError):
                    for entry in context.log.entries_after(after.step) if after in context.log else ():
                        stream.send(messages.Committed(commit=entry.signed))
                        await stream.flush()
                stream.send(messages.End())
            case messages.GetSnapshot() if self._snapshots.locked() and not context.leads:
                stream.send(messages.Refusal(reason="it is busy with other joiners"))
            case messages.GetSnapshot(min_step=step) if await self._reaches(step):
                await self._send_snapshot(stream)
            case messages.GetFingerprint(min_step=step) if context.leads:
                await self._reaches(step)
                # The seed is drawn only now, so no donor can have made a state to fit it.
                async with self._fingerprints:
                    fingerprint = await context.runtime.loop.run_in_executor(
                        context.runtime.state, context.replica.fingerprint, secrets.token_bytes(32)
                    )
                stream.send(messages.Fingerprinted(fingerprint=context.node.identity.sign(fingerprint)))
            case _:
                stream.send(messages.Refusal(reason="that peer does not have it"))

    async def _send_snapshot(self, stream: Stream) -> None:
        """The leader is every joiner's last resort, so it queues them, and tells them that they are still queued."""
        context = self._context
        reassuring = context.tasks.spawn(_send_heartbeats(stream))
        try:
            async with self._snapshots:
                snapshot = await context.runtime.loop.run_in_executor(context.runtime.state, context.replica.snapshot)
                reassuring.cancel()
                await send_snapshot(stream, snapshot)
        finally:
            reassuring.cancel()

    async def _reaches(self, step: int) -> bool:
        """Give the caller's `step()` a moment to bring the replica there."""
        context = self._context
        deadline = context.runtime.now() + timing.GRACE_SECONDS
        while context.inbox.sync is Sync.IN_SYNC and context.runtime.now() < deadline:
            if context.replica.step >= step:
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False
