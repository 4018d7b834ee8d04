"""The forward and backward pass of one micro-batch, on one device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import nn

from hivetrain.config.hardware import HardwareSettings
from hivetrain.errors import ConfigError
from hivetrain.strategies.gradients import largest_norm
from hivetrain.tasks.base import Batch, LoadedTask, Loss, to_device
from hivetrain.trainer.batch_norm import allow_single_samples
from hivetrain.trainer.blocks import recompute_activations
from hivetrain.trainer.device import Hardware, is_out_of_memory

_FIRST_SCALE, _LARGEST_SCALE, _BATCHES_TO_RAISE_SCALE = 2.0**16, 2.0**24, 2000


class Piece(NamedTuple):
    """One device's share of a micro-batch."""

    batch: Batch
    # The seed for dropout. It follows from the samples, so no two peers use the same one.
    seed: int
    padding: int = 0
    # False for a dummy piece that only keeps its rank in step with the others.
    counts: bool = True


class Result(NamedTuple):
    loss: float
    weight: float


class Computer(Protocol):
    """One device, or all the ranks of a peer."""

    ranks: int

    def backward(self, pieces: list[Piece]) -> Result | None:
        """Leave the mean loss's gradients on the model. If memory runs out, leave none and return None."""


class Engine:
    """Computes on one device. Under fp16 it has its own loss scale, and unscales before any gradient leaves it."""

    ranks = 1

    def __init__(self, task: LoadedTask, model: nn.Module, hardware: Hardware, settings: HardwareSettings) -> None:
        self.model, self.hardware, self._task = model, hardware, task
        self._compiles = settings.compile
        self.scale = _FIRST_SCALE if hardware.precision == "fp16" else 1.0
        self._batches_at_scale = 0
        self._recomputes = settings.gradient_checkpointing
        if self._recomputes:
            recompute_activations(model)
        if task.job.batch_size_per_step > 1:
            allow_single_samples(model)
        if settings.compile:
            model.compile()

    def start_recomputing(self) -> bool:
        """Turn gradient checkpointing on. Returns False if it was on, or if the model does not support it."""
        # Recomputing other models' layers could move their batch statistics twice, so that is the user's choice.
        if self._recomputes or not getattr(self.model, "supports_gradient_checkpointing", False):
            return False
        recompute_activations(self.model)
        self._recomputes = True
        return True

    def backward(self, pieces: list[Piece]) -> Result | None:
        try:
            return self.run(*pieces)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Free the memory outside the `except`, since the exception holds on to the activations.
        self.model.zero_grad()
        self.hardware.release_memory()
        return None

    def run(self, piece: Piece) -> Result:
        """A micro-batch that overflows fp16 is computed again at a lower scale, so none is lost."""
        batch, first_scale = to_device(piece.batch, self.hardware.device), self.scale
        while True:
            self.model.zero_grad()
            self._seed(piece.seed)
            with self._blaming_the_compiler():
                loss, weight = self._forward(batch)
                weight = weight if piece.counts else 0.0
                factor = self.scale * self._share(weight)
                self._backward(loss if factor == 1 else loss * factor)
            result = Result(loss.item(), float(weight))
            if self.hardware.precision != "fp16" or self._unscale():
                return result
            if self.scale <= 1 or not self._everywhere(math.isfinite(result.loss)):
                # The scale was not the cause. The round drops these gradients.
                self.scale = first_scale
                return result
            self.scale, self._batches_at_scale = self.scale / 2, 0

    def gradients(self) -> list[torch.Tensor | None]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.requires_grad]

    def _forward(self, batch: Batch) -> Loss:
        with self.hardware.autocast():
            return self._task.loss(self.model, batch)

    def _backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _share(self, weight: torch.Tensor | float) -> float:
        """The factor on this device's loss. It differs from 1 only if the backward pass itself averages over ranks."""
        return 1.0

    def _everywhere(self, holds: bool) -> bool:
        """Whether a condition holds on every rank. Ranks that compute in lockstep must also decide together."""
        return holds

    def _unscale(self) -> bool:
        present = [gradient for gradient in self.gradients() if gradient is not None]
        if not self._everywhere(not present or math.isfinite(largest_norm(present))):
            return False
        for gradient in present:
            gradient.div_(self.scale)
        self._batches_at_scale += 1
        if self._batches_at_scale == _BATCHES_TO_RAISE_SCALE:
            self.scale, self._batches_at_scale = min(2 * self.scale, _LARGEST_SCALE), 0
        return True

    def _seed(self, seed: int) -> None:
        # torch.manual_seed would also walk every other kind of device, at each micro-batch.
        kind = self.hardware.device.type
        seed_with: Callable[[int], object] = (
            torch.default_generator if kind == "cpu" else getattr(torch, kind)
        ).manual_seed
        seed_with(seed)

    @contextmanager
    def _blaming_the_compiler(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_its = self._compiles and type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
            if not is_its or is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(f"torch.compile failed here ({cause}); leave --compile out") from error
