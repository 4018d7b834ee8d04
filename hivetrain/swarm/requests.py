"""Both ends of the one-off requests: files, commits and parts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from hivetrain.errors import ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Head
from hivetrain.protocol.manifest import Blueprint, FileRef
from hivetrain.protocol.messages import (
    Chunk,
    Committed,
    Contact,
    GetCommits,
    GetFile,
    GetParts,
    Heartbeat,
    ObjectRef,
    Stored,
)
from hivetrain.protocol.wire import PROTOCOL_VERSION, Message, Payload, digest
from hivetrain.transport.libp2p.node import DIAL_SECONDS, Node
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.stream import FRAME_SECONDS, MAX_PAYLOAD, Stream

# The first is the same in every release, so that peers of two versions can tell each other so.
REQUEST_PROTOCOL = "/hivetrain/request"
CONTROL_PROTOCOL = f"/hivetrain/{PROTOCOL_VERSION}/control"
DATA_PROTOCOL = f"/hivetrain/{PROTOCOL_VERSION}/data"

Progress = Callable[[int, int], None]
# Takes the objects' owner, and gives bytes that match each hash.
ReadObjects = Callable[[str, Sequence[ObjectRef]], Awaitable[list[Payload]]]

_SLOWEST_COPY_RATE = 50e6


@contextlib.asynccontextmanager
async def ask(node: Node, contact: Contact, request: Message, seconds: float = DIAL_SECONDS) -> AsyncIterator[Stream]:
    with contextlib.closing(await node.open(contact, REQUEST_PROTOCOL, seconds)) as stream:
        stream.send(request)
        yield stream


async def send_bytes(stream: Stream, data: memoryview) -> None:
    for start in range(0, data.nbytes, MAX_PAYLOAD):
        stream.send(Chunk(), data[start : start + MAX_PAYLOAD])
        await stream.flush()


async def _receive_bytes(stream: Stream, size: int) -> AsyncIterator[Payload]:
    """Whole chunks only, each within a deadline, so that a trickle does not count as progress."""
    for start in range(0, size, MAX_PAYLOAD):
        expected = min(MAX_PAYLOAD, size - start)
        _, chunk = await stream.expect(Chunk, expected)
        if chunk.nbytes != expected:
            raise ProtocolError(f"{stream.peer} sent a chunk of the wrong size")
        yield chunk


async def send_heartbeats(stream: Stream) -> None:
    while True:
        await asyncio.sleep(timing.HEARTBEAT_SECONDS)
        stream.send(Heartbeat())


async def send_file(stream: Stream, path: Path, offset: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(MAX_PAYLOAD):
            await send_bytes(stream, memoryview(chunk))


async def download_file(
    node: Node, source: Contact, ref: FileRef, draft: Path, progress: Callable[[int], None]
) -> None:
    """Add to `draft` the bytes that it lacks. They are not checked."""
    with draft.open("ab") as file:
        async with ask(node, source, GetFile(hash=ref.hash, offset=file.tell())) as stream:
            async for chunk in _receive_bytes(stream, ref.size - file.tell()):
                file.write(chunk)
                progress(file.tell())


async def download_commits(
    node: Node, source: Contact, may_lead: Callable[[str], bool], after: Head, seconds: float
) -> list[Entry]:
    entries: list[Entry] = []
    async with ask(node, source, GetCommits(after=after), seconds) as stream:
        while isinstance(message := (await stream.answer(seconds=seconds))[0], Committed):
            if not may_lead(message.commit.signer.peer_id):
                raise ProtocolError(f"{source.peer} sent a commit by a peer that may not lead")
            entries.append(Entry.open(message.commit))
            entries[-1].require_child_of(after)
            after = entries[-1].head
    return entries


async def download_parts(
    node: Node, source: Contact, entry: Entry, parts: Sequence[int], read_objects: ReadObjects | None = None
) -> list[Payload]:
    """From the source's bucket if it has them there and they can be read, and otherwise from the source itself."""
    payloads: list[Payload] = []
    refs = []
    request = GetParts(step=entry.commit.step, parts=tuple(parts), as_objects=read_objects is not None)
    async with ask(node, source, request) as stream:
        for part in parts:
            message, payload = await stream.answer(MAX_PAYLOAD)
            if isinstance(message, Stored) and read_objects is not None and not payloads:
                refs.append(message.ref)
                found = message.ref.hash
            elif isinstance(message, Chunk) and not refs:
                payloads.append(payload)
                found = digest(payload)
            else:
                raise ProtocolError(f"{source.peer} sent {type(message).__name__} in place of a part")
            if found != entry.commit.parts[part].hash:
                raise ProtocolError(f"{source.peer} sent a part that is not the committed one")
    try:
        return await read_objects(source.peer, refs) if refs and read_objects else payloads
    except BucketError:
        return await download_parts(node, source, entry, parts)


def copy_seconds(blueprint: Blueprint) -> float:
    """How long a peer may take to finish its step and read through its whole state."""
    return FRAME_SECONDS + 12 * sum(spec.size for spec in blueprint.parameters) / _SLOWEST_COPY_RATE
