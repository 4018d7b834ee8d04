"""How the trained parameters, laid end to end, are cut into parts. Each round chooses for its number of reducers."""

import functools
import math
from dataclasses import dataclass

_ALIGNMENT = 4096
_SMALLEST_PART = 16384
# Several parts keep a reducer's link busy in both directions, but below this size each costs more than it gains.
_WORTH_SPLITTING = 65536
_MOST_PARTS_WANTED = 8


@dataclass(frozen=True)
class Partition:
    values: int
    # The values in the largest part that the codec allows.
    largest: int
    update_bytes: int

    def part_values(self, reducers: int, alone: bool) -> int:
        each = 1 if alone else min(_MOST_PARTS_WANTED, max(1, self.values // reducers // _WORTH_SPLITTING))
        wanted = math.ceil(self.values / (reducers * each) / _ALIGNMENT) * _ALIGNMENT
        return min(self.largest, max(_SMALLEST_PART, wanted))

    def parts(self, part_values: int) -> tuple[range, ...]:
        return _cut(self.values, part_values)

    def part_bytes(self, part_values: int) -> int:
        """Roughly, for deadlines."""
        return self.update_bytes * min(part_values, self.values) // self.values


@functools.lru_cache(maxsize=16)
def _cut(values: int, part_values: int) -> tuple[range, ...]:
    return tuple(range(start, min(start + part_values, values)) for start in range(0, values, part_values))
