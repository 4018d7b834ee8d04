"""Reads and writes this rank's ZeRO partitions in place. It relies on DeepSpeed's internals.

DeepSpeed's public `safe_get_full_*` and `safe_set_full_*` would move each whole tensor to every rank. Its setters also
fail on sizes that are no multiple of the ranks, and write only the masters, which leaves the model's weights stale.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist


class Partitions(ABC):
    """A rank's partition of a parameter is one run of its flattened values, without padding. It may be empty."""

    def __init__(self, optimizer: Any) -> None:
        """`optimizer` is that of a DeepSpeed engine over all the ranks."""
        self._optimizer, self._rank, self._ranks = optimizer, dist.get_rank(), dist.get_world_size()

    @abstractmethod
    def edges(self, parameter: Any) -> list[int]:
        """Return where each rank's partition begins, and then the parameter's size."""

    @abstractmethod
    def gradient(self, parameter: Any) -> torch.Tensor:
        """Return this rank's partition of the ranks' mean gradient. It is not a copy."""

    @abstractmethod
    def forget_gradients(self) -> None:
        """Make the next backward pass start from zero, as it would after DeepSpeed's own step."""

    @abstractmethod
    def drop_masters(self) -> None:
        """Free DeepSpeed's second copy of fp32 weights, which only its own step needs."""

    def _edges(self, size: int, each: int, offset: int = 0) -> list[int]:
        return [min(max(rank * each - offset, 0), size) for rank in range(self._ranks + 1)]


class Stage2Partitions(Partitions):
    """A group's parameters lie end to end in one vector, which every rank has whole. Its gradient is cut evenly."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._groups = {each: index for index, group in enumerate(optimizer.bit16_groups) for each in group}

    def edges(self, parameter: Any) -> list[int]:
        group = self._groups[parameter]
        offset = parameter.storage_offset() - self._optimizer.bit16_groups_flat[group].storage_offset()
        return self._edges(parameter.numel(), self._optimizer.partition_size[group], offset)

    def gradient(self, parameter: Any) -> torch.Tensor:
        if parameter._hp_mapping is None:
            return parameter.new_empty(0)
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)

    def forget_gradients(self) -> None:
        self._optimizer.averaged_gradients.clear()
        self._optimizer.all_grad_tensors.clear()

    def drop_masters(self) -> None:
        optimizer = self._optimizer
        for master, partitions in zip(
            optimizer.single_partition_of_fp32_groups, optimizer.parallel_partitioned_bit16_groups, strict=True
        ):
            master.data = partitions[self._rank].data
        # Each parameter has a view of the old master.
        optimizer._link_all_hp_params()


class Stage3Partitions(Partitions):
    """Each parameter is padded to a multiple of the ranks and cut evenly, and so is its gradient."""

    def edges(self, parameter: Any) -> list[int]:
        return self._edges(parameter.ds_numel, parameter.ds_tensor.ds_numel)

    def weights(self, parameter: Any) -> torch.Tensor:
        """Return the partition that the layer is gathered from. Call `release_gathered` after writing to it."""
        return self._unpadded(parameter, parameter.ds_tensor)

    def release_gathered(self) -> None:
        """DeepSpeed keeps small parameters gathered from one pass to the next, and would not see new weights."""
        self._optimizer.empty_partition_cache()

    def gradient(self, parameter: Any) -> torch.Tensor:
        # The public `safe_get_local_grad` would move an offloaded gradient back to the card.
        padded, _ = self._optimizer._get_fp32_grad_state_partition(parameter, release_swap_buffers=True)
        return self._unpadded(parameter, padded)

    def forget_gradients(self) -> None:
        self._optimizer.zero_grad()

    def drop_masters(self) -> None:
        optimizer = self._optimizer
        for master, own in zip(
            optimizer.fp32_partitioned_groups_flat, optimizer.fp16_partitioned_groups_flat, strict=True
        ):
            master.data = own.data

    def _unpadded(self, parameter: Any, padded: torch.Tensor) -> torch.Tensor:
        start, stop = self.edges(parameter)[self._rank : self._rank + 2]
        return padded.data[: stop - start]
