"""The signed records of a run's history."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, WrapSerializer

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.manifest import Options
from hivetrain.protocol.part_table import PartTable, shortened
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.verdicts import Rating
from hivetrain.protocol.wire import (
    BufferMask,
    Count,
    Digest,
    IfAny,
    Name,
    PartValues,
    Payload,
    PeerId,
    Record,
    TaggedRecord,
    Weight,
    digest,
)

MAX_POSITION_RANGES = 1024
MAX_LOSS = 1e30

# What the organiser's order multiplies each group's learning rate by. None stands for 1.
RateScale = Annotated[Annotated[float, Field(gt=0)] | None, IfAny]


class Batches(NamedTuple):
    """Consecutive micro-batches of one size that were computed on the same weights."""

    number: Annotated[int, Field(gt=0, lt=2**40)]
    # The number of samples in each micro-batch.
    size: Annotated[int, Field(gt=0, lt=2**40)]
    # The step of the weights that they were computed on.
    step: Count


class Share(Record):
    """One contributor's work in a step."""

    peer: PeerId
    # 0 only in a flush, and then `positions` is one empty range.
    samples: Annotated[int, Field(ge=0, lt=2**40)]
    weight: Weight
    loss: Annotated[float, Field(ge=-MAX_LOSS, le=MAX_LOSS)] | None
    # Ranges [start, stop) of sample indices: the run's if the leader `dealt` them, and otherwise the peer's own.
    positions: Annotated[tuple[tuple[Count, Count], ...], Field(max_length=MAX_POSITION_RANGES)]
    dealt: Annotated[bool, IfAny] = False
    # The number of tokens by which the samples fall short of `tokens_per_sample`, in total.
    padding: Annotated[Count, IfAny] = 0
    # The step of the oldest weights that the work was computed on.
    base_step: Count
    bytes_sent: Annotated[int, Field(ge=0, lt=2**50)] = 0
    # In a validated run: how the samples were split into micro-batches, so that a validator can repeat the work.
    batches: Annotated[tuple[Batches, ...], Field(max_length=MAX_POSITION_RANGES), IfAny] = ()
    # The places in `batches` of those that were computed a step ahead of their weights.
    ahead: Annotated[tuple[Count, ...], Field(max_length=MAX_POSITION_RANGES), IfAny] = ()

    @property
    def claimed_samples(self) -> int:
        """The number of samples that the peer named. It exceeds `samples` if the leader capped the count."""
        return sum(stop - start for start, stop in self.positions)

    def indices(self) -> Iterator[int]:
        """Yield the sample indices in the order in which they were computed."""
        return itertools.chain.from_iterable(itertools.starmap(range, self.positions))

    def tokens(self, settings: RunSettings) -> int:
        return max(0, (settings.tokens_in(self.samples) or 0) - self.padding)


class Statement(TaggedRecord, tag="Statement"):
    """What a contributor signs, once a round."""

    parent: Digest
    round: Count
    share: Share
    # A bit for each trained parameter, set if it had a gradient.
    touched: bytes
    # The hash of its parts' hashes, end to end, so that a statement does not grow with the model.
    parts_hash: Digest


class PartRecord(Record):
    hash: Digest
    # Indices of the round's contributors that are not in this part's mean.
    absent: tuple[Count, ...]
    # The part's size in bytes, or None if the codec's output has a fixed size.
    size: Count | None = None
    # As the reducer reports them: the contributors that it clipped, and the absent ones whose bytes it refused.
    clipped: Annotated[tuple[Count, ...], IfAny] = ()
    refused: Annotated[tuple[Count, ...], IfAny] = ()

    def among(self, contributors: int) -> "PartRecord":
        """Return a copy without duplicate indices, or any that are out of range for so many contributors."""
        named = {name: getattr(self, name) for name in ("absent", "clipped", "refused")}
        kept = {name: tuple(sorted({i for i in each if i < contributors})) for name, each in named.items() if each}
        return self.model_copy(update=kept) if kept else self


