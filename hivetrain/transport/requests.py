"""One request and its answers, on a stream of their own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from hivetrain.errors import ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.manifest import FileRef
from hivetrain.protocol.messages import (
    Chunk,
    Contact,
    GetFile,
    Heartbeat,
)
from hivetrain.protocol.wire import PROTOCOL_VERSION, Message, Payload
from hivetrain.transport.interface import DIAL_SECONDS, Transport
from hivetrain.transport.stream import MAX_PAYLOAD, Stream

# The request protocol has no version, so that peers of two releases can still tell each other that they differ.
REQUEST_PROTOCOL = "/hivetrain/request"
CONTROL_PROTOCOL = f"/hivetrain/{PROTOCOL_VERSION}/control"
DATA_PROTOCOL = f"/hivetrain/{PROTOCOL_VERSION}/data"

Progress = Callable[[int, int], None]


@contextlib.asynccontextmanager
async def ask(
    node: Transport, contact: Contact, request: Message, seconds: float = DIAL_SECONDS
) -> AsyncIterator[Stream]:
    with contextlib.closing(await node.open(contact, REQUEST_PROTOCOL, seconds)) as stream:
        stream.send(request)
        yield stream


async def send_bytes(stream: Stream, data: memoryview) -> None:
    for start in range(0, data.nbytes, MAX_PAYLOAD):
        stream.send(Chunk(), data[start : start + MAX_PAYLOAD])
        await stream.flush()


async def receive_bytes(stream: Stream, size: int) -> AsyncIterator[Payload]:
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
    node: Transport, source: Contact, ref: FileRef, draft: Path, progress: Callable[[int], None]
) -> None:
    """Add to `draft` the bytes that it lacks. They are not checked."""
    with draft.open("ab") as file:
        async with ask(node, source, GetFile(hash=ref.hash, offset=file.tell())) as stream:
            async for chunk in receive_bytes(stream, ref.size - file.tell()):
                file.write(chunk)
                progress(file.tell())
