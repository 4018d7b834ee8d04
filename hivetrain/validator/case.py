"""What a validator knows of one step."""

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
# Those of one contributor's parts that bear its signature.
Work = dict[int, tuple[Contribution, Payload]]


@dataclass
class Case:
    entry: Entry
    # The round's last.
    plan: Plan
    # Of every reducer that the round has had.
    contacts: Mapping[str, Contact]
    parts: Sequence[range]
    # The shared weights at the steps that its work may have started from.
    weights: Mapping[int, Weights]
    work: dict[str, Work] = field(default_factory=dict)
    # Each peer whose work looks like another's, and that other.
    twins: dict[str, str] = field(default_factory=dict)

    def share_of(self, peer: str) -> Share | None:
        return next((share for share in self.entry.commit.shares if share.peer == peer), None)

    def update_of(self, peer: str, codec: Codec) -> torch.Tensor:
        """Zero in the parts that the validator lacks."""
        update = torch.zeros(self.parts[-1].stop, dtype=torch.float32, device="cpu")
        for part, (_, payload) in self.work[peer].items():
            codec.decode(payload, update[self.parts[part].start : self.parts[part].stop])
        return update


class Result(NamedTuple):
    finding: Finding | None
    reason: str = ""


PASSED, UNSETTLED = Result("passed"), Result(None)
