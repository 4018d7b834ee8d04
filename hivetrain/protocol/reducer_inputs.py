"""A reducer's decisions: which contributions go into a part, and when to stop waiting for more."""

from collections.abc import Iterable
from dataclasses import dataclass

from hivetrain.protocol import timing
from hivetrain.protocol.async_uploads import timing_reducers
from hivetrain.protocol.messages import Contribution, Plan
from hivetrain.protocol.wire import Payload


@dataclass(frozen=True)
class Reduce:
    """Take the weighted mean of these payloads and hand it to everyone."""

    round: int
    part: int
    part_values: int
    dense: bool
    payloads: tuple[Payload, ...]
    weights: tuple[float, ...]
    absent: tuple[int, ...]
    timings: tuple[int, ...]
    # For each payload: its sender's index among the contributors, and how far that sender is trusted.
    present: tuple[int, ...]
    trust: tuple[float, ...]
    refused: tuple[int, ...]
    buffers: bytes = b""


class Reducer:
    """One round's work on the parts dealt to this peer. Each method returns the parts that became ready."""

    def __init__(self, me: str, plan: Plan, part_bytes: int, averaging_timeout: float) -> None:
        self.plan = plan
        self._me = me
        self._part_bytes = part_bytes
        self._ceiling = averaging_timeout
        self._open: dict[int, dict[str, tuple[Payload, float]]] = {}
        self._taken: set[int] = set()
        # The parts that the last plan left open, and how many of the first of them each contributor no longer owes.
        self._order: list[int] = []
        self._settled: dict[str, int] = {}
        self._reports_timings = me in timing_reducers([contact.peer for contact in plan.reducers], plan.round)
        self._awaited = set(plan.contributors)
        self._refused: set[str] = set()
        self._started = 0.0
        self._progress: dict[str, float] = {}
        # When each contributor was last said to be still encoding.
        self._encoding: dict[str, float] = {}

    def planned(self, plan: Plan, now: float) -> list[Reduce]:
        self.plan = plan
        self._awaited -= set(plan.dropped)
        mine = plan.parts_of(self._me)
        if not self._taken.issuperset(mine):
            self._started = now
            self._progress = dict.fromkeys(plan.contributors, now)
        self._open = {part: self._open.get(part, {}) for part in mine if part in self._open or part not in self._taken}
        self._taken.update(mine)
        self._order, self._settled = list(self._open), {}
        return self._ready(self._open)

    def wants(self, peer: str, contribution: Contribution) -> bool:
        inputs = self._open.get(contribution.part)
        return (
            contribution.round == self.plan.round
            and inputs is not None
            and peer not in inputs
            and peer in self._progress
        )

    def received(self, peer: str, contribution: Contribution, payload: Payload, now: float) -> list[Reduce]:
        """Add a contribution whose payload has already been checked."""
        if not self.wants(peer, contribution):
            return []
        # Only the part that is needed next is progress, or a peer could stall the first by sending the others.
        if contribution.part == self._next_owed(peer):
            self._progress[peer] = now
        self._open[contribution.part][peer] = payload, contribution.weight
        return self._ready([contribution.part])

    def still_encoding(self, peers: Iterable[str], now: float) -> None:
        self._encoding.update(dict.fromkeys(self._awaited.intersection(peers), now))

    def gave_up_on(self, peer: str) -> list[Reduce]:
        """Stop waiting for a peer that has sent an unusable part."""
        self._refused.add(peer)
        return self._stop_waiting_for({peer})

    def tick(self, now: float) -> list[Reduce]:
        owing = {peer for peer in self._awaited if self._next_owed(peer) is not None}
        if not owing:
            return []
        time_limit = timing.part_timeout(self._part_bytes, len(self.plan.reducers), self._ceiling)
        # A contributor's upload is timed from when it has encoded its parts.
        ready_at = {peer: max(self._started, self._encoding.get(peer, 0.0)) for peer in owing}
        late = {peer for peer in owing if now - max(self._progress[peer], ready_at[peer]) > time_limit}
        if len(done := self._awaited - owing) > len(owing):
            took = max(self._progress[peer] for peer in done) - self._started
            allowed = timing.GRACE_SECONDS + timing.STRAGGLER_FACTOR * took
            late |= {peer for peer in owing if now - ready_at[peer] > allowed}
        return self._stop_waiting_for(late)

    def _stop_waiting_for(self, peers: set[str]) -> list[Reduce]:
        if self._awaited.isdisjoint(peers):
            return []
        self._awaited -= peers
        return self._ready(self._open)

    def _next_owed(self, peer: str) -> int | None:
        for position in range(self._settled.get(peer, 0), len(self._order)):
            if (part := self._order[position]) in self._open and peer not in self._open[part]:
                return part
            self._settled[peer] = position + 1
        return None

    def _ready(self, parts: Iterable[int]) -> list[Reduce]:
        whole = [part for part in parts if self._awaited <= self._open[part].keys()]
        return [self._reduce(part, self._open.pop(part)) for part in whole]

    def _reduce(self, part: int, inputs: dict[str, tuple[Payload, float]]) -> Reduce:
        contributors = self.plan.contributors
        present = {index: peer for index, peer in enumerate(contributors) if peer in inputs}
        absent = tuple(index for index in range(len(contributors)) if index not in present)
        has_timings = self._reports_timings and not self._open and not self.plan.revision
        return Reduce(
            round=self.plan.round,
            part=part,
            part_values=self.plan.part_values,
            dense=self.plan.dense,
            buffers=self.plan.buffers,
            payloads=tuple(inputs[peer][0] for peer in present.values()),
            weights=tuple(inputs[peer][1] for peer in present.values()),
            absent=absent,
            timings=tuple(map(self._milliseconds_taken, contributors)) if has_timings else (),
            present=tuple(present),
            trust=tuple(self.plan.trust.get(peer, 1.0) for peer in present.values()),
            refused=tuple(index for index in absent if contributors[index] in self._refused),
        )

    def _milliseconds_taken(self, peer: str) -> int:
        if peer == self._me or peer in self.plan.uploaded or peer not in self._awaited:
            return 0
        return 1 + int(1000 * (self._progress[peer] - self._started))
