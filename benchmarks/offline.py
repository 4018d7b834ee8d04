"""Rounds of the strategies' real code, with no network and no leader."""

from collections.abc import Sequence

from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Entry, OuterStep, PartRecord, Share, Update, pack_bits
from hivetrain.protocol.member import Seal
from hivetrain.protocol.messages import Plan
from hivetrain.protocol.signing import Signed
from hivetrain.replica.replica import Replica


def seal(
    replica: Replica,
    settings: RunSettings,
    parts: Sequence[range],
    part_values: int,
    peer: str = "A",
    dense: bool = False,
) -> list[memoryview]:
    """Encode the replica's work for its next step."""
    head = replica.head
    plan = Plan(
        round=head.step + 1,
        revision=0,
        parent=head,
        contributors=(peer,),
        dropped=(),
        reducers=(),
        deal=(),
        part_values=part_values,
        dense=dense,
    )
    share = Share(peer=peer, samples=1, weight=1, loss=None, positions=(), base_step=head.step)
    return list(replica.work.encode(Seal(plan, head.step), parts, share, settings))


def commit_of(
    replica: Replica,
    settings: RunSettings,
    part_values: int,
    means: Sequence[memoryview],
    peers: Sequence[str] = "A",
    dense: bool = False,
) -> Update:
    """The replica's next step, in which every one of the `peers` is in every mean."""
    rate, momentum = settings.outer_step(settings.expected_steps, type(replica.optimizer).__name__, [1] * len(peers))
    commit = Commit(
        parent=replica.head.hash,
        step=replica.step + 1,
        round=replica.step + 1,
        contributors=tuple(peers),
        part_values=part_values,
        dense=dense,
        parts=(PartRecord(hash=bytes(32), absent=()),) * len(means),
        shares=(),
        statement_hashes=(),
        touched=pack_bits([True] * len(replica.masters)),
        alive_peers=len(peers),
        groups=replica.schedule.options(),
        max_grad_norm=settings.max_grad_norm,
        portable=True,
        outer=OuterStep(learning_rate=rate, momentum=momentum, next_groups=()) if settings.steps_locally else None,
    )
    return Update(Entry(commit, Signed(body=commit.to_bytes(), signature=b"")), tuple(means))
