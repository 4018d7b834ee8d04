"""Stand-ins for gradients. Each says whose work it is, so that a mean says exactly what went into it."""

from collections.abc import Sequence
from typing import NamedTuple

from hivetrain.protocol.wire import Payload


class Ingredient(NamedTuple):
    # The number of a sealed accumulator, among all of the schedule's.
    work: int
    part_values: int
    part: int
    weight: float


def part_of(work: int, part_values: int, part: int) -> Payload:
    return memoryview(b"%d %d %d" % (work, part_values, part))


def mean_of(payloads: Sequence[Payload], weights: Sequence[float]) -> Payload:
    return memoryview(b",".join(b"%b %a" % (bytes(p), weight) for p, weight in zip(payloads, weights, strict=True)))


def ingredients_of(mean: Payload) -> list[Ingredient]:
    terms = [term.split() for term in bytes(mean).split(b",") if term]
    return [Ingredient(int(work), int(values), int(part), float(weight)) for work, values, part, weight in terms]
