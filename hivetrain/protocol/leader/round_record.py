"""The leader's record of the round that is open."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from hivetrain.protocol.async_uploads import timing_reducers
from hivetrain.protocol.commit import Doubt, Head, PartRecord, Statement
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.leader.actions import Decide
from hivetrain.protocol.messages import Contact, Plan


@dataclass
class Round:
    number: int
    contributors: tuple[str, ...]
    part_values: int
    deal: list[Contact]
    # When each reducer was last dealt a part or delivered one.
    progress: dict[str, float]
    statements: dict[str, Statement]
    uploaded: tuple[str, ...]
    dense: bool
    opened_at: float
    buffers: bytes = b""
    flush: bool = False
    # Keys and trust stay fixed during the round, so its last plan shows a validator what each reducer was told.
    keys: dict[str, bytes] = field(default_factory=dict)
    trust: dict[str, float] = field(default_factory=dict)
    doubts: list[Doubt] = field(default_factory=list)
    revision: int = 0
    told_enough: bool = False
    # The contributors that were last seen to be still encoding, and when that was.
    encoding: tuple[str, ...] = ()
    encoding_seen_at: float = 0.0
    timings: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    had_nothing: set[str] = field(default_factory=set)
    failed_reducers: set[str] = field(default_factory=set)
    held: dict[int, PartRecord] = field(default_factory=dict)
    # By a contributor's index: the number of held parts that it is missing from.
    absences: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        # By reducer: the parts that it has yet to deliver.
        self._open_parts: dict[str, set[int]] = {}
        for part, contact in enumerate(self.deal):
            self._open_parts.setdefault(contact.peer, set()).add(part)
        self.timing_reducers = timing_reducers(list(self._open_parts), self.number)

    def awaits(self, reducer: str, part: int) -> bool:
        return part in self._open_parts.get(reducer, ())

    def count_open_parts(self, reducer: str) -> int:
        return len(self._open_parts.get(reducer, ()))

    def hold(self, reducer: str, part: int, record: PartRecord, now: float) -> None:
        self._open_parts[reducer].remove(part)
        self.held[part] = record
        self.absences.update(record.absent)
        self.progress[reducer] = now

    def deal_again(self, reducer: str, successors: Iterable[Contact], now: float) -> None:
        """Move a reducer's open parts, in order, to `successors`, which names a peer for each."""
        for part, contact in zip(sorted(self._open_parts.pop(reducer)), successors, strict=True):
            self.deal[part] = contact
            self._open_parts.setdefault(contact.peer, set()).add(part)
            self.progress[contact.peer] = now

    def plan(self, parent: Head, invited: tuple[tuple[str, int], ...]) -> Plan:
        """Build the round's plan. `invited` lists the peers that may make an async upload, each with its round."""
        reducers = {contact.peer: contact for contact in self.deal}
        index = {peer: position for position, peer in enumerate(reducers)}
        return Plan(
            round=self.number,
            revision=self.revision,
            parent=parent,
            contributors=self.contributors,
            dropped=tuple(sorted(self.dropped)),
            reducers=tuple(reducers.values()),
            part_values=self.part_values,
            dense=self.dense,
            buffers=self.buffers,
            flush=self.flush,
            deal=tuple(index[contact.peer] for contact in self.deal),
            uploaded=self.uploaded,
            invited=invited,
            keys=self.keys,
            signed_for={peer: self.statements[peer].round for peer in self.uploaded if self.keys},
            trust=self.trust,
        )

    def decision(
        self, parts: tuple[PartRecord, ...], statements: tuple[Statement, ...], data: DataProgress | None
    ) -> Decide:
        return Decide(
            round=self.number,
            contributors=self.contributors,
            part_values=self.part_values,
            parts=parts,
            statements=statements,
            dense=self.dense,
            doubts=tuple(self.doubts),
            buffers=self.buffers,
            flush=self.flush,
            data=data,
        )
