"""What a strategy needs to know about how a peer's parameters are divided among its ranks."""

import math
from collections.abc import Sequence

import torch

from hivetrain.config.run import RunSettings
from hivetrain.strategies.layout import Layout, Shape


class Shards:
    """One process holds every parameter whole. `trainer/shards` has the subclass for a sharded peer.

    There, each rank runs the same strategy on its own rows, and all of them call the last three methods together.
    """

    count = 1

    def whole_shape(self, parameter: torch.Tensor) -> Shape:
        return tuple(parameter.shape)

    def own_values(self, shape: Shape) -> range:
        """The values that this process holds of a flattened tensor of that shape."""
        return range(math.prod(shape))

    def layout(self, settings: RunSettings, shapes: Sequence[Shape]) -> Layout:
        return Layout(settings, shapes)

    def everywhere(self, holds: bool) -> bool:
        return holds

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Add up a float64 vector on the CPU over the shards."""
        return values

    def joined_norm(self, norm: torch.Tensor) -> torch.Tensor:
        """Return the L2 norm of all the shards, given that of this one."""
        return norm


WHOLE = Shards()
