"""What a run is: the description that the founder signs and every member is checked against."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field

from hivetrain.config.compatibility import UPGRADE, for_other_releases, known_settings
from hivetrain.config.run import RunSettings
from hivetrain.config.trust import COORDINATOR
from hivetrain.errors import MismatchError, ProtocolError
from hivetrain.protocol.dataset import Dataset
from hivetrain.protocol.orders import Order
from hivetrain.protocol.wire import Count, IfAny, PeerId, Record, TaggedRecord, printable

# The one key in the job of a run whose peers have models of their own.
EXPERTS_JOB = "experts"

Scalar = bool | int | float | str | None
Option = Scalar | tuple[Scalar, ...]
Options = dict[str, Option]


class FileRef(Record):
    hash: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    size: Count


class TensorSpec(Record):
    name: str
    shape: tuple[Count, ...]
    dtype: str
    group: Count | None = None
    trained: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Blueprint(Record):
    """The shape of a replica. Tensors are matched by position; names are for messages."""

    parameters: tuple[TensorSpec, ...]
    buffers: tuple[TensorSpec, ...]
    optimizer: str
    # Settings that an optimizer keeps outside its groups, which a commit therefore cannot set.
    optimizer_attributes: Options
    groups: tuple[Options, ...]

    @property
    def trained_values(self) -> int:
        return sum(spec.size for spec in self.parameters if spec.trained)

    def first_difference(self, run: "Blueprint") -> str | None:
        """Say why a replica of this shape cannot follow `run`, if it cannot."""
        return next(map(printable, self._differences(run)), None)

    def _differences(self, run: "Blueprint") -> Iterator[str]:
        if self.optimizer != run.optimizer:
            yield f"the optimizer is {self.optimizer} here and {run.optimizer} in the run"
        for key in sorted(self.optimizer_attributes.keys() & run.optimizer_attributes.keys()):
            if (mine := self.optimizer_attributes[key]) != (theirs := run.optimizer_attributes[key]):
                yield f"the optimizer's {key} is {mine} here and {theirs} in the run"
        yield from _tensor_differences("parameter", self.parameters, run.parameters)
        if self.buffers and not run.buffers:
            yield f"buffer {self.buffers[0].name} is not in the run, whose founder may have left out model="
        yield from _tensor_differences("buffer", self.buffers, run.buffers)
        if len(self.groups) != len(run.groups):
            yield f"the optimizer has {len(self.groups)} groups here and {len(run.groups)} in the run"


def _tensor_differences(kind: str, here: tuple[TensorSpec, ...], run: tuple[TensorSpec, ...]) -> Iterator[str]:
    for mine, theirs in itertools.zip_longest(here, run):
        if mine is None:
            hint = " (pass model= to share tensors that the optimizer does not hold)" if theirs.group is None else ""
            yield f"the run has a {kind} {theirs.name} that is missing here{hint}"
        elif theirs is None:
            yield f"{kind} {mine.name} is not in the run"
        elif mine.shape != theirs.shape:
            yield f"{kind} {mine.name} has shape {list(mine.shape)} here and {list(theirs.shape)} in the run"
        elif mine.trained != theirs.trained:
            states = ("trained", "frozen") if mine.trained else ("frozen", "trained")
            yield f"{kind} {mine.name} is {states[0]} here and {states[1]} in the run"
        elif mine.group != theirs.group:
            yield f"{kind} {mine.name} is in optimizer group {mine.group} here and {theirs.group} in the run"
        elif kind == "parameter" and mine.dtype != theirs.dtype:
            yield f"frozen {kind} {mine.name} is {mine.dtype} here and {theirs.dtype} in the run"


class Manifest(TaggedRecord, tag="Manifest"):
    # The parent of the first commit: random, so that no two runs share a history.
    genesis: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    founder: PeerId
    settings: RunSettings
    blueprint: Blueprint
    job: dict[str, Any]
    files: dict[str, FileRef]
    dataset: Dataset | None = None
    # Counts the founder's starts, at each of which it may change the settings.
    revision: Count = 0
    # Whether the founder keeps the run on disk, and so may come back.
    durable: bool = False
    # The lineage of the checkpoint that the run began from, whose Hub repository it may go on in.
    continues: Annotated[str, IfAny] = ""

    @property
    def is_of_experts(self) -> bool:
        return EXPERTS_JOB in self.job

    def require_rounds(self) -> None:
        if self.is_of_experts:
            raise MismatchError("this run is of experts, with no shared model or log; see `hivetrain expert --help`")

    @property
    def learning_rate(self) -> float | None:
        """The first optimizer group's learning rate, before any schedule scales it."""
        group = self.blueprint.groups[0]
        rate = next((group[key] for key in ("max_lr", "initial_lr", "lr") if key in group), None)
        return float(rate) if isinstance(rate, int | float) and rate > 0 else None

    def rate_scale_under(self, order: Order | None) -> float | None:
        return order.learning_rate / own if order and order.learning_rate and (own := self.learning_rate) else None

    def may_lead(self, peer: str) -> bool:
        return peer == self.founder or self.settings.is_standby(peer)

    def is_coordinator(self, peer: str) -> bool:
        """Whether `peer` is the founder, or a standby that the run's settings name."""
        return peer == self.founder or peer in (self.settings.standbys or ())

    def may_validate(self, peer: str) -> bool:
        validators = self.settings.validators or ()
        return peer in validators or (COORDINATOR in validators and self.is_coordinator(peer))

    @property
    def named_peers(self) -> tuple[str, ...]:
        """The peers that the settings name in any role, all of which a closed run admits."""
        run = self.settings
        lists = run.allowed_peers, run.standbys, run.trusted_peers, run.validators
        return tuple(itertools.chain.from_iterable(filter(None, lists)))

    def turn_of(self, peer: str, standby_rank: int | None) -> int | None:
        """Return `peer`'s place in the order of taking over: the founder first, then the standbys. None if it has
        none.
        """
        if peer == self.founder:
            return 0
        if peer in (named := self.settings.standbys or []):
            return 1 + named.index(peer)
        return 1 + standby_rank if self.may_lead(peer) and standby_rank is not None else None

    # JSON, because the job is JSON and an organiser may want to read it.
    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump() | {"settings": for_other_releases(self.settings)}, sort_keys=True).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
            return cls.model_validate(fields | {"settings": known_settings(RunSettings, fields["settings"])})
        except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
            raise ProtocolError(f"the run's manifest cannot be read; {UPGRADE}") from None
