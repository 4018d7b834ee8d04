"""Counts the operations and the activations of a micro-batch, on a model that has no values."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hivetrain.tasks.base import LoadedTask, to_device
from hivetrain.trainer.blocks import blocks_of


def trace(task: LoadedTask, model: nn.Module, recomputes: bool) -> tuple[float, int]:
    """Return a micro-batch's floating-point operations, and the most bytes that its backward pass holds."""
    batch = to_device(task.batch(range(task.job.batch_size_per_step)), next(model.parameters()).device)
    kept = _KeptForBackward(model.parameters())
    with ExitStack() as hooks, FlopCounterMode(display=False) as counter:
        blocks = _Blocks(blocks_of(model) if recomputes else [], kept, counter, hooks)
        with kept, torch.autograd.graph.saved_tensors_hooks(kept.note, lambda tensor: tensor):
            loss, _ = task.loss(model, batch)
        loss.backward()
    # Add the gradients into and out of the largest tensor, which in a language model is the logits.
    held = sum(kept.sizes) + 2 * max(kept.sizes, default=0)
    return counter.get_total_flops() + blocks.flops, held - blocks.spared_bytes


class _Blocks:
    """What recomputing changes: each block keeps only its input until its turn, and then runs a second time."""

    def __init__(
        self, blocks: list[nn.Module], kept: "_KeptForBackward", counter: FlopCounterMode, hooks: ExitStack
    ) -> None:
        self._kept, self._counter = kept, counter
        self.flops, self._spared, self._before = 0, list[int](), (0, 0)
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(self._enter))
            hooks.enter_context(block.register_forward_hook(self._leave))

    @property
    def spared_bytes(self) -> int:
        return sum(self._spared) - max(self._spared, default=0)

    def _enter(self, *_: object) -> None:
        self._before = sum(self._kept.sizes), self._counter.get_total_flops()

    def _leave(self, block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.is_grad_enabled():
            self._spared.append(
                max(0, sum(self._kept.sizes) - self._before[0] - sum(each.nbytes for each in inputs[:1]))
            )
            self.flops += self._counter.get_total_flops() - self._before[1]


class _KeptForBackward(TorchFunctionMode):
    """Adds up the tensors that a forward pass on the meta device saves, each storage once."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self._seen = {parameter.untyped_storage() for parameter in parameters}
        self._in_attention = False

    def note(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._in_attention and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self.sizes.append(storage.nbytes())
        return tensor

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.item, torch.Tensor.__bool__) and args[0].is_meta:
            # transformers reads values only to check them, or to look for a short cut.
            return False
        if func is not nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        # The meta device spells attention out, where real kernels keep only its inputs and its result.
        self._in_attention = True
        result = func(*args, **kwargs or {})
        self._in_attention = False
        for tensor in (*args[:3], result):
            self.note(tensor)
        return result
