"""Encodes and decodes a round's parts among the shards, to the same bytes as one process would."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from hivetrain.compression import CPU, BatchCoder, Codec, moved
from hivetrain.compression.memory import to_device
from hivetrain.trainer.shards.ownership import Ownership

# Sends tensors to other shards, and returns the bytes of one tensor from each of the listed shards.
Swap = Callable[[Sequence[tuple[int, torch.Tensor]], Sequence[int]], list[torch.Tensor]]

_PARTS_A_SHARD = 2


class ShardCoder(BatchCoder):
    """One of the shards that hold a part encodes it, and the others send that one their values.

    All shards call `encode` together. The first gets every part's bytes, and the others only those of parts that they
    have values in. Decoding needs no exchange.
    """

    def __init__(self, codec: Codec, parts: Sequence[range], ownership: Ownership, shard: int, swap: Swap) -> None:
        super().__init__(codec, parts)
        self._ownership, self._shard, self._swap = ownership, shard, swap
        edges = ownership.edges_of(parts)
        self.spans = list(map(range, edges[shard, :-1].tolist(), edges[shard, 1:].tolist()))
        sizes = np.diff(edges).T
        self._shards = len(edges)
        self._holders = [np.flatnonzero(row).tolist() for row in sizes]
        self._encoders = _choose_encoders(sizes)

    def _parts_at_once(self, device: torch.device) -> int:
        """It is the same on any device, since the shards must agree on it."""
        return _PARTS_A_SHARD * self._shards

    def encode(self, batch: range, values: torch.Tensor) -> list[memoryview]:
        me, encoders = self._shard, self._encoders
        own = dict(zip(batch, values.split([len(self.spans[part]) for part in batch]), strict=True))
        mine, others = [part for part in batch if encoders[part] == me], [p for p in batch if encoders[p] != me]

        outgoing = [(encoders[part], moved(own[part], CPU)) for part in others if self.spans[part]]
        senders = {part: [shard for shard in self._holders[part] if shard != me] for part in mine}
        received = iter(self._swap(outgoing, [shard for part in mine for shard in senders[part]]))
        payloads = {}
        for part in mine:
            held = {shard: moved(next(received).view(torch.float32), values.device) for shard in senders[part]}
            payloads[part] = self.codec.encode(self._ownership.join(self.parts[part], held | {me: own[part]}))

        outgoing = [(shard, to_device(payloads[part], CPU)) for part in mine for shard in self._readers(part) - {me}]
        wanted = [part for part in others if me in self._readers(part)]
        for part, encoded in zip(wanted, self._swap(outgoing, [encoders[part] for part in wanted]), strict=True):
            payloads[part] = encoded.numpy().data
        return [payloads.get(part, memoryview(b"")) for part in batch]

    def _readers(self, part: int) -> set[int]:
        return {0, *self._holders[part]}

    def _decode(
        self, batch: range, payloads: Sequence[memoryview], out: torch.Tensor, measure: Callable[[torch.Tensor], object]
    ) -> None:
        for part, own in zip(batch, out.split([len(self.spans[part]) for part in batch]), strict=True):
            if len(own):
                whole = own if len(own) == len(self.parts[part]) else own.new_empty(len(self.parts[part]))
                self.codec.decode(payloads[part], whole)
                if self._encoders[part] == self._shard:
                    measure(whole)
                if whole is not own:
                    self._ownership.pick(self._shard, self.parts[part], whole, own)

    def own_entries(
        self, part: int, positions: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_own, own = self._ownership.own_positions(self._shard, positions.numpy() + self.parts[part].start)
        return torch.from_numpy(own), values[torch.from_numpy(is_own)]


def _choose_encoders(sizes: np.ndarray) -> list[int]:
    """Give each part to the least busy of the shards that hold much of it. `sizes` has a row for each part."""
    encoders, busy = [], np.zeros(sizes.shape[1])
    for row in sizes:
        encoders.append(int(np.where(2 * row >= row.max(), busy, np.inf).argmin()))
        busy[encoders[-1]] += 1
    return encoders
