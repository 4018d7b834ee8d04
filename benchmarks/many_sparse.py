"""The `sparse` strategy with more peers than one machine can run: its real code, in turn, with no network."""

from typing import Any

from benchmarks.job import MAX_GRAD_NORM, Job
from benchmarks.offline import commit_of, seal
from benchmarks.trial import Report, TrialPeer
from hivetrain.compression import SparseCodec
from hivetrain.config import strategy
from hivetrain.config.run import RunSettings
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
        sent = []
        for name, work, replica in zip(names, jobs, replicas, strict=True):
            _step_locally(work, replica, settings, local_steps)
            sent.append(seal(replica, settings, parts, part_values, name))
        means = [codec.mean([own[index] for own in sent], [1] * members, len(part)) for index, part in enumerate(parts)]
        inputs = sum(payload.nbytes for own in sent for payload in own) / members
        downloaded += (inputs + sum(mean.nbytes for mean in means)) * (members - 1) / members
        update = commit_of(replicas[0], settings, part_values, means, names)
        for replica in replicas:
            replica.apply(update, parts, replica.strategy.make_room(), leads=True, final=step == jobs[0].steps)
    return {"loss": jobs[0].task.held_out_loss(jobs[0].model), "download": downloaded / jobs[0].steps}


def _step_locally(job: Job, replica: Replica, settings: RunSettings, steps: int) -> None:
    work = replica.strategy.work
    assert work is not None
    for step in range(steps):
        job.backward()
        work.add([parameter.grad for parameter in replica.workings], MicroBatch(1, 1, None), step, settings)
