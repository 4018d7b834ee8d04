"""Both ends of the one-off requests: files, commits, parts, snapshots and fingerprints."""

import asyncio
import contextlib
import json
import math
import mmap
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.network.node import Node
from hivetrain.network.stream import FRAME_SECONDS, MAX_PAYLOAD, Stream
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Commit, Entry, Head
from hivetrain.protocol.manifest import Blueprint, FileRef, Manifest
from hivetrain.protocol.messages import (
    Chunk,
    Committed,
    Contact,
    GetCommits,
    GetFile,
    GetParts,
    GetSnapshot,
    SnapshotHeader,
)
from hivetrain.protocol.signing import PublicKey
from hivetrain.protocol.wire import PROTOCOL_VERSION, Message, Payload, digest
from hivetrain.swarm.tree import flatten, unflatten

# The first is the same in every release, so that peers of two versions can tell each other so.
REQUEST_PROTOCOL = "/hivetrain/request"
CONTROL_PROTOCOL = f"/hivetrain/{PROTOCOL_VERSION}/control"
DATA_PROTOCOL = f"/hivetrain/{PROTOCOL_VERSION}/data"

Progress = Callable[[int, int], None]

# A snapshot may hold this many fp32 numbers for each of the model's values, which is more than optimizers keep.
_MAX_STATE_FACTOR = 16
_SLOWEST_COPY_RATE = 50e6


@contextlib.asynccontextmanager
async def ask(node: Node, contact: Contact, request: Message) -> AsyncIterator[Stream]:
    with contextlib.closing(await node.open(contact, REQUEST_PROTOCOL)) as stream:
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


async def send_file(stream: Stream, path: Path) -> None:
    with path.open("rb") as file:
        while chunk := file.read(MAX_PAYLOAD):
            await send_bytes(stream, memoryview(chunk))


async def download_file(node: Node, source: Contact, ref: FileRef, path: Path, progress: Callable[[int], None]) -> None:
    hasher = blake3()
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            async with ask(node, source, GetFile(hash=ref.hash)) as stream:
                async for chunk in _receive_bytes(stream, ref.size):
                    hasher.update(chunk)
                    file.write(chunk)
                    progress(file.tell())
        if hasher.hexdigest() != ref.hash:
            raise ProtocolError(f"{source.peer} sent other bytes than the run names")
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


async def download_commits(node: Node, source: Contact, founder: PublicKey, after: Head) -> list[Entry]:
    entries: list[Entry] = []
    async with ask(node, source, GetCommits(after=after)) as stream:
        while isinstance(message := (await stream.answer(seconds=timing.GRACE_SECONDS))[0], Committed):
            entries.append(Entry(founder.open(Commit, message.commit), message.commit))
            entries[-1].require_child_of(after)
            after = entries[-1].head
    return entries


async def download_parts(node: Node, source: Contact, entry: Entry, parts: Sequence[int]) -> list[Payload]:
    payloads = []
    async with ask(node, source, GetParts(step=entry.commit.step, parts=tuple(parts))) as stream:
        for part in parts:
            _, payload = await stream.expect(Chunk, MAX_PAYLOAD)
            if digest(payload) != entry.commit.parts[part].hash:
                raise ProtocolError(f"{source.peer} sent a part that is not the committed one")
            payloads.append(payload)
    return payloads


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


async def send_snapshot(stream: Stream, snapshot: dict[str, Any]) -> None:
    skeleton, tensors = flatten(snapshot)
    listing = tuple((name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in tensors.items())
    stream.send(SnapshotHeader(skeleton=json.dumps(skeleton), tensors=listing))
    for tensor in tensors.values():
        await send_bytes(stream, _bytes_of(tensor))


def copy_seconds(blueprint: Blueprint) -> float:
    """How long a peer may take to finish its step and read through its whole state."""
    return FRAME_SECONDS + 12 * sum(spec.size for spec in blueprint.parameters) / _SLOWEST_COPY_RATE


async def _snapshot_header(stream: Stream, seconds: float | None) -> SnapshotHeader:
    try:
        async with asyncio.timeout(seconds):
            while not isinstance(message := (await stream.answer())[0], SnapshotHeader):
                pass
    except TimeoutError:
        raise NetworkError(f"{stream.peer} did not begin its snapshot in {seconds:.0f} s") from None
    return message


async def download_snapshot(node: Node, donor: Contact, manifest: Manifest, min_step: int, progress: Progress) -> Any:
    """The whole snapshot, unchecked but for its size."""
    blueprint = manifest.blueprint
    async with ask(node, donor, GetSnapshot(min_step=min_step)) as stream:
        header = await _snapshot_header(stream, None if donor.peer == manifest.founder else copy_seconds(blueprint))
        listing = [(name, _dtype_named(dtype), shape) for name, dtype, shape in header.tensors]
        total = sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in listing)
        model = (*blueprint.parameters, *blueprint.buffers)
        limit = 4 * _MAX_STATE_FACTOR * sum(spec.size + 1 for spec in model)
        if total > limit or len(listing) > 2 * _MAX_STATE_FACTOR * len(model):
            raise ProtocolError(f"{donor.peer} offers a snapshot that is too large for this model")
        tensors, done = {}, 0
        for name, dtype, shape in listing:
            try:
                tensors[name] = _empty(shape, dtype, short_lived=name.startswith("weights."))
                room = _bytes_of(tensors[name])
            except (RuntimeError, TypeError):
                raise ProtocolError(f"{donor.peer} offers a tensor that cannot be made") from None
            async for chunk in _receive_bytes(stream, room.nbytes):
                room[: chunk.nbytes], room = chunk, room[chunk.nbytes :]
                done += chunk.nbytes
                progress(done, total)
            await asyncio.sleep(0)
    try:
        return unflatten(json.loads(header.skeleton), tensors)
    except (ValueError, RecursionError):
        raise ProtocolError(f"{donor.peer} sent a malformed snapshot") from None


def _empty(shape: tuple[int, ...], dtype: torch.dtype, short_lived: bool) -> torch.Tensor:
    size = dtype.itemsize * math.prod(shape)
    if not short_lived or size < MAX_PAYLOAD:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Mapped, because the allocator would keep a freed copy of the model for this thread, which never needs it again.
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=dtype).view(shape)


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise ProtocolError("a snapshot names an unknown dtype")
    return dtype
