"""A whole run in one process: the strategies' own code, with the peers in turn and no network."""

import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import MAX_GRAD_NORM, MODELS
from benchmarks.offline import commit_of, seal
from hivetrain.config.job import JobSettings
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.strategies import codec_for, partition_for
from hivetrain.strategies.base import MicroBatch
from hivetrain.tasks import LoadedTask, load_task, prepare_job
from hivetrain.tasks.schedules import Ends

_DIGITS = "123456789"
_WARMUP_STEPS = 60


@dataclass(frozen=True)
class Experiment:
    """`steps` steps of `batch` sequences of 64 bytes, each seen once. One peer under `gradients` is one machine."""

    optimizer: str
    rate: float
    size: str = "reference"
    seed: int = 0
    steps: int = 900
    batch: int = 32
    peers: int = 1
    # Each peer's steps in a round.
    local_steps: int = 1
    # How many steps of the next round a peer takes before a round's result arrives.
    late_steps: int = 0
    # Micro-batches and local steps multiply in bf16, which is faster. It changes a setting of the whole process.
    bf16: bool = False
    # More settings of the job, and of the run.
    recipe: dict[str, Any] = field(default_factory=dict, hash=False)
    run: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def rounds(self) -> int:
        return self.steps // self.local_steps

    @property
    def warmup_rounds(self) -> int:
        return -(-_WARMUP_STEPS // self.local_steps)

    def fp16_bytes(self, values: int) -> int:
        """What an all-reduce at every step would send: up to the reducers and back, with nothing for headers."""
        return self.steps * 2 * (self.peers - 1) * 2 * values


def simulate(experiment: Experiment, data: str) -> dict[str, float]:
    """Return the held-out loss, and how many times fewer bytes the payloads took than fp16 at every step would."""
    if experiment.bf16:
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
    recipe = {"optimizer": experiment.optimizer, "learning_rate": experiment.rate, "seed": experiment.seed}
    recipe |= {"adam_beta2": 0.95, "weight_decay": 0.1, "warmup_steps": experiment.warmup_rounds}
    job = JobSettings.parse({"model": MODELS[experiment.size], "data": data, **recipe, **experiment.recipe})
    with tempfile.TemporaryDirectory() as folder:
        task = load_task(*prepare_job(job, Path(folder)))
        assert experiment.steps * experiment.batch <= (task.dataset.samples or 0), "the corpus would be seen twice"
        run = _Run(experiment, task)
        run.train()
        fp16_bytes = experiment.fp16_bytes(sum(map(torch.numel, run.replicas[0].masters)))
        return {"loss": task.held_out_loss(run.models[0]), "fewer_bytes": fp16_bytes / max(1, run.bytes_sent)}


class _Run:
    def __init__(self, experiment: Experiment, task: LoadedTask) -> None:
        self._experiment, self._task, self._next_sample, self.bytes_sent = experiment, task, 0, 0
        common = {"run_id": "simulation", "max_grad_norm": MAX_GRAD_NORM, "max_steps": experiment.rounds}
        alone = {"compression": "none"} if experiment.peers == 1 else {}
        self.settings = RunSettings.parse(common | alone | {"overlap": experiment.late_steps > 0} | experiment.run)
        self.models = [task.build_model(initial_weights=True) for _ in range(experiment.peers)]
        self.replicas = []
        for model in self.models:
            optimizer = task.build_optimizer(model)
            scheduler = task.build_scheduler(optimizer, functools.partial(Ends, experiment.rounds))
            self.replicas.append(replica := Replica(optimizer, model, scheduler))
            replica.follow(self.settings, trains=True)
        self._names = tuple(_DIGITS[rank // 9] + _DIGITS[rank % 9] for rank in range(experiment.peers))
        self._partition = partition_for(self.settings, self.replicas[0].shapes)

    def train(self) -> None:
        experiment = self._experiment
        self._compute(range(experiment.local_steps))
        for step in range(1, experiment.rounds + 1):
            is_last = step == experiment.rounds
            exchange = self._exchange(step, is_last)
            next(exchange)
            for replica in self.replicas:
                replica.look_ahead(True)
            self._compute(range(0 if is_last else experiment.late_steps))
            next(exchange, None)
            self._compute(range(experiment.late_steps, 0 if is_last else experiment.local_steps))

    def _compute(self, steps: range) -> None:
        size = self._experiment.batch // self._experiment.peers
        for held_weight in steps:
            for model, replica in zip(self.models, self.replicas, strict=True):
                samples = range(self._next_sample, self._next_sample + size)
                with torch.autocast("cpu", enabled=self._experiment.bf16):
                    loss, _ = self._task.loss(model, self._task.batch(samples))
                loss.backward()
                gradients = [parameter.grad for parameter in replica.workings]
                replica.work.add(gradients, MicroBatch(1, 1, None), held_weight, self.settings)
                replica.drop_gradients()
                self._next_sample += size

    def _exchange(self, step: int, is_last: bool) -> Iterator[None]:
        """Seal and reduce, pause once, and then apply."""
        settings, peers = self.settings, len(self.replicas)
        dense = settings.is_dense(step, self._experiment.rounds)
        codec, partition = codec_for(settings.in_dense_rounds if dense else settings), self._partition.for_round(dense)
        parts = partition.parts(part_values := partition.part_values(peers, alone=False))
        pairs = zip(self.replicas, self._names, strict=True)
        sent = [seal(replica, settings, parts, part_values, name, dense) for replica, name in pairs]
        means = [codec.mean(inputs, [1] * peers, len(part)) for *inputs, part in zip(*sent, parts, strict=True)]
        # A peer reduces its own share of the parts, so that share of its work does not travel.
        inputs = sum(payload.nbytes for own in sent for payload in own)
        self.bytes_sent += inputs * (peers - 1) // peers + (peers - 1) * sum(mean.nbytes for mean in means)
        yield
        update = commit_of(self.replicas[0], settings, part_values, means, self._names, dense)
        for replica in self.replicas:
            replica.apply(update, parts, replica.strategy.make_room(), leads=True, final=is_last)
