"""L2 norms that are as accurate on a CPU as on a GPU.

torch's CPU kernel adds the squares one after another in fp32, so its norm of 38 million values is 0.24% too low.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A sum of this many squares loses nothing that matters.
_ROW_VALUES = 256
_NORM_FUNCTIONS = (torch.norm, torch.Tensor.norm, torch.linalg.norm, torch.linalg.vector_norm)


def accurate_norm(tensor: torch.Tensor) -> torch.Tensor:
    """The L2 norm of all its values, on its device."""
    if not _needs_care(tensor):
        return torch.linalg.vector_norm(tensor)
    flat = tensor.reshape(-1)
    rows, rest = flat.tensor_split([flat.numel() - flat.numel() % _ROW_VALUES])
    row_norms = torch.linalg.vector_norm(rows.view(-1, _ROW_VALUES), dim=1)
    return torch.linalg.vector_norm(torch.cat([row_norms, rest]), dtype=torch.float64).float()


def total_norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Like `torch.nn.utils.get_total_norm`. It does not wait for the device."""
    return torch.nn.utils.get_total_norm([accurate_norm(each) if _needs_care(each) else each for each in tensors])


def _needs_care(tensor: torch.Tensor) -> bool:
    is_dense_fp32 = tensor.dtype == torch.float32 and tensor.layout == torch.strided
    return is_dense_fp32 and tensor.is_cpu and tensor.numel() > _ROW_VALUES


class AccurateNorms(TorchFunctionMode):
    """Within the block, and in this thread alone, the L2 norm of a whole tensor is `accurate_norm`.

    This covers the norms inside optimizers such as LAMB, whoever wrote them. On a rank of a sharded peer, `joined`
    turns the norm of its rows into that of the whole tensor.
    """

    def __init__(self, joined: Callable[[torch.Tensor], torch.Tensor] = lambda norm: norm) -> None:
        super().__init__()
        self._joined = joined

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NORM_FUNCTIONS and args and _is_whole_l2_norm(func, *args, **kwargs):
            return self._joined(accurate_norm(args[0]))
        if (
            func is torch._foreach_norm
            and args
            and all(_is_whole_l2_norm(func, t, *args[1:], **kwargs) for t in args[0])
        ):
            norms = map(accurate_norm, args[0]) if any(map(_needs_care, args[0])) else func(*args, **kwargs)
            return tuple(map(self._joined, norms))
        return func(*args, **kwargs)


def _is_whole_l2_norm(function: Callable[..., Any], tensor: torch.Tensor, *others: Any, **named: Any) -> bool:
    order, *rest = others or (named.pop("p", named.pop("ord", None)),)
    # Of a matrix, `linalg.norm` of order 2 is the largest singular value.
    is_l2 = order in (None, "fro") or (order == 2 and (function is not torch.linalg.norm or tensor.ndim == 1))
    return is_l2 and all(option is None or option is False for option in (*rest, *named.values()))
