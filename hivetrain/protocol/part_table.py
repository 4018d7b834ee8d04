"""A short form of a commit's parts, for when they name many contributors as absent, clipped or refused.

A contributor that drops out is missing from most parts, so a list in each part would grow with the model times the
run. The table holds each distinct list once, as a bit mask, and the parts refer to it by its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from hivetrain.protocol.buffer_layout import mask_of
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.wire import Count, Digest, Record

# A commit whose parts name no more contributors than this in all keeps the plain lists.
MOST_NAMED_PLAINLY = 4096
_LISTS = ("absent", "clipped", "refused")
# The leader may contribute too. All decoded lists share these objects.
_INDICES = tuple(range(MAX_MEMBERS + 1))


class PartTable(Record):
    masks: tuple[Annotated[bytes, Field(max_length=(len(_INDICES) + 7) // 8)], ...]
    # For each part: its hash, its size, and the place in `masks` of each of `_LISTS`.
    rows: tuple[tuple[Digest, Count | None, Count, Count, Count], ...]

    def parts(self) -> Iterator[dict[str, Any]]:
        """Yield each part's fields. Raises ValueError, as any other malformed field does."""
        lists = [_indices_in(mask) for mask in self.masks]
        for part_hash, size, *places in self.rows:
            if max(places) >= len(lists):
                raise ValueError("a part refers to a mask that the table lacks")
            yield {"hash": part_hash, "size": size} | {name: lists[at] for name, at in zip(_LISTS, places, strict=True)}


def shortened(parts: Sequence[Mapping[str, Any]]) -> Any:
    """Return the fields of a `PartTable` in place of the parts' own, if those name many contributors."""
    if sum(len(part.get(name, ())) for part in parts for name in _LISTS) <= MOST_NAMED_PLAINLY:
        return parts
    places: dict[tuple[int, ...], int] = {}
    rows = [
        (part["hash"], part["size"], *(places.setdefault(part.get(name, ()), len(places)) for name in _LISTS))
        for part in parts
    ]
    return {"masks": [mask_of(set(indices)) for indices in places], "rows": rows}


def _indices_in(mask: bytes) -> tuple[int, ...]:
    lowest_first = f"{int.from_bytes(mask, 'little'):b}"[::-1]
    return tuple(index for index, bit in zip(_INDICES, lowest_first, strict=False) if bit == "1")
