"""A task of your own, for hivetrain's commands. From this folder:

hivetrain demo --task own_task:Sums --task_options '{"terms": 8}'
"""

from collections.abc import Sequence

import torch

import hivetrain


class Sums(hivetrain.Task):
    """Learns to add some numbers."""

    @property
    def terms(self) -> int:
        return int(self.options.get("terms", 4))

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Sequential(torch.nn.Linear(self.terms, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def batch(self, seeds: Sequence[int]) -> torch.Tensor:
        return torch.stack([torch.randn(self.terms, generator=torch.Generator().manual_seed(seed)) for seed in seeds])

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return (model(batch).squeeze(1) - batch.sum(1)).square().mean()

    def evaluate(self, model: torch.nn.Module) -> dict[str, float]:
        held_out = self.batch(range(256)).to(next(model.parameters()).device)
        return {"loss": self.loss(model, held_out).item()}
