"""Downloads commits and their parts from other peers, and checks them."""

from collections.abc import Awaitable, Callable, Sequence

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Entry, Head
from hivetrain.protocol.manifest import Blueprint
from hivetrain.protocol.messages import (
    Chunk,
    Committed,
    Contact,
    GetCommits,
    GetParts,
    ObjectRef,
    Stored,
)
from hivetrain.protocol.wire import Payload, digest
from hivetrain.transport.interface import Transport
from hivetrain.transport.object_store.bucket import BucketError
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import FRAME_SECONDS, MAX_PAYLOAD

# Reads a peer's objects from its bucket, and returns bytes that match each reference's hash.
ReadObjects = Callable[[str, Sequence[ObjectRef]], Awaitable[list[Payload]]]

_SLOWEST_COPY_RATE = 50e6


async def download_commits(
    node: Transport, source: Contact, may_lead: Callable[[str], bool], after: Head, seconds: float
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
    node: Transport, source: Contact, entry: Entry, parts: Sequence[int], read_objects: ReadObjects | None = None
) -> list[Payload]:
    """Download a commit's parts: from the source's bucket if that works, and otherwise from the source itself."""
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
