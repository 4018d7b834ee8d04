"""A validator's own copy of the model, on which it does a peer's work again."""

import copy
import threading
from collections.abc import Sequence

import torch
from torch import nn

from hivetrain.config.hardware import HardwareSettings
from hivetrain.errors import ConfigError
from hivetrain.replica.model_buffers import ModelBuffers
from hivetrain.strategies.base import Gradients
from hivetrain.tasks.base import Batch, LoadedTask, evaluating, to_device
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine, Piece
from hivetrain.trainer.prefetch import dropout_seed
from hivetrain.validator.step_record import Weights


class StoppedError(Exception):
    """The validator is closing."""


class ScratchModel:
    def __init__(self, task: LoadedTask, model: nn.Module, trained: Sequence[torch.Tensor], hardware: Hardware) -> None:
        # Share the frozen parameters, since an adapter's base is most of the model and never changes.
        frozen = {id(p): p for p in model.parameters() if not p.requires_grad and p.device == hardware.device}
        self._model, self.trained = copy.deepcopy((model, list(trained)), frozen)
        nn.Module.to(self._model, hardware.device).train()
        self._buffers = ModelBuffers(task.shared_part(self._model))
        self._engine = Engine(task, self._model, hardware, HardwareSettings())
        self._task, self._hardware = task, hardware
        self._loaded: Weights | None = None
        # Halved whenever memory runs out.
        self._most_samples = 4096
        self.stop = threading.Event()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Load the trained weights, which the buffers follow in `weights`. Loading the same object again does
        nothing.
        """
        if weights is not self._loaded:
            for own, given in zip(self.trained, weights[: len(self.trained)], strict=True):
                own.copy_(given)
            self._buffers.write(dict(enumerate(weights[len(self.trained) :])))
            self._loaded = weights

    def unload(self) -> None:
        """Make the next `load` put back the buffers that forward passes have moved."""
        self._loaded = None

    def batch(self, indices: Sequence[int]) -> Batch:
        if self.stop.is_set():
            raise StoppedError
        return self._task.batch(indices)

    def gradients(self, indices: Sequence[int], salt: int) -> tuple[Gradients, float, int]:
        """Return the gradients, their weight, and how many of the samples fitted in memory.

        With a `salt` of 0, dropout is drawn as the peer's was.
        """
        while True:
            size = min(len(indices), self._most_samples)
            result = self._engine.backward([Piece(self.batch(indices[:size]), dropout_seed(indices[0]) ^ salt)])
            if result is not None:
                return [parameter.grad for parameter in self.trained], result.weight, size
            if size == 1:
                raise ConfigError(f"{self._hardware.device} ran out of memory on a single sample")
            self._most_samples = size // 2

    def losses(self, batches: Sequence[Batch]) -> torch.Tensor:
        """Compute each batch's loss without autocast, since a gain may be a thousandth of the loss."""
        with evaluating(self._model):
            losses = [self._task.loss(self._model, to_device(batch, self._hardware.device))[0] for batch in batches]
        if self.stop.is_set():
            raise StoppedError
        return torch.stack(losses).cpu().double()
