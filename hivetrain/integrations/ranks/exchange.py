"""Carries gradients from the ranks' model to the peer's, and weights back."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from hivetrain.integrations.ranks.model import RankModel
from hivetrain.integrations.ranks.whole_copy import copy_structure
from hivetrain.loop_checks.checksums import checksum, has_changed
from hivetrain.trainer.ranks.process_groups import among_ranks


class Exchange:
    """Every rank calls each method at the same time. A rank's card holds one whole tensor of a sharded model at a time.

    On rank 0, `module` is the model that the peer steps, and `wholes` are its parameters in the order of the shards.
    """

    def __init__(self, model: RankModel) -> None:
        self._model, self._is_first, self._is_sharded = model, dist.get_rank() == 0, model.is_sharded
        self._checksums: list[torch.Tensor] = []
        self.module, self.wholes = model.module, [shard.parameter for shard in model.shards]
        if self._is_sharded:
            # The other ranks keep only the shapes and dtypes.
            place, pairs = "cpu" if self._is_first else "meta", zip(model.whole_weights(), self.wholes, strict=True)
            self.wholes = [nn.Parameter(each.detach().to(place, copy=True), own.requires_grad) for each, own in pairs]
            self.module = copy_structure(model.module, self.wholes_by_shard())

    def wholes_by_shard(self) -> dict[int, nn.Parameter]:
        return {id(shard.parameter): whole for shard, whole in zip(self._model.shards, self.wholes, strict=True)}

    @among_ranks()
    @torch.no_grad()
    def gather_gradient(self, index: int) -> None:
        if not self._is_sharded:
            return
        whole, gradient = self.wholes[index], self._model.shards[index].gather_gradient()
        if self._is_first:
            gradient = gradient.to("cpu", whole.dtype, copy=True)
            if whole.grad is None:
                whole.grad = gradient
            elif not torch.equal(whole.grad, gradient):
                # The check for clipping notices an edit in place.
                whole.grad.copy_(gradient)

    def gather_gradients(self, are_present: Sequence[bool]) -> None:
        """Give the peer's model the mean gradient, and clear every other."""
        for index, is_present in enumerate(are_present):
            if is_present:
                self.gather_gradient(index)
            elif self._is_sharded:
                self.wholes[index].grad = None
        if self._is_sharded or not self._is_first:
            self._model.end_micro_batch()

    @among_ranks()
    @torch.no_grad()
    def send_weights(self, indices: Iterable[int]) -> None:
        shards, device = self._model.shards, self._model.device
        with self._model.in_shards():
            for index in indices:
                whole = self.wholes[index].detach()
                if self._is_first:
                    whole = whole.to(device).contiguous()
                else:
                    whole = torch.empty(whole.shape, dtype=whole.dtype, device=device)
                dist.broadcast(whole, src=0)
                if self._is_sharded or not self._is_first:
                    shards[index].write(whole)
            if self._is_sharded:
                self._checksums = [checksum(shard.local()) for shard in shards]

    def find_edits(self) -> list[bool]:
        """For each parameter, whether this rank's shard has changed since it was sent. Under DDP, the peer checks."""
        if not self._is_sharded:
            return []
        pairs = zip(self._model.shards, self._checksums, strict=True)
        return [has_changed(shard.local(), earlier) for shard, earlier in pairs]
