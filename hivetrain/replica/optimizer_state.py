"""Puts a saved state into an optimizer, without holding it beside the state that the optimizer has."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hivetrain.replica.stored_tensors import AnyTensor, StoredTensor, copy_into, in_memory, tensors_in

_Overwrites = list[tuple[torch.Tensor, StoredTensor]]


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Do what `load_state_dict` does, for a state whose tensors may be stored. Those in memory are not copied.

    If the optimizer refuses the state, it keeps its own.
    """
    masters = dict(enumerate(master for group in optimizer.param_groups for master in group["params"]))
    overwrites: _Overwrites = []
    reusable = _unshared_state(optimizer, masters.values())
    state = {
        index: _read_entries(entries, masters[index], reusable.get(masters[index], {}), overwrites)
        if index in masters and isinstance(entries, dict)
        else in_memory(entries)
        for index, entries in saved["state"].items()
    }
    readable, before = in_memory({**saved, "state": state}), (optimizer.state, optimizer.param_groups)
    try:
        optimizer.load_state_dict(readable)
    except BaseException:
        optimizer.state, optimizer.param_groups = before
        raise
    if overwrites:
        for own, stored in overwrites:
            copy_into(own, stored)
        # The first load was a trial with the old values, of which the optimizer may have made copies.
        optimizer.load_state_dict(readable)
    for master in masters.values():
        entries = optimizer.state.get(master, {})
        for key, value in entries.items():
            # Fused kernels walk a parameter and its state in memory order.
            if _is_shaped_like(master, value) and value.stride() != master.stride() and not master.is_contiguous():
                entries[key] = torch.empty_like(master).copy_(value)


def zero_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Zero the optimizer's state. It is not deleted, since some optimizers create theirs only once."""
    for tensor in tensors_in(optimizer.state_dict()["state"]):
        if isinstance(tensor, torch.Tensor):
            tensor.zero_()


def require_usable_shapes(
    optimizer: torch.optim.Optimizer, state: dict[int, Any], shapes: Sequence[tuple[int, ...]]
) -> None:
    """Raise ValueError for a peer's state that a fused kernel would overrun, since it trusts the shapes."""
    groups = (group for group in optimizer.param_groups for _ in group["params"])
    for index, (group, shape) in enumerate(zip(groups, shapes, strict=False)):
        for key, value in state.get(index, {}).items() if group.get("fused") else ():
            if not (isinstance(value, AnyTensor) and (value.numel() == 1 if key == "step" else value.shape == shape)):
                raise ValueError("the optimizer's state has the wrong shape")


def _is_shaped_like(master: torch.Tensor, value: Any) -> bool:
    return isinstance(value, AnyTensor) and value.shape == master.shape


def _unshared_state(
    optimizer: torch.optim.Optimizer, masters: Iterable[torch.Tensor]
) -> dict[torch.Tensor, dict[Any, torch.Tensor]]:
    """Return the state's tensors that can be overwritten without changing any other value."""
    dense = {
        master: {
            key: value
            for key, value in entries.items()
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
        }
        for master, entries in optimizer.state.items()
        if isinstance(master, torch.Tensor)
    }
    tensors = [*masters, *(value for entries in dense.values() for value in entries.values())]
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors)
    # An expanded tensor has a stride of 0, and its values share memory with each other.
    return {
        master: {
            key: value
            for key, value in entries.items()
            if users[value.untyped_storage().data_ptr()] == 1 and 0 not in value.stride()
        }
        for master, entries in dense.items()
    }


def _read_entries(
    entries: dict[Any, Any], master: torch.Tensor, own: dict[Any, torch.Tensor], overwrites: _Overwrites
) -> dict[Any, Any]:
    """Read one parameter's state. Where the optimizer has a like tensor, that is kept, and listed in `overwrites`."""

    def read(key: Any, value: Any) -> Any:
        # The optimizer itself decides where its step counts go.
        if not isinstance(value, StoredTensor) or key == "step":
            return in_memory(value)
        old = own.get(key)
        if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
            overwrites.append((old, value))
            return old
        return in_memory(value, master.device)

    return {key: read(key, value) for key, value in entries.items()}
