"""Lets Muon work on whole matrices whose rows are in shards. The ranks take a matrix each, and work at once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

from hivetrain.muon import Transform
from hivetrain.trainer.ranks.process_groups import among_ranks
from hivetrain.trainer.shards.ownership import value_edges
from hivetrain.trainer.shards.rank_shards import RankShards


def map_over_shards(
    shards: RankShards, device: torch.device, transform: Transform, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> Iterator[torch.Tensor]:
    """A `MapUpdates`. The rows travel as FSDP's do, which is safe because no step overlaps a micro-batch."""
    remaining = iter(pairs)
    while turn := list(itertools.islice(remaining, shards.count)):
        own = [update for _, update in turn]
        own_sizes = [each.numel() for each in own] + [0] * (shards.count - len(turn))
        shape = shards.whole_shape(turn[shards.index][0]) if shards.index < len(turn) else (0,)
        row_sizes = [end - start for start, end in itertools.pairwise(value_edges(shape, shards.count))]
        whole = _all_to_all(shards, torch.cat([each.flatten() for each in own]).to(device), own_sizes, row_sizes)
        result = transform(whole.view(shape)).flatten() if len(whole) else whole
        for update, rows in zip(own, _all_to_all(shards, result, row_sizes, own_sizes).split(own_sizes), strict=False):
            yield rows.view(update.shape).to(update.device)


def _all_to_all(shards: RankShards, values: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
    """Exchange that many values with each shard of this rank's own copy of the model."""
    first = shards.channel.rank - shards.index
    before, after = [0] * first, [0] * (shards.channel.ranks - first - shards.count)
    result = values.new_empty(sum(received))
    with among_ranks():
        dist.all_to_all_single(result, values, [*before, *received, *after], [*before, *sent, *after])
    return result
