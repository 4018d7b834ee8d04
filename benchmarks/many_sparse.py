"""The `sparse` strategy with more peers than one machine can run: its real code, in turn, with no network."""

from typing import Any

from benchmarks.job import MAX_GRAD_NORM, Job
from benchmarks.trial import Report, TrialPeer
from hivetrain.compression import SparseCodec
from hivetrain.config import strategy
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Entry, OuterStep, PartRecord, Share, Update
from hivetrain.protocol.member import Seal
from hivetrain.protocol.messages import Plan
from hivetrain.protocol.signing import Signed
from hivetrain.replica.replica import Replica
from hivetrain.strategies import codec_for, partition_for
from hivetrain.strategies.base import MicroBatch

_DIGITS = "123456789"


def train(trial: TrialPeer, job: dict[str, Any], members: int, local_steps: int) -> Report:
    """Rank 1 lifts the reducer's top-k. A download is a member's share of the inputs, and the others' means."""
    if trial.rank:
        strategy._MEAN_TOP_K_FACTOR = members
    settings = RunSettings(run_id="many", strategy="sparse", max_grad_norm=MAX_GRAD_NORM)
    jobs = [Job(**job, rank=rank) for rank in range(members)]
    replicas = [Replica(work.optimizer, work.model, work.scheduler) for work in jobs]
    for replica in replicas:
        replica.follow(settings, trains=True)
    codec, partition = codec_for(settings), partition_for(settings, [tuple(p.shape) for p in replicas[0].masters])
    assert isinstance(codec, SparseCodec)
    parts = partition.parts(part_values := partition.part_values(members, alone=False))
    names = tuple(_DIGITS[rank // 9] + _DIGITS[rank % 9] for rank in range(members))
    downloaded = 0.0
    for step in range(1, jobs[0].steps + 1):
        head, groups = replicas[0].head, replicas[0].schedule.options()
        cut: dict[str, Any] = {"round": step, "contributors": names, "part_values": part_values}
        plan = Plan(**cut, revision=0, parent=head, dropped=(), reducers=(), deal=())
        sent = [
            _contribute(*peer, plan, parts, settings, local_steps) for peer in zip(names, jobs, replicas, strict=True)
        ]
        means = [codec.mean([own[index] for own in sent], [1] * members, len(part)) for index, part in enumerate(parts)]
        inputs = sum(payload.nbytes for own in sent for payload in own) / members
        downloaded += (inputs + sum(mean.nbytes for mean in means)) * (members - 1) / members
        commit = Commit(
            **cut,
            parent=head.hash,
            step=step,
            parts=(PartRecord(hash=bytes(32), absent=()),) * len(parts),
            shares=(),
            statement_hashes=(),
            touched=b"",
            alive_peers=members,
            groups=groups,
            max_grad_norm=None,
            outer=OuterStep(learning_rate=1, momentum=0, next_groups=()),
        )
        update = Update(Entry(commit, Signed(body=commit.to_bytes(), signature=b"")), tuple(means))
        for replica in replicas:
            replica.apply(update, parts, replica.strategy.make_room(parts), leads=True, final=step == jobs[0].steps)
    return {"loss": jobs[0].task.held_out_loss(jobs[0].model), "download": downloaded / jobs[0].steps}


def _contribute(
    name: str, job: Job, replica: Replica, plan: Plan, parts: tuple[range, ...], settings: RunSettings, steps: int
) -> list[memoryview]:
    work = replica.strategy.work
    assert work is not None
    for step in range(steps):
        job.backward()
        work.add([parameter.grad for parameter in replica.workings], MicroBatch(1, 1, None), step, settings)
    share = Share(peer=name, samples=1, weight=1, loss=None, positions=(), base_step=plan.parent.step)
    return list(work.encode(Seal(plan, plan.parent.step), parts, share, settings))
