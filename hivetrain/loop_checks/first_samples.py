"""Hashes the first samples that a loop gives its model."""

from collections.abc import Sequence
from typing import Any

import torch
from blake3 import blake3
from torch import nn
from torch.utils._pytree import tree_leaves

from hivetrain.loop_checks.checksums import checksum

# With fewer distinct samples or micro-batches, two peers could draw the same ones by chance.
_FEWEST_SAMPLES, _FEWEST_MICRO_BATCHES = 16, 4
_MOST_MICRO_BATCHES = 32
_MOST_ROWS_OF_A_BATCH = 2**14


class _InputHook:
    """A forward pre-hook that keeps a hash for each row of a micro-batch's first call."""

    def __init__(self, is_active: bool) -> None:
        self._is_active = is_active
        self.rows: list[bytes] = []

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or not self._is_active or self.rows or not torch.is_grad_enabled():
            return
        # Under `vmap` and its kin a tensor has no bytes to read.
        if torch._C._are_functorch_transforms_active():
            return
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if _has_rows(leaf)]
        tables = [_bytes_by_row(tensor) for tensor in tensors if len(tensor) == len(tensors[0])]
        self.rows = [blake3(b"".join(map(bytes, row))).digest() for row in zip(*tables, strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a hook that does nothing."""
        return _InputHook, (False,)


def _has_rows(leaf: object) -> bool:
    if type(leaf) is not torch.Tensor or leaf.is_nested:
        return False
    return leaf.layout == torch.strided and leaf.dim() > 0 and leaf.numel() > 0


def _bytes_by_row(tensor: torch.Tensor) -> Any:
    rows = tensor.detach()[:_MOST_ROWS_OF_A_BATCH]
    dense = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
    return dense.view(-1).view(torch.uint8).view(len(rows), -1).numpy()


class FirstSamples:
    """Call `add_micro_batch` until `hashes` is set. `hashes` is empty if the data is too uniform to tell peers apart.

    If no module's inputs can be seen, the first gradient is hashed instead. Gradients match only at the same weights,
    so that cannot catch a peer that joins later.
    """

    def __init__(self, model: nn.Module | None, parameters: Sequence[torch.Tensor]) -> None:
        self.hashes: tuple[bytes, ...] | None = None
        self._parameters = parameters
        self._hook = _InputHook(is_active=True)
        # Hook every module, since a loop may call the model's parts and never the whole.
        modules = () if model is None else model.modules()
        self._handles = [
            module.register_forward_pre_hook(self._hook, with_kwargs=True)
            for module in modules
            if not isinstance(module, torch.jit.ScriptModule)
        ]
        self._rows: list[bytes] = []
        self._distinct_rows: set[bytes] = set()
        self._rows_of_first_call = 0
        self._gradients: list[bytes] = []
        self._micro_batches = self._micro_batches_with_new_rows = 0

    @property
    def saw_inputs(self) -> bool:
        return bool(self._rows)

    def add_micro_batch(self, salt: bytes) -> None:
        rows, self._hook.rows = self._hook.rows, []
        self._micro_batches += 1
        self._micro_batches_with_new_rows += not self._distinct_rows.issuperset(rows)
        self._rows_of_first_call = self._rows_of_first_call or len(rows)
        self._rows += rows
        self._distinct_rows.update(rows)
        if not self.saw_inputs:
            self._gradients.append(self._hash_gradients(salt))
        if self._has_enough_rows():
            self.hashes = self._hash_rows(salt)
        elif len(self._gradients) == _FEWEST_MICRO_BATCHES:
            self.hashes = (self._gradients[0],) if len(set(self._gradients)) == len(self._gradients) else ()
        elif self._micro_batches == _MOST_MICRO_BATCHES:
            self.hashes = ()
        if self.hashes is not None:
            self.close()

    def _has_enough_rows(self) -> bool:
        return (
            self._micro_batches_with_new_rows >= _FEWEST_MICRO_BATCHES
            and len(self._distinct_rows) >= _FEWEST_SAMPLES
            # The first call may be a warm-up that every peer makes, so the last hash must reach beyond it.
            and len(self._rows) >= 3 * self._rows_of_first_call
        )

    def _hash_rows(self, salt: bytes) -> tuple[bytes, ...]:
        rows = self._rows
        counts = (_FEWEST_SAMPLES << power for power in range((len(rows) // _FEWEST_SAMPLES).bit_length()))
        return tuple(blake3(b"".join([salt, *rows[:count]])).digest() for count in counts)

    def _hash_gradients(self, salt: bytes) -> bytes:
        sums = (checksum(each.grad).cpu().numpy().tobytes() for each in self._parameters if each.grad is not None)
        return blake3(b"".join([salt, *sums])).digest()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
