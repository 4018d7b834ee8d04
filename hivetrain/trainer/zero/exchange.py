"""Moves a vector between two ways of cutting it among the ranks. A cut is where each rank's run begins, and the end.

All ranks call these together. The values travel on `device`, since NCCL cannot send from the host.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from hivetrain.trainer.ranks.process_groups import among_ranks


def repartition(own: torch.Tensor, old: Sequence[int], new: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return this rank's run under the new cut, given that under the old. It is `own` itself if they are the same."""
    if old == new:
        return own
    sent, received = _overlaps(old, new), _overlaps(new, old)
    own, result = own.to(device), own.new_empty(sum(received), device=device)
    with among_ranks():
        dist.all_to_all_single(result, own, received, sent)
    return result


def _overlaps(own_cut: Sequence[int], other_cut: Sequence[int]) -> list[int]:
    """Return how many values this rank's run has in common with each run of the other cut."""
    start, stop = own_cut[dist.get_rank()], own_cut[dist.get_rank() + 1]
    return [max(min(stop, end) - max(start, first), 0) for first, end in itertools.pairwise(other_cut)]


def gather(own: torch.Tensor, cut: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return the whole vector. The runs must be equally long, except that the vector may end early."""
    runs = own.new_empty(len(cut) - 1, cut[1], device=device)
    padded = torch.nn.functional.pad(own.to(device), (0, cut[1] - len(own)))
    with among_ranks():
        dist.all_gather(list(runs), padded)
    return runs.view(-1)[: cut[-1]]
