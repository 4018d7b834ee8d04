"""How the values that a round exchanges are cut into parts. Each round chooses for its number of reducers."""

import functools
import math
from dataclasses import dataclass, field
from typing import Protocol

from hivetrain.protocol.buffer_layout import BufferLayout, BufferPart

_ALIGNMENT = 4096
_SMALLEST_PART = 16384
# Several parts keep a reducer's link busy in both directions, but below this size each costs more than it gains.
_WORTH_SPLITTING = 65536
_MOST_PARTS_WANTED = 8


class Cut(Protocol):
    """How one round is cut into parts. Both a plan and a commit have these fields."""

    @property
    def part_values(self) -> int: ...

    @property
    def dense(self) -> bool: ...

    @property
    def buffers(self) -> bytes: ...


@dataclass(frozen=True)
class Partition:
    values: int
    # The values in the largest part that the codec allows.
    largest: int
    # An upper bound on the size of an encoded update.
    update_bytes: int
    # If each round covers only a slice of the values: the partition of a dense round, which covers them all.
    whole: "Partition | None" = None
    buffers: BufferLayout = field(default_factory=BufferLayout)

    @property
    def most_bytes(self) -> int:
        """The size of a round that covers every value and every buffer."""
        return self.for_round(dense=True).update_bytes + self.buffers.most_bytes

    def for_round(self, dense: bool) -> "Partition":
        return self.whole if dense and self.whole is not None else self

    def part_values(self, reducers: int, alone: bool) -> int:
        size = min(self.values, self.update_bytes)
        each = 1 if alone else min(_MOST_PARTS_WANTED, max(1, size // reducers // _WORTH_SPLITTING))
        wanted = math.ceil(self.values / (reducers * each) / _ALIGNMENT) * _ALIGNMENT
        return min(self.largest, max(_SMALLEST_PART, wanted))

    def parts(self, part_values: int) -> tuple[range, ...]:
        return _cut(self.values, part_values)

    def parts_of(self, cut: Cut) -> tuple[range, ...]:
        """The update's own parts. Those of the round's buffers come after them."""
        return self.for_round(cut.dense).parts(cut.part_values)

    def buffer_part(self, cut: Cut, part: int) -> BufferPart | None:
        """Return the buffers that a part holds, or None if it is a part of the update itself."""
        parts, index = self.buffers.parts(cut.buffers), part - len(self.parts_of(cut))
        return parts[index] if 0 <= index < len(parts) else None

    def count_parts(self, cut: Cut) -> int:
        return len(self.parts_of(cut)) + len(self.buffers.parts(cut.buffers))

    def count_values(self, cut: Cut, part: int) -> int:
        buffers = self.buffer_part(cut, part)
        return len(self.parts_of(cut)[part]) if buffers is None else buffers.values

    def part_bytes(self, cut: Cut) -> int:
        """Estimate the size of the largest part, for setting deadlines."""
        partition = self.for_round(cut.dense)
        size = partition.update_bytes * min(cut.part_values, partition.values) // partition.values
        return max([size, *(part.nbytes for part in self.buffers.parts(cut.buffers))])


@functools.lru_cache(maxsize=16)
def _cut(values: int, part_values: int) -> tuple[range, ...]:
    return tuple(range(start, min(start + part_values, values)) for start in range(0, values, part_values))
