"""Rank 0's replica. To the run it is one replica, and all that it does to its own rows the other ranks do to theirs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.compression import CPU
from hivetrain.compression.memory import to_device
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Entry, Share, Update
from hivetrain.protocol.manifest import Options
from hivetrain.protocol.member import Seal
from hivetrain.replica.fingerprint import distance
from hivetrain.replica.replica import Replica
from hivetrain.replica.stored_tensors import AnyTensor, tensors_in
from hivetrain.replica.weights import Weights
from hivetrain.strategies.base import Gradients, MicroBatch, Work
from hivetrain.trainer.ranks.orders import Orders
from hivetrain.trainer.shards.rank_shards import RankShards
from hivetrain.trainer.shards.state import gathered, scatter, shards_of


class ShardedReplica(Replica):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module | None,
        scheduler: LRScheduler | None,
        offload: bool,
        shards: RankShards,
        orders: Orders,
    ) -> None:
        super().__init__(optimizer, model, scheduler, offload, shards)
        self._orders = orders

    def follow(self, settings: RunSettings, trains: bool) -> None:
        self._orders.call(Weights.follow, self, settings, trains)

    @property
    def work(self) -> Work:
        return _ShardedWork(self, super().work, self._orders)

    def take_step(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        """Each rank is sent only the parts that it has values in."""
        shards, commit = shards_of(self), update.entry.commit
        ownership = shards.layout(self.settings, self.shapes).ownership(commit.parent_head, commit.dense)
        sizes = np.diff(ownership.edges_of(parts))
        held = [np.flatnonzero(row).tolist() for row in sizes]
        outgoing = [
            (rank, to_device(update.payloads[part], CPU))
            for rank in range(1, shards.channel.ranks)
            for part in held[rank % shards.count]
        ]
        with self._orders.giving(_take_step, update.entry, parts, held, final):
            shards.exported = {}
            shards.channel.swap(outgoing, [])
            super().take_step(update, parts, room, final)

    def look_ahead(self, ahead: bool) -> None:
        self._orders.call(Weights.look_ahead, self, ahead)

    def has_finite_weights(self) -> bool:
        return self._orders.call(Weights.has_finite_weights, self)

    def reset_local_weights_if_broken(self) -> bool:
        return self._orders.call(Weights.reset_local_weights_if_broken, self)

    def sketch(self, seed: bytes) -> tuple[list[object], dict[str, tuple[float, ...]]]:
        return self._orders.call(_sketch_every_copy, self, seed)

    def shared_state(self) -> dict[str, Any]:
        return dict(gathered(self._orders, self, Weights.shared_state))

    def checkpoint_state(self) -> dict[str, Any]:
        return dict(gathered(self._orders, self, Weights.checkpoint_state))

    def private_state(self) -> dict[str, Any]:
        return dict(gathered(self._orders, self, Weights.private_state))

    def model_weights(self) -> list[AnyTensor]:
        """Return the whole of each of `parameters`, as the model has it."""
        return list(gathered(self._orders, self, _model_weights))

    def load_weights(
        self,
        weights: Sequence[AnyTensor],
        outer_state: Mapping[str, Sequence[AnyTensor]],
        local: Sequence[AnyTensor] | None,
    ) -> None:
        scatter(self._orders, self, Weights.load_weights, weights, outer_state, local)

    def set_optimizer_state(self, state: dict[int, Any]) -> None:
        # Any other shape would be cut so that some ranks could step and others not.
        for index, parameter in enumerate(self.parameters):
            if any(each.shape not in ((), parameter.spec.shape) for each in tensors_in(state.get(index))):
                raise ValueError("the optimizer's state has the wrong shape")
        scatter(self._orders, self, Weights.set_optimizer_state, state)

    def reset_optimizer_state(self) -> None:
        self._orders.call(Weights.reset_optimizer_state, self)

    def restore_progress(self, unsent: dict[str, Any], age: int, has_sent: bool) -> list[str]:
        return list(scatter(self._orders, self, Weights.restore_progress, unsent, age, has_sent))


class _ShardedWork(Work):
    def __init__(self, replica: ShardedReplica, own: Work, orders: Orders) -> None:
        self._replica, self._own, self._orders = replica, own, orders
        self.touched = own.touched

    def add(self, gradients: Gradients, batch: MicroBatch, held_weight: float, settings: RunSettings) -> None:
        schedule = self._replica.schedule
        with self._orders.giving(_add, batch, held_weight, settings, schedule.options(), schedule.rate_scale):
            shards_of(self._replica).exported = {}
            self._own.add(gradients, batch, held_weight, settings)
        self.touched = self._own.touched

    def encode(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        with self._orders.giving(_encode, order, parts, share, settings):
            yield from self._own.encode(order, parts, share, settings)

    def has_progress(self, order: Seal) -> bool:
        return self._orders.call(_has_progress, self._replica, order)


# The ranks carry out these orders on their own weights.


def _take_step(weights: Weights, entry: Entry, parts: Sequence[range], held: list[list[int]], final: bool) -> None:
    shards = shards_of(weights)
    shards.exported, own = {}, held[shards.index]
    received = dict(zip(own, shards.channel.swap([], [0] * len(own)), strict=True))
    payloads = (received[part].numpy().data if part in received else memoryview(b"") for part in range(len(parts)))
    weights.drop_gradients()
    weights.take_step(Update(entry, tuple(payloads)), parts, weights.strategy.make_room(), final)


def _add(
    weights: Weights,
    batch: MicroBatch,
    held_weight: float,
    settings: RunSettings,
    options: Sequence[Options],
    rate_scale: float | None,
) -> None:
    shards_of(weights).exported = {}
    # Only rank 0 has the scheduler, which gives a local step its rate.
    weights.schedule.set_options(options)
    weights.schedule.rate_scale = rate_scale
    weights.work.add([parameter.grad for parameter in weights.workings], batch, held_weight, settings)
    weights.drop_gradients()


def _encode(weights: Weights, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> None:
    for _ in weights.work.encode(order, parts, share, settings):
        pass


def _has_progress(weights: Weights, order: Seal) -> bool:
    assert weights.strategy.work is not None
    return not weights.shards.everywhere(not weights.strategy.work.has_progress(order))


def _sketch_every_copy(weights: Weights, seed: bytes) -> tuple[list[object], dict[str, tuple[float, ...]]]:
    """Under HSDP the copy that is farthest from the first stands for the peer, so that a fault in any of them shows."""
    structure, own = Weights.sketch(weights, seed)
    every = shards_of(weights).channel.gather(own) or [own]
    return structure, {kind: max((each[kind] for each in every), key=partial(distance, own[kind])) for kind in own}


def _model_weights(weights: Weights) -> list[torch.Tensor]:
    return [parameter.working.detach() for parameter in weights.parameters]
