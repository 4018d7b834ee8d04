"""How the model's buffers are cut into parts, which follow the update's own parts in a round.

A round names the buffers that it exchanges with a mask: a bit for each of the manifest's, the lowest bit first.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hivetrain.protocol.manifest import TensorSpec

_PART_BYTES = 2**20
_VALUE_BYTES = {"float32": 4, "float64": 8, "int64": 8, "uint8": 1}


@dataclass(frozen=True)
class BufferPart:
    """One part of a round that holds buffers. Its payload is the raw values, little-endian."""

    dtype: str
    # Each buffer's index, and the positions of its values that are in this part.
    spans: tuple[tuple[int, range], ...]

    @functools.cached_property
    def values(self) -> int:
        return sum(len(positions) for _, positions in self.spans)

    @property
    def nbytes(self) -> int:
        return self.values * _VALUE_BYTES[self.dtype]


class BufferLayout:
    def __init__(self, specs: Sequence[TensorSpec] = ()) -> None:
        self._dtypes = [wire_dtype(spec.dtype) for spec in specs]
        # A complex number travels as two real ones.
        self._sizes = [spec.size * (2 if spec.dtype.startswith("complex") else 1) for spec in specs]
        # The bytes that the buffers take in a round in which all of them have changed.
        self.most_bytes = sum(size * _VALUE_BYTES[dtype] for size, dtype in zip(self._sizes, self._dtypes, strict=True))
        self.parts = functools.lru_cache(maxsize=4)(self._cut)

    def __repr__(self) -> str:
        return f"BufferLayout({len(self._sizes)} buffers)"

    def union(self, masks: Iterable[bytes]) -> bytes:
        """The mask of the buffers that any of `masks` names. Bits that stand for no buffer are left out."""
        bits = functools.reduce(operator.or_, (int.from_bytes(mask, "little") for mask in masks), 0)
        return _as_bytes(bits & (1 << len(self._sizes)) - 1)

    def _cut(self, mask: bytes) -> tuple[BufferPart, ...]:
        bits, parts = int.from_bytes(mask, "little"), []
        for dtype, value_bytes in _VALUE_BYTES.items():
            named = (index for index, own in enumerate(self._dtypes) if own == dtype and bits >> index & 1)
            parts += [BufferPart(dtype, spans) for spans in self._fill(named, _PART_BYTES // value_bytes)]
        return tuple(parts)

    def _fill(self, buffers: Iterable[int], part_values: int) -> list[tuple[tuple[int, range], ...]]:
        """Lay the buffers end to end, and start a new part whenever one is full."""
        parts: list[list[tuple[int, range]]] = []
        room = 0
        for index in buffers:
            left = range(self._sizes[index])
            while left:
                if not room:
                    parts.append([])
                    room = part_values
                taken, left = left[:room], left[room:]
                parts[-1].append((index, taken))
                room -= len(taken)
        return [tuple(spans) for spans in parts]


def wire_dtype(dtype: str) -> str:
    """The numpy dtype that holds every value of this torch dtype exactly."""
    if dtype in ("float64", "complex128"):
        return "float64"
    if dtype.startswith(("float", "bfloat", "complex")):
        return "float32"
    return "uint8" if dtype in ("bool", "uint8") else "int64"


def mask_of(indices: Iterable[int]) -> bytes:
    return _as_bytes(sum(1 << index for index in indices))


def _as_bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")
