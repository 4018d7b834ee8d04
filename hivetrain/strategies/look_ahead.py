"""With `overlap`, a late gradient is computed where the weights would be if they repeated their last step."""

from collections.abc import Sequence

import torch

from hivetrain.compression import CPU
from hivetrain.strategies.placement import copy_all


def ahead_of(weights: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
    """Every device gives the same bits, so a validator can repeat the work."""
    return (weights - previous).add_(weights)


class LookAhead:
    """Moves a trainer's weights ahead and back. Its copy holds the previous weights or, while ahead, the real ones."""

    def __init__(self, masters: Sequence[torch.Tensor], on_host: bool) -> None:
        self._masters = masters
        self.copy = [
            torch.zeros(each.shape, dtype=each.dtype, device=CPU if on_host else each.device) for each in masters
        ]
        self.is_ahead = self._has_previous = False

    def move(self, ahead: bool) -> bool:
        """Return whether the weights have changed. They cannot go ahead until this peer has taken a step."""
        if ahead == self.is_ahead or not (self.is_ahead or self._has_previous):
            return False
        if ahead:
            for master, kept in zip(self._masters, self.copy, strict=True):
                moved = ahead_of(master, kept.to(master.device))
                kept.copy_(master)
                master.copy_(moved)
        else:
            copy_all(self._masters, self.copy)
        self.is_ahead, self._has_previous = ahead, False
        return True

    def before_step(self) -> None:
        if not self.move(ahead=False):
            copy_all(self.copy, self._masters)
        self._has_previous = True

    def forget(self) -> None:
        """Call it when the weights have been overwritten."""
        self.is_ahead = self._has_previous = False
