"""Outer optimizers, which step the shared weights on the mean of the peers' local progress."""

from abc import ABC, abstractmethod
from collections.abc import MutableMapping

import torch


class OuterOptimizer(ABC):
    """Every replica takes the same step, so it may depend only on the arguments of `step`."""

    @abstractmethod
    def step(
        self,
        weights: torch.Tensor,
        mean: torch.Tensor,
        state: MutableMapping[str, torch.Tensor],
        learning_rate: float,
        momentum: float,
    ) -> torch.Tensor:
        """Return new weights for the values of one parameter that this round covers. All tensors are 1-D fp32.

        `mean` points uphill, as a gradient does, and must not be changed. `state[name]` starts as zeros. What is left
        in `state` is kept for these values' next step, saved in checkpoints and sent to joiners.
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
        state: MutableMapping[str, torch.Tensor],
        learning_rate: float,
        momentum: float,
    ) -> torch.Tensor:
        direction = mean
        if momentum:
            state["momentum"] = state["momentum"] * momentum + mean
            direction = (state["momentum"] * momentum).add_(mean)
        return weights - direction * learning_rate

    def state_copies(self, momentum: float) -> int:
        return 1 if momentum else 0
