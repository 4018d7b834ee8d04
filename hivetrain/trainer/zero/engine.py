"""The forward and backward pass of one micro-batch, under ZeRO."""

import zlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from hivetrain.config.arguments import TrainerArguments
from hivetrain.errors import ConfigError
from hivetrain.strategies.layout import Shape
from hivetrain.tasks.base import Batch, LoadedTask, Loss
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.shards.engine import ShardedEngine
from hivetrain.trainer.shards.rank_shards import RankShards
from hivetrain.trainer.zero.initialize import initialize
from hivetrain.trainer.zero.rows import Rows, Stage2Rows, Stage3Rows


class _WithLoss(nn.Module):
    """DeepSpeed expects one call for each backward pass, and turns off any autocast that surrounds that call."""

    def __init__(self, model: nn.Module, loss: Callable[[Batch], Loss]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch: Callable[[], Batch]) -> tuple[torch.Tensor, torch.Tensor]:
        """The batch comes from a function, since ZeRO would take it apart to look for tensors."""
        loss, weight = self._loss(batch())
        return loss.reshape(()), torch.as_tensor(weight, dtype=torch.float64)


class ZeroEngine(ShardedEngine):
    """Its gradients are those of this rank's rows."""

    def __init__(
        self, task: LoadedTask, model: nn.Module, hardware: Hardware, arguments: TrainerArguments, shards: RankShards
    ) -> None:
        super().__init__(task, model, hardware, arguments)
        device, offload = hardware.device, arguments.offload_shards
        # Under stage 3, a parameter has no shape between its uses.
        self.shapes: dict[torch.Tensor, Shape] = {each: tuple(each.shape) for each in model.parameters()}
        self._deepspeed = initialize(_WithLoss(model, super()._forward), device, arguments.zero_stage, offload)
        self.rows: Rows
        if arguments.zero_stage == 2:
            self.rows = Stage2Rows(self._deepspeed.optimizer, self.shapes, shards, device, offload)
        else:
            self.rows = Stage3Rows(self._deepspeed.optimizer, self.shapes, shards, device)
        self.rows.partitions.drop_masters()
        self._trained = [parameter for parameter in self.shapes if parameter.requires_grad]
        self._gradients: list[torch.Tensor | None] = []
        # ZeRO gives an unused parameter a gradient of zeros, on which an optimizer would still step.
        self._touched: set[torch.Tensor] = set()
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(self._touched.add)

    def gradients(self) -> list[torch.Tensor | None]:
        return self._gradients

    def drop_gradients(self) -> None:
        self._gradients = []

    def _forward(self, batch: Batch) -> Loss:
        self.drop_gradients()
        loss, weight = self._deepspeed(lambda: batch)
        return loss, weight

    def _backward(self, loss: torch.Tensor) -> None:
        self._require_same_parameters(loss)
        self._touched.clear()
        self._deepspeed.backward(loss)
        self._gradients = [self.rows.gradient(each) if each in self._touched else None for each in self._trained]
        self.rows.partitions.forget_gradients()

    def _require_same_parameters(self, loss: torch.Tensor) -> None:
        """ZeRO sums gradients in the order that they arrive, so it would add one parameter's to another's."""
        used = set(_leaves(loss))
        checksum = zlib.crc32(bytes(parameter in used for parameter in self._trained))
        if not (self.groups.compute.share([checksum]) == checksum).all():
            raise ConfigError(
                "the ranks used different parameters in one micro-batch, which deepspeed cannot sum; "
                "pass --parallelism ddp"
            )


def _leaves(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the tensors that a backward pass from `loss` gives a gradient."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(each for each, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
