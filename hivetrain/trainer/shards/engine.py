"""The engine of ranks that exchange during the forward and backward pass."""

import torch

from hivetrain.trainer.engine import Engine, Piece, Result
from hivetrain.trainer.ranks.process_groups import ProcessGroups, among_ranks

# gloo raises plain RuntimeErrors.
_BROKEN_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class ShardedEngine(Engine):
    groups: ProcessGroups

    def backward(self, pieces: list[Piece]) -> Result:
        """Running out of memory is fatal here, since the rank leaves the others in the middle of an exchange."""
        try:
            return self.run(*pieces)
        except RuntimeError as error:
            if not any(words in str(error) for words in _BROKEN_CONNECTION):
                raise
            with among_ranks():
                raise

    def _share(self, weight: torch.Tensor | float) -> float:
        mean = float(self.groups.compute.share([float(weight)]).mean())
        return float(weight) / mean if mean else 0.0

    def _everywhere(self, holds: bool) -> bool:
        return bool(self.groups.compute.share([holds]).all())