def _read_parts(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    # The table has been validated, and validating each part again would copy the lists that they share.
    return tuple(PartRecord.model_construct(**fields) for fields in PartTable.model_validate(given).parts())


def _write_parts(parts: tuple[PartRecord, ...], plainly: SerializerFunctionWrapHandler) -> Any:
    return shortened(plainly(parts))


class Doubt(Record):
    """A reducer's result that the leader set aside, and reduced again itself."""

    reducer: PeerId
    part: Count
    hash: Digest


class OuterStep(Record):
    """How a strategy with local steps applies the mean, and how peers step from there."""

    learning_rate: float
    momentum: float
    next_groups: tuple[Options, ...]
    next_rate_scale: RateScale = None


class Term(Record):
    """One peer's time as the leader."""

    number: Count = 0
    # The number of rollbacks so far. A history with more rollbacks wins over one with more samples.
    rollbacks: Count = 0

    def first_round(self, leader: str) -> int:
        """Pick the term's first round number, which differs even between two leaders with the same term `number`."""
        return self.number % 2**21 << 40 | int.from_bytes(digest(leader.encode())[:4]) << 7


class RoundTimes(NamedTuple):
    """Where the time since the last commit went, in milliseconds by the leader's clock."""

    # The run was paused, or had too few trainers.
    idle: Count
    # Until the leader sent the round's plan.
    computing: Count
    # From the plan until the last contributor had encoded its work.
    encoding: Count
    # From the end of encoding until the leader held every reduced part.
    exchanging: Count


class Outcome(NamedTuple):
    """The facts about a step that a learning-rate schedule may need."""

    loss: float | None
    total_samples: int
    data: DataProgress | None = None

    def progress(self, settings: RunSettings) -> DataProgress:
        """Return the progress through the data. If the run deals no samples, assume that none had padding."""
        return self.data or DataProgress(samples=self.total_samples, tokens=settings.tokens_in(self.total_samples) or 0)


class Commit(TaggedRecord, tag="Commit"):
    parent: Digest
    step: Count
    term: Term = Term()
    round: Count
    contributors: tuple[PeerId, ...]
    # Each part but the last has this many values.
    part_values: PartValues
    dense: bool = False
    # The buffers whose parts follow those of the update.
    buffers: Annotated[BufferMask, IfAny] = b""
    # Whether this was a flush: a short round that took all local progress because the run was stopping.
    flush: Annotated[bool, IfAny] = False
    parts: Annotated[tuple[PartRecord, ...], BeforeValidator(_read_parts), WrapSerializer(_write_parts)]
    shares: tuple[Share, ...]
    statement_hashes: tuple[Digest, ...]
    touched: bytes
    alive_peers: Count
    # Each optimizer group's options for this step, the learning rate among them.
    groups: tuple[Options, ...]
    max_grad_norm: float | None
    # Whether the step rounds Adam's options and takes norms accurately, so that unlike hardware agrees on it.
    # The steps in older logs did not, and are replayed as they were taken.
    portable: Annotated[bool, IfAny] = False
    outer: OuterStep | None = None
    # If set, every replica takes a fingerprint with this seed after the step.
    fingerprint_seed: Digest | None = None
    leader_bytes_sent: Count = 0
    # The samples in the whole run, this step included.
    total_samples: Count = 0
    # The progress through the data after this step, if the leader deals out the samples.
    data: Annotated[DataProgress | None, IfAny] = None
    doubts: Annotated[tuple[Doubt, ...], IfAny] = ()
    # Validators' reports on earlier steps, and the changes that they make to peers' track records.
    reports: Annotated[tuple[Signed, ...], IfAny] = ()
    ratings: Annotated[tuple[Rating, ...], IfAny] = ()
    # The founder's orders that take effect at this step, and how many orders are in force.
    orders: Annotated[tuple[Signed, ...], IfAny] = ()
    order_count: Annotated[Count, IfAny] = 0
    rate_scale: RateScale = None
    # The display names of contributors that have just set or changed them.
    names: Annotated[dict[PeerId, Name], IfAny] = Field(default={})
    # Unix time by the leader's clock, used only for charts.
    time: Annotated[Count, IfAny] = 0
    times: Annotated[RoundTimes | None, IfAny] = None

    @property
    def parent_head(self) -> "Head":
        return Head(step=self.step - 1, hash=self.parent)

    @property
    def samples(self) -> int:
        return sum(share.samples for share in self.shares)

    @property
    def loss(self) -> float | None:
        losses = [(share.loss, share.weight) for share in self.shares if share.loss is not None]
        return sum(loss * weight for loss, weight in losses) / sum(weight for _, weight in losses) if losses else None

    @property
    def clipped_parts(self) -> Counter[str]:
        """The number of parts that were clipped, for each contributor."""
        return Counter(self.contributors[index] for part in self.parts for index in part.clipped)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.loss, self.total_samples, self.data)

    @property
    def latest_groups(self) -> tuple[Options, ...]:
        return self.groups if self.outer is None else self.outer.next_groups

    @property
    def latest_rate_scale(self) -> float | None:
        return self.rate_scale if self.outer is None else self.outer.next_rate_scale

    @property
    def learning_rate(self) -> float | None:
        rate = self.groups[0].get("lr")
        return float(rate) * (self.rate_scale or 1) if isinstance(rate, int | float) else None

    @property
    def bytes_sent(self) -> int:
        return self.leader_bytes_sent + sum(share.bytes_sent for share in self.shares)


