"""Sets of sample indices, stored as ranges so that their size does not grow with the corpus."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

# Each is [start, stop).
Spans = tuple[tuple[int, int], ...]


class Ranges:
    """An immutable set of whole numbers. For speed, put the larger set on the left of `|` and `-`."""

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        # The starts and stops of the ranges, in order.
        self._edges: list[int] = []
        self._set(spans, present=True)

    def _set(self, spans: Iterable[tuple[int, int]], present: bool) -> "Ranges":
        for start, stop in spans:
            if start < stop:
                first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
                self._edges[first:last] = [start] * (first % 2 != present) + [stop] * (last % 2 != present)
        return self

    def _copy(self) -> "Ranges":
        copy = Ranges()
        copy._edges = self._edges.copy()
        return copy

    def __or__(self, other: "Ranges") -> "Ranges":
        return self._copy()._set(other.spans, present=True)

    def __sub__(self, other: "Ranges") -> "Ranges":
        return self._copy()._set(other.spans, present=False)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - (self - other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self._edges == other._edges

    def __hash__(self) -> int:
        return hash(tuple(self._edges))

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(itertools.starmap(range, self.spans))

    def __repr__(self) -> str:
        return f"Ranges({self.spans})"

    @property
    def spans(self) -> Spans:
        return tuple(zip(self._edges[::2], self._edges[1::2], strict=True))

    @property
    def first_span(self) -> tuple[int, int]:
        return self._edges[0], self._edges[1]

    def covers(self, other: "Ranges") -> bool:
        places = ((bisect_right(self._edges, start), stop) for start, stop in other.spans)
        return all(place % 2 and stop <= self._edges[place] for place, stop in places)

    def lowest(self, count: int) -> "Ranges":
        """Return the `count` lowest indices, or all of them if there are fewer."""
        spans = []
        for place in range(0, len(self._edges), 2):
            if count <= 0:
                break
            start, stop = self._edges[place : place + 2]
            spans.append((start, min(stop, start + count)))
            count -= stop - start
        return Ranges(spans)
