"""A model of one vector, whose gradients follow from the samples alone, so that any mean of them can be checked."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence

import torch
from blake3 import blake3

from hivetrain.protocol.commit import Fingerprint, Update
from hivetrain.replica.replica import Replica

# The leader spaces its fingerprints by how long one takes, which must not depend on the real clock.
_FINGERPRINT_SECONDS = 0.03


@functools.cache
def direction(values: int) -> torch.Tensor:
    """Every sample's gradient is a multiple of this."""
    return torch.randn(values, generator=torch.Generator().manual_seed(0))


def mean_multiple(owner: str, indices: Iterable[int]) -> float:
    """`owner` is the peer that drew the samples, or empty if they are the run's."""
    multiples = [1 + zlib.crc32(f"{owner}/{index}".encode()) % 16 for index in indices]
    return sum(multiples) / len(multiples)


class ToyReplica(Replica):
    """The real replica, which reports each step that it takes."""

    def __init__(self, values: int, on_applied: Callable[["ToyReplica", Update], None]) -> None:
        self.weights = torch.nn.Parameter(torch.zeros(values))
        self._on_applied = on_applied
        super().__init__(torch.optim.SGD([self.weights], lr=0.01, momentum=0.5))

    def backward(self, owner: str, indices: Iterable[int]) -> None:
        self.weights.grad = direction(len(self.weights)) * mean_multiple(owner, indices)

    def shared_hash(self) -> bytes:
        return blake3(self.strategy.shared[0].detach().view(torch.uint8).numpy().data).digest()

    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], leads: bool, final: bool) -> None:
        super().apply(update, parts, room, leads, final)
        self._on_applied(self, update)

    def fingerprint(self, seed: bytes) -> Fingerprint:
        fingerprint = super().fingerprint(seed)
        self.fingerprint_seconds = _FINGERPRINT_SECONDS
        return fingerprint
