"""Outer optimizers, which step the shared weights on the mean of the peers' local progress."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch


class OuterOptimizer(ABC):
    """Every replica takes the same step, so it may depend only on the arguments of `step`."""

    @abstractmethod
    def step(
        self,
        weights: torch.Tensor,
        mean: torch.Tensor,
        state: Mapping[str, torch.Tensor],
        learning_rate: float,
        momentum: float,
    ) -> None:
        """Step a block of `weights` in place. All tensors are 1-D fp32.

        Peers cut their blocks differently, so each value's step may depend only on that value's own entries. `mean`
        points uphill, as a gradient does, and must not be changed. `state[name]` starts as zeros, and is changed in
        place too. It is kept for these values' next step, saved in checkpoints and sent to joiners.
        """

    def state_copies(self, momentum: float) -> int:
        """How many tensors it keeps for each parameter, which `hivetrain plan` counts as memory."""
        return 1


class Nesterov(OuterOptimizer):
    """SGD with Nesterov momentum, as in DiLoCo. With a rate of 1 and no momentum it applies the plain mean."""

    def step(
        self,
        weights: torch.Tensor,
        mean: torch.Tensor,
        state: Mapping[str, torch.Tensor],
        learning_rate: float,
        momentum: float,
    ) -> None:
        # No product and sum are fused, since only some processors would round them as one.
        direction = mean
        if momentum:
            direction = (state["momentum"].mul_(momentum).add_(mean) * momentum).add_(mean)
        weights.sub_(direction if learning_rate == 1 else direction * learning_rate)

    def state_copies(self, momentum: float) -> int:
        return 1 if momentum else 0
