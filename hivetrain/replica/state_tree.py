"""Split a `state_dict` into strict JSON and named tensors, so that it is stored and sent without pickle.

In a skeleton, None, bools, ints, finite floats, strings and lists stand for themselves. Everything else is an object
with one key that names its kind, such as `{"tuple": [0.9, 0.999]}` or `{"tensor": "state.0.exp_avg"}`.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hivetrain.errors import ConfigError, ProtocolError
from hivetrain.replica.stored_tensors import AnyTensor, copy_into

MAX_DEPTH = 32

_NUMPY_TYPES: dict[str, Any] = {
    np.dtype(code).name: np.dtype(code).type
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
# Floats are here because `MultiStepLR` keys a Counter by its milestones, and people write `0.5 * epochs`.
_KEY_TYPES = (int, str, float, np.number)


def flatten(tree: Any) -> tuple[Any, dict[str, AnyTensor]]:
    """Return the tree's skeleton and its tensors, which are not copied and are named after their paths."""
    tensors: dict[str, AnyTensor] = {}
    return _pack(tree, (), tensors), tensors


def unflatten(skeleton: Any, tensors: Mapping[str, AnyTensor]) -> Any:
    """Rebuild a tree, or raise `ProtocolError`. Tensors that the skeleton does not name are ignored."""
    return _unpack(skeleton, 0, dict(tensors))


def copy_to_cpu(tree: dict[str, Any]) -> dict[str, Any]:
    """A copy that later steps do not change."""
    skeleton, tensors = flatten(tree)
    copies = {
        name: copy_into(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor)
        for name, tensor in tensors.items()
    }
    return dict(unflatten(skeleton, copies))


def _pack(node: Any, path: tuple[Any, ...], tensors: dict[str, AnyTensor]) -> Any:
    if len(path) > MAX_DEPTH:
        raise _unstorable(path[:4], f"is nested more than {MAX_DEPTH} deep or contains itself")
    kind = type(node)
    if node is None or kind in (bool, int, str):
        return node
    if kind is float:
        return node if math.isfinite(node) else {"float": repr(node)}
    if kind is bytes:
        return {"bytes": base64.b64encode(node).decode("ascii")}
    if isinstance(node, np.generic) and node.dtype.name in _NUMPY_TYPES:
        return {"numpy": [node.dtype.name, _pack(node.item(), path, tensors)]}
    if isinstance(node, AnyTensor):
        if isinstance(node, torch.Tensor) and node.layout != torch.strided:
            raise _unstorable(path, "is a sparse tensor")
        name = _unused_name(path, tensors)
        tensors[name] = node
        return {"tensor": name}
    if kind in (list, tuple):
        items = [_pack(item, (*path, index), tensors) for index, item in enumerate(node)]
        return items if kind is list else {"tuple": items}
    if kind in (dict, OrderedDict, defaultdict, Counter):
        pairs = []
        for key, value in node.items():
            if not isinstance(key, _KEY_TYPES):
                raise _unstorable(path, f"has a key of type {type(key).__name__}")
            if not _is_safe_key(key):
                raise _unstorable(path, "has a key that is NaN or beyond 64 bits")
            pairs.append([_pack(key, path, tensors), _pack(value, (*path, key), tensors)])
        return {"counter" if kind is Counter else "dict": pairs}
    raise _unstorable(path, f"is of type {kind.__name__}")


def _is_safe_key(key: Any) -> bool:
    # NaN is never found again. Huge integers can all share one hash, which makes building a dict quadratic.
    return key.bit_length() <= 64 if isinstance(key, int) else bool(key == key)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "root"


def _unused_name(path: tuple[Any, ...], taken: Mapping[str, AnyTensor]) -> str:
    # Different paths can read alike: the keys 0 and "0", or "a.b" and "a" then "b".
    name = stem = _dotted(path)
    copies = 1
    while name in taken:
        copies += 1
        name = f"{stem}#{copies}"
    return name


def _unstorable(path: tuple[Any, ...], problem: str) -> ConfigError:
    return ConfigError(
        f"The training state cannot be stored: {_dotted(path)!r} {problem}. "
        "Keep only dense tensors, numbers, strings, lists, tuples and dicts in the state_dict."
    )


def _unpack(node: Any, depth: int, unused: dict[str, AnyTensor]) -> Any:
    if depth > MAX_DEPTH:
        raise _malformed(f"it is nested more than {MAX_DEPTH} deep")
    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) is list:
        return [_unpack(item, depth + 1, unused) for item in node]
    if type(node) is not dict or len(node) != 1:
        raise _malformed("an entry has no kind")
    match next(iter(node.items())):
        case "float", ("inf" | "-inf" | "nan") as text:
            return float(text)
        case "bytes", str(text):
            try:
                return base64.b64decode(text, validate=True)
            except ValueError:
                raise _malformed("an entry is not base64") from None
        case "numpy", [str(dtype), value] if dtype in _NUMPY_TYPES:
            return _numpy_scalar(dtype, value)
        case "tensor", str(name):
            # It is removed once used, because two entries that shared a tensor would overwrite each other in training.
            if name not in unused:
                raise _malformed(f"the tensor {name[:80]!r} is missing or named twice")
            return unused.pop(name)
        case "tuple", list(items):
            return tuple(_unpack(items, depth, unused))
        case "dict", list(pairs):
            return _unpack_pairs(pairs, depth, unused)
        case "counter", list(pairs):
            return Counter(_unpack_pairs(pairs, depth, unused))
    raise _malformed("an entry has an unknown kind or the wrong content")


def _unpack_pairs(pairs: list[Any], depth: int, unused: dict[str, AnyTensor]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for pair in pairs:
        if type(pair) is not list or len(pair) != 2:
            raise _malformed("a dict's entry is not a pair")
        key, value = _unpack(pair, depth, unused)
        if not isinstance(key, _KEY_TYPES) or not _is_safe_key(key) or key in mapping:
            raise _malformed("a dict's key is repeated, or is neither a usable number nor a string")
        mapping[key] = value
    return mapping


def _numpy_scalar(dtype: str, value: Any) -> np.generic:
    if value in ({"float": "inf"}, {"float": "-inf"}, {"float": "nan"}):
        value = float(value["float"])
    scalar_type = _NUMPY_TYPES[dtype]
    if type(value) is not type(scalar_type(0).item()):
        raise _malformed(f"a {dtype} holds a value of another type")
    try:
        with np.errstate(over="raise"):
            return scalar_type(value)
    except ArithmeticError:
        raise _malformed(f"a {dtype} is out of range") from None


def _malformed(problem: str) -> ProtocolError:
    return ProtocolError(f"The training state is malformed: {problem}. Load it from another peer or checkpoint.")
