"""Connects ZeRO's partitions to the rows that a rank steps and encodes.

ZeRO cuts flattened values wherever they divide evenly. The strategies and Muon need whole rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch

from hivetrain.compression import CPU
from hivetrain.strategies.layout import Shape
from hivetrain.trainer.shards.ownership import value_edges
from hivetrain.trainer.shards.rank_shards import RankShards
from hivetrain.trainer.zero.exchange import gather, repartition
from hivetrain.trainer.zero.partitions import Partitions, Stage2Partitions, Stage3Partitions


class Rows(ABC):
    """All ranks call `gradient` and `publish` together, with the same parameters."""

    partitions: Partitions

    def __init__(self, shapes: dict[torch.Tensor, Shape], shards: RankShards, device: torch.device) -> None:
        """`shapes` has the whole shape of each of the model's parameters."""
        self._shards, self._device = shards, device
        self._edges = {parameter: value_edges(shape, shards.count) for parameter, shape in shapes.items()}
        self.weights = {each: self._allocate(each).view(shards.own_shape(shape)) for each, shape in shapes.items()}

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return the gradient of this rank's rows. It is valid until the next backward pass."""
        own, edges = self.partitions.gradient(parameter), self.partitions.edges(parameter)
        rows = self.weights[parameter]
        return repartition(own, edges, self._edges[parameter], self._device).view(rows.shape).to(rows.device)

    @abstractmethod
    def publish(self, parameters: Iterable[torch.Tensor]) -> None:
        """Make the model compute with the weights that the ranks' rows now have."""

    @abstractmethod
    def _allocate(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return a vector for this rank's rows. Where it can, it shares ZeRO's memory."""


class Stage2Rows(Rows):
    def __init__(
        self, optimizer: Any, shapes: dict[torch.Tensor, Shape], shards: RankShards, device: torch.device, offload: bool
    ) -> None:
        self.partitions, self._offload = Stage2Partitions(optimizer), offload
        super().__init__(shapes, shards, device)

    def _allocate(self, parameter: torch.Tensor) -> torch.Tensor:
        start, stop = self._edges[parameter][self._shards.index : self._shards.index + 2]
        own = parameter.data.view(-1)[start:stop]
        return own.to(CPU, copy=True) if self._offload and parameter.requires_grad else own

    def publish(self, parameters: Iterable[torch.Tensor]) -> None:
        for each in parameters:
            each.data.view(-1).copy_(gather(self.weights[each].view(-1), self._edges[each], self._device))


class Stage3Rows(Rows):
    partitions: Stage3Partitions

    def __init__(
        self, optimizer: Any, shapes: dict[torch.Tensor, Shape], shards: RankShards, device: torch.device
    ) -> None:
        self.partitions = Stage3Partitions(optimizer)
        super().__init__(shapes, shards, device)

    def _allocate(self, parameter: torch.Tensor) -> torch.Tensor:
        own, edges, shard = self.partitions.weights(parameter), self._edges[parameter], self._shards.index
        return own if self.partitions.edges(parameter) == edges else own.new_empty(edges[shard + 1] - edges[shard])

    def publish(self, parameters: Iterable[torch.Tensor]) -> None:
        self.partitions.release_gathered()
        for each in parameters:
            if (edges := self.partitions.edges(each)) != self._edges[each]:
                own = repartition(self.weights[each].view(-1), self._edges[each], edges, self._device)
                self.partitions.weights(each).copy_(own)
        if self._device.type == "cuda":
            # ZeRO gathers on a stream of its own, which must not overtake the step.
            torch.cuda.current_stream(self._device).synchronize()
