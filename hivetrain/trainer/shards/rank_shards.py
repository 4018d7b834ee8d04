"""One rank's place among the shards of its peer, and the sums that they take together."""

from collections.abc import Sequence

import torch

from hivetrain.config.run import RunSettings
from hivetrain.replica.parameters import model_parameter
from hivetrain.replica.stored_tensors import AnyTensor
from hivetrain.strategies.layout import Shape
from hivetrain.strategies.shards import Shards
from hivetrain.trainer.ranks.process_groups import Channel
from hivetrain.trainer.shards.layout import ShardLayout
from hivetrain.trainer.shards.ownership import row_edges, value_edges


class RankShards(Shards):
    """Under HSDP, each group of `count` consecutive ranks is a copy of the first, and does the same work."""

    def __init__(self, channel: Channel, count: int) -> None:
        self.channel, self.count, self.index = channel, count, channel.rank % count
        # The whole shape of each parameter that holds this rank's rows.
        self.shapes: dict[torch.Tensor, Shape] = {}
        # The tensors of the state that rank 0 is reading, by name.
        self.exported: dict[str, AnyTensor] = {}

    def whole_shape(self, parameter: torch.Tensor) -> Shape:
        return self.shapes[model_parameter(parameter)]

    def own_shape(self, shape: Shape) -> Shape:
        first, end = row_edges(shape, self.count)[self.index : self.index + 2]
        return (end - first, *shape[1:])

    def own_values(self, shape: Shape) -> range:
        return range(*value_edges(shape, self.count)[self.index : self.index + 2])

    def layout(self, settings: RunSettings, shapes: Sequence[Shape]) -> ShardLayout:
        return ShardLayout(settings, shapes, self.index, self.count, self.swap)

    def swap(self, outgoing: Sequence[tuple[int, torch.Tensor]], sources: Sequence[int]) -> list[torch.Tensor]:
        """Like the channel's `swap`, among the shards of this rank's own copy."""
        first = self.channel.rank - self.index
        return self.channel.swap([(first + to, each) for to, each in outgoing], [first + each for each in sources])

    def everywhere(self, holds: bool) -> bool:
        return bool(self.channel.share([holds]).all())

    def total(self, values: torch.Tensor) -> torch.Tensor:
        return self.channel.share(values.tolist())[self.channel.rank - self.index :][: self.count].sum(0)

    def joined_norm(self, norm: torch.Tensor) -> torch.Tensor:
        return self.total(norm.cpu().double().square().reshape(1)).sqrt().reshape(()).to(norm)
