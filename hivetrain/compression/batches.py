"""Encodes and decodes a whole update, in the batches of parts that suit the device."""

from collections.abc import Iterator, Sequence

import torch

from hivetrain.compression import memory
from hivetrain.compression.codec import Codec


def batches_of(parts: Sequence[range], device: torch.device) -> Iterator[Sequence[range]]:
    """Group the parts for one device. A CPU takes one at a time, which stays in its cache."""
    each = 1 if device.type == "cpu" else max(1, memory.BATCH_VALUES // len(parts[0]))
    return (parts[first : first + each] for first in range(0, len(parts), each))


def span_of(parts: Sequence[range]) -> slice:
    """The values of consecutive parts."""
    return slice(parts[0].start, parts[-1].stop)


def encode_batches(codec: Codec, parts: Sequence[range], values: torch.Tensor) -> Iterator[memoryview]:
    """Yield each part's bytes. A batch can be on the network while the next is encoded."""
    for batch in batches_of(parts, values.device):
        yield from codec.encode_parts(values[span_of(batch)], list(map(len, batch)))


def decode_batches(
    codec: Codec,
    parts: Sequence[range],
    payloads: Sequence[memoryview],
    device: torch.device,
    out: torch.Tensor | None = None,
) -> Iterator[tuple[Sequence[range], torch.Tensor]]:
    """Yield each batch and its values. Without a vector `out` for them all, each batch overwrites the last."""
    scratch, done = None, 0
    for batch in batches_of(parts, device):
        counts = list(map(len, batch))
        if out is not None:
            values = out[span_of(batch)]
        else:
            scratch = torch.empty(sum(counts), dtype=torch.float32, device=device) if scratch is None else scratch
            values = scratch[: sum(counts)]
        codec.decode_parts(payloads[done : done + len(batch)], counts, values)
        done += len(batch)
        yield batch, values