class Fingerprint(TaggedRecord, tag="Fingerprint"):
    """Random projections of a replica, by kind: the weights, and each kind of optimizer state."""

    step: Count
    commit_hash: Digest
    seed: Digest
    # A hash of the optimizer state's keys, shapes and step counts.
    structure: Digest
    # A hash of the shared buffers.
    buffers: bytes = b""
    # These may be NaN or infinite, since a run that has diverged must still be able to send a fingerprint.
    sketches: dict[str, tuple[Annotated[float, Field(allow_inf_nan=True)], ...]]


class Head(Record):
    """A position in the commit history."""

    step: Count
    hash: Digest


@dataclass(frozen=True)
class Entry:
    """A commit whose signature has been checked."""

    commit: Commit
    signed: Signed

    @classmethod
    def open(cls, signed: Signed) -> "Entry":
        """Check that the commit's own signer signed it. Whether that peer may lead is for the caller to ask."""
        return cls(signed.signer.open(Commit, signed), signed)

    @property
    def head(self) -> Head:
        return Head(step=self.commit.step, hash=self.signed.hash)

    def require_child_of(self, head: Head) -> None:
        if (self.commit.step, self.commit.parent) != (head.step + 1, head.hash):
            raise ProtocolError(f"commit {self.commit.step} does not follow this peer's step {head.step}")


@dataclass(frozen=True)
class Update:
    """A commit with the bytes of all its parts, whose hashes have been checked."""

    entry: Entry
    payloads: tuple[Payload, ...]

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that the update takes. For a tiny model, the commit itself dominates."""
        return max(16384, sum(payload.nbytes for payload in self.payloads))


def best_branch(branches: Iterable[Sequence[Entry]], rollbacks: int) -> Sequence[Entry]:
    """Choose which of the branches that follow one head to adopt, ignoring any that a rollback has undone."""
    branches_in_force = [branch for branch in branches if branch and branch[-1].commit.term.rollbacks >= rollbacks]
    return max(
        branches_in_force,
        key=lambda branch: (branch[-1].commit.term.rollbacks, sum(entry.commit.samples for entry in branch)),
        default=(),
    )


def pack_bits(flags: Iterable[bool]) -> bytes:
    bits = list(flags)
    return sum(1 << index for index, bit in enumerate(bits) if bit).to_bytes((len(bits) + 7) // 8, "little")


def unpack_bits(packed: bytes, count: int) -> list[bool]:
    value = int.from_bytes(packed, "little")
    return [bool(value >> index & 1) for index in range(count)]
