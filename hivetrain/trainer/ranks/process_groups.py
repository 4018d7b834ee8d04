"""The ranks that torchrun started, and the channels between them."""

import datetime
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hivetrain.errors import NetworkError

# A rank waits for its next order for as long as rank 0 waits for the run. torchrun ends them all if one dies.
_FOREVER = datetime.timedelta(days=365)


class RankInfo(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def find_rank_info() -> RankInfo | None:
    """Return None unless torchrun has started this process as one of several ranks."""
    try:
        rank_info = RankInfo(
            *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        )
    except (KeyError, ValueError):
        return None
    return rank_info if rank_info.ranks > 1 else None


@contextmanager
def among_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise NetworkError(f"another rank of this peer has stopped ({cause}); look for its error") from error


class Channel:
    """A gloo group for objects and CPU tensors. One thread at a time may use it."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info = rank_info
        self._group = dist.new_group(backend="gloo", timeout=_FOREVER)

    @among_ranks()
    def hand_out(self, orders: Sequence[Any] | None = None) -> Any:
        """Scatter `orders` from rank 0, and return this rank's own."""
        own = [None]
        dist.scatter_object_list(own, None if orders is None else list(orders), src=0, group=self._group)
        return own[0]

    def tell_all(self, order: Any) -> Any:
        return self.hand_out([order] * self._rank_info.ranks)

    @among_ranks()
    def gather(self, own: Any) -> list[Any]:
        """Rank 0 gets an object from each rank, and the others get none."""
        objects = [] if self._rank_info.rank else [None] * self._rank_info.ranks
        dist.gather_object(own, objects or None, dst=0, group=self._group)
        return objects

    @among_ranks()
    def share(self, values: Sequence[float]) -> torch.Tensor:
        """Exchange values among all ranks, and return a row for each rank."""
        rows = torch.zeros(self._rank_info.ranks, len(values), dtype=torch.float64)
        rows[self._rank_info.rank] = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(rows, group=self._group)
        return rows

    @among_ranks()
    def sum_on_first(self, tensor: torch.Tensor) -> None:
        dist.reduce(tensor, dst=0, group=self._group)

    @among_ranks()
    def send(self, tensor: torch.Tensor, rank: int) -> None:
        if tensor.numel():
            dist.send(tensor.cpu().contiguous(), rank, self._group)

    @among_ranks()
    def receive(self, shape: Sequence[int], dtype: torch.dtype, rank: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        if tensor.numel():
            dist.recv(tensor, rank, self._group)
        return tensor


class ProcessGroups:
    def __init__(self, rank_info: RankInfo, device: torch.device) -> None:
        self.rank_info = rank_info
        with among_ranks():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_FOREVER)
            # Seals run while the ranks compute, so they get their own channel. Two NCCL groups could deadlock.
            self.orders, self.sums = Channel(rank_info), Channel(rank_info)

    def close(self) -> None:
        dist.destroy_process_group()
