"""What the leader's state machine asks its driver to do."""

from dataclasses import dataclass

from hivetrain.protocol.commit import Doubt, PartRecord, Statement
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.wire import Message


@dataclass(frozen=True)
class Tell:
    """Send to one member, or to all if `peer` is None."""

    peer: str | None
    message: Message


@dataclass(frozen=True)
class Expel:
    peer: str
    reason: str


@dataclass(frozen=True)
class Decide:
    """Sign and send this round's commit, then call `Leader.committed`."""

    round: int
    contributors: tuple[str, ...]
    part_values: int
    parts: tuple[PartRecord, ...]
    statements: tuple[Statement, ...]
    dense: bool = False
    doubts: tuple[Doubt, ...] = ()
    buffers: bytes = b""
    flush: bool = False
    data: DataProgress | None = None


Action = Tell | Expel | Decide
