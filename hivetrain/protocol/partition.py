"""How the values that a round exchanges are cut into parts. Each round chooses for its number of reducers."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

_ALIGNMENT = 4096
_SMALLEST_PART = 16384
# Several parts keep a reducer's link busy in both directions, but below this size each costs more than it gains.
_WORTH_SPLITTING = 65536
_MOST_PARTS_WANTED = 8


class Cut(Protocol):
    """A round's choice, as its plan and its commit state it."""

    @property
    def part_values(self) -> int: ...

    @property
    def dense(self) -> bool: ...


@dataclass(frozen=True)
class Partition:
    values: int
    # The values in the largest part that the codec allows.
    largest: int
    # At most.
    update_bytes: int
    # If rounds take turns over the values: that of a dense round, which covers them all.
    whole: "Partition | None" = None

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
        return self.for_round(cut.dense).parts(cut.part_values)

    def part_bytes(self, cut: Cut) -> int:
        """Roughly, for deadlines."""
        partition = self.for_round(cut.dense)
        return partition.update_bytes * min(cut.part_values, partition.values) // partition.values


@functools.lru_cache(maxsize=16)
def _cut(values: int, part_values: int) -> tuple[range, ...]:
    return tuple(range(start, min(start + part_values, values)) for start in range(0, values, part_values))
