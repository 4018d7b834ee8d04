"""Encodes and decodes a whole update, in the batches of parts that suit the device."""

from collections.abc import Callable, Iterator, Sequence

import torch

from hivetrain.compression import memory
from hivetrain.compression.codec import Codec


class BatchCoder:
    """Turns the vector that this process holds into one round's parts, and back. A batch is a range of part numbers.

    Here that vector is the whole update. A rank of a sharded peer holds only some of each part, and has a subclass.
    """

    def __init__(self, codec: Codec, parts: Sequence[range]) -> None:
        self.codec, self.parts = codec, parts
        # Where each part's values lie in this process's vector.
        self.spans = parts

    def batches(self, device: torch.device) -> list[range]:
        count, each = len(self.parts), self._parts_at_once(device)
        return [range(first, min(first + each, count)) for first in range(0, count, each)]

    def _parts_at_once(self, device: torch.device) -> int:
        """A CPU takes one part at a time, which stays in its cache."""
        return 1 if device.type == "cpu" else max(1, memory.BATCH_VALUES // len(self.parts[0]))

    def span(self, batch: range) -> slice:
        return slice(self.spans[batch[0]].start, self.spans[batch[-1]].stop)

    def size(self, batch: range) -> int:
        return sum(len(self.spans[part]) for part in batch)

    def encode(self, batch: range, values: torch.Tensor) -> list[memoryview]:
        return self.codec.encode_parts(values, [len(self.parts[part]) for part in batch])

    def encode_all(self, values: torch.Tensor, device: torch.device) -> Iterator[memoryview]:
        """Yield each part's bytes. A batch can be on the network while `device` encodes the next."""
        for batch in self.batches(device):
            yield from self.encode(batch, memory.moved(values[self.span(batch)], device))

    def decode_all(
        self,
        payloads: Sequence[memoryview],
        device: torch.device,
        out: torch.Tensor | None = None,
        measure: Callable[[torch.Tensor], object] = len,
    ) -> Iterator[tuple[range, torch.Tensor]]:
        """Yield each batch and its values. Without a vector `out` for them all, each batch overwrites the last.

        `measure` is shown whole parts. Among the shards of a peer, it sees each value once.
        """
        batches = self.batches(device)
        most = max(map(self.size, batches)) if out is None else 0
        scratch = torch.empty(most, dtype=torch.float32, device=device)
        for batch in batches:
            values = scratch[: self.size(batch)] if out is None else out[self.span(batch)]
            self._decode(batch, payloads, values, measure)
            yield batch, values

    def _decode(
        self, batch: range, payloads: Sequence[memoryview], out: torch.Tensor, measure: Callable[[torch.Tensor], object]
    ) -> None:
        self.codec.decode_parts([payloads[part] for part in batch], [len(self.parts[part]) for part in batch], out)
        measure(out)

    def own_entries(
        self, part: int, positions: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of a sparse part's entries on the CPU, those that this process holds, with their positions in its vector."""
        return positions + self.parts[part].start, values
