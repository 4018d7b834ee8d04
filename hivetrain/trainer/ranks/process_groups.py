"""The ranks that torchrun started, and the channels between them."""

import datetime
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hivetrain.errors import LostRankError
from hivetrain.replica.model_buffers import bytes_of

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
        raise LostRankError(f"another rank of this peer has stopped ({cause}); look for its error") from error


class Channel:
    """A gloo group for objects and CPU tensors. One thread at a time may use it."""

    def __init__(self, rank_info: RankInfo) -> None:
        self.rank, self.ranks = rank_info.rank, rank_info.ranks
        self._group = dist.new_group(backend="gloo", timeout=_FOREVER)

    @among_ranks()
    def hand_out(self, orders: Sequence[Any] | None = None) -> Any:
        """Scatter `orders` from rank 0, and return this rank's own."""
        own = [None]
        dist.scatter_object_list(own, None if orders is None else list(orders), src=0, group=self._group)
        return own[0]

    def tell_all(self, order: Any) -> Any:
        return self.hand_out([order] * self.ranks)

    @among_ranks()
    def gather(self, own: Any) -> list[Any]:
        """Rank 0 gets an object from each rank, and the others get none."""
        objects = [] if self.rank else [None] * self.ranks
        dist.gather_object(own, objects or None, dst=0, group=self._group)
        return objects

    @among_ranks()
    def share(self, values: Sequence[float], seconds: float | None = None) -> torch.Tensor:
        """Exchange values among all ranks, and return a row for each rank. It waits for `seconds` at most."""
        rows = torch.zeros(self.ranks, len(values), dtype=torch.float64)
        rows[self.rank] = torch.tensor(values, dtype=torch.float64)
        work = dist.all_reduce(rows, group=self._group, async_op=True)
        work.wait(_FOREVER if seconds is None else datetime.timedelta(seconds=seconds))
        return rows

    @among_ranks()
    def sum_on_first(self, tensor: torch.Tensor) -> None:
        dist.reduce(tensor, dst=0, group=self._group)

    @among_ranks()
    def swap(self, outgoing: Sequence[tuple[int, torch.Tensor]], sources: Sequence[int]) -> list[torch.Tensor]:
        """Send each CPU tensor to its rank, and return the bytes of one tensor from each of `sources`, in order."""
        messages = [(rank, each) for rank, data in outgoing for each in (torch.tensor([data.nbytes]), bytes_of(data))]
        # All the sends begin first, so that no two ranks wait for each other.
        sending = [dist.isend(message, rank, self._group) for rank, message in messages if len(message)]
        received = []
        for rank in sources:
            dist.recv(size := torch.empty(1, dtype=torch.int64), rank, self._group)
            received.append(torch.empty(int(size), dtype=torch.uint8))
            if size:
                dist.recv(received[-1], rank, self._group)
        for work in filter(None, sending):
            work.wait()
        return received

    def close(self) -> None:
        """Drop the connections, so that a rank which waits for this one gets an error."""
        group, self._group = self._group, None
        dist.destroy_process_group(group)


class ProcessGroups:
    def __init__(self, rank_info: RankInfo, device: torch.device) -> None:
        self.rank_info = rank_info
        with among_ranks():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_FOREVER)
            # Seals and snapshots run while the ranks compute, so they get a channel. Two NCCL groups could deadlock.
            self.compute, self.state = Channel(rank_info), Channel(rank_info)
            # A rank that fails in the middle of an order says so here, where no other exchange is under way.
            self.outcomes = Channel(rank_info)

    def close(self) -> None:
        dist.destroy_process_group()
