"""A snapshot on a peer's disk: its tensors' bytes end to end, which travel in chunks. Every call here blocks."""

import itertools
import json
import math
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.manifest import Blueprint
from hivetrain.protocol.messages import SnapshotHeader
from hivetrain.protocol.wire import digest
from hivetrain.replica.replica import Replica
from hivetrain.replica.state_tree import flatten, unflatten
from hivetrain.replica.stored_tensors import StoredTensor, TensorFile
from hivetrain.storage.scratch import open_scratch_file
from hivetrain.transport.stream import MAX_PAYLOAD

# A snapshot may hold this many fp32 numbers for each of the model's values, which is more than optimizers keep.
_MAX_STATE_FACTOR = 16


class SnapshotFile(Sequence[memoryview]):
    """The sequence of a snapshot's chunks. A chunk is part of one tensor, and is read from the disk when asked for."""

    def __init__(self, header: SnapshotHeader, folder: Path | None) -> None:
        """Make an empty file for the snapshot. Raises OSError if there is no room for it."""
        sizes = _tensor_sizes(header)
        starts = list(itertools.accumulate(sizes, initial=0))
        self.header, self.nbytes = header, starts[-1]
        # The range of the file's bytes that each chunk covers.
        self.spans = [
            range(start, min(start + MAX_PAYLOAD, stop))
            for first, stop in itertools.pairwise(starts)
            for start in range(first, stop, MAX_PAYLOAD)
        ]
        self.file = TensorFile(open_scratch_file(folder, self.nbytes))
        self._starts = starts[:-1]
        # The bytes of the donor's local weights, which no other peer has.
        own = [i for i, (name, _, _) in enumerate(header.tensors) if name.startswith("local_weights.")]
        self.local_span = range(starts[own[0]], starts[own[-1] + 1]) if own else range(0)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, chunk: Any) -> Any:
        return self.read(self.spans[chunk])

    def read(self, span: range) -> memoryview:
        self.file.read_into(span.start, room := memoryview(bytearray(len(span))))
        return room

    def hash_of(self, span: range) -> bytes:
        return digest(self.read(span))

    def tree(self) -> Any:
        """Return the snapshot as `Replica.load_snapshot` takes it. Its tensors can be read until the file is closed."""
        tensors = {
            name: StoredTensor(self.file, start, _dtype_named(dtype), shape)
            for (name, dtype, shape), start in zip(self.header.tensors, self._starts, strict=True)
        }
        try:
            return unflatten(json.loads(self.header.skeleton), tensors)
        except (ValueError, RecursionError):
            raise ProtocolError("its snapshot is malformed") from None

    def close(self) -> None:
        """Give the space back, which takes seconds for a large file."""
        self.file.close()


def write_snapshot(replica: Replica, folder: Path | None) -> tuple[Head, SnapshotFile]:
    """Call it in the `state` thread. Raises OSError if the disk cannot take the snapshot."""
    skeleton, tensors = flatten(replica.snapshot())
    listing = tuple((name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in tensors.items())
    header = SnapshotHeader(id=secrets.token_bytes(32), skeleton=json.dumps(skeleton), tensors=listing)
    snapshot = SnapshotFile(header, folder)
    try:
        snapshot.file.write_tensors(0, list(tensors.values()))
    except BaseException:
        snapshot.close()
        raise
    return replica.head, snapshot


def require_fit(header: SnapshotHeader, blueprint: Blueprint) -> None:
    """Raise ProtocolError if a peer's header announces more than this model's state could be."""
    model = (*blueprint.parameters, *blueprint.buffers)
    limit = 4 * _MAX_STATE_FACTOR * sum(spec.size + 1 for spec in model)
    if len(header.tensors) > 2 * _MAX_STATE_FACTOR * len(model) or sum(_tensor_sizes(header)) > limit:
        raise ProtocolError("its snapshot is too large for this model")
    try:
        for _, _, shape in header.tensors:
            torch.empty(shape, device="meta")
    except (RuntimeError, TypeError):
        raise ProtocolError("its snapshot has a tensor that cannot be made") from None


def _tensor_sizes(header: SnapshotHeader) -> list[int]:
    return [_dtype_named(dtype).itemsize * math.prod(shape) for _, dtype, shape in header.tensors]


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise ProtocolError("a snapshot names an unknown dtype")
    return dtype
