"""What a validator knows of one step."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from hivetrain.compression import Codec
from hivetrain.protocol.commit import Entry, Share
from hivetrain.protocol.messages import Contact, Contribution, Plan
from hivetrain.protocol.verdicts import Finding
from hivetrain.protocol.wire import Payload

Weights = Sequence[torch.Tensor]
# One contributor's validly signed parts, by part number.
Work = dict[int, tuple[Contribution, Payload]]


@dataclass
class StepRecord:
    entry: Entry
    # The last revision of the round's plan.
    plan: Plan
    # The contacts of every reducer that the round has had.
    contacts: Mapping[str, Contact]
    # The update's own parts. The leader reduces those of the buffers, so they need no check.
    parts: Sequence[range]
    # The shared weights, followed by the shared buffers, at the steps that its work may have started from.
    weights: Mapping[int, Weights]
    work: dict[str, Work] = field(default_factory=dict)
    # Each peer whose work looks like another's, and that other.
    twins: dict[str, str] = field(default_factory=dict)
    # Contributors whose part was of an odd size, and reducers that did not hand over their inputs.
    odd: set[str] = field(default_factory=set)
    withheld: set[str] = field(default_factory=set)
    # Each picked peer's total samples in the run, up to this step.
    totals: dict[str, int] = field(default_factory=dict)

    @property
    def in_the_mean(self) -> set[str]:
        commit = self.entry.commit
        everywhere_absent = set.intersection(*(set(part.absent) for part in commit.parts))
        return {peer for index, peer in enumerate(commit.contributors) if index not in everywhere_absent}

    @property
    def typical_samples(self) -> float:
        return statistics.median(share.samples for share in self.entry.commit.shares)

    def parts_of(self, reducer: str) -> list[int]:
        return [part for part in self._parts_by_reducer.get(reducer, ()) if part < len(self.parts)]

    @functools.cached_property
    def _parts_by_reducer(self) -> dict[str, list[int]]:
        return self.plan.parts_by_reducer()

    def share_of(self, peer: str) -> Share | None:
        return next((share for share in self.entry.commit.shares if share.peer == peer), None)

    def update_of(self, peer: str, codec: Codec) -> torch.Tensor:
        """Decode a peer's update, with zeros in the parts that the validator lacks."""
        update = torch.zeros(self.parts[-1].stop, dtype=torch.float32, device="cpu")
        for part, (_, payload) in self.work[peer].items():
            codec.decode(payload, update[self.parts[part].start : self.parts[part].stop])
        return update


class Result(NamedTuple):
    finding: Finding | None
    reason: str = ""


PASSED, VOID = Result("passed"), Result("void")
# The validator lacked something that the check needs. The peer's samples wait for the next check.
UNCHECKED = Result(None)
