"""`--baseline`: trains a run's config on this machine alone, with no peer and no network."""

import logging
import math
import time
from contextlib import ExitStack, closing

from transformers.utils.logging import disable_progress_bar

from hivetrain.checkpoints.header import Progress
from hivetrain.config.arguments import BaselineArguments
from hivetrain.config.output import OutputSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.reporter import Reporter, report_data
from hivetrain.coordinator.saved_model import TaskModel
from hivetrain.coordinator.scoring import Scoring
from hivetrain.coordinator.step_metrics import StepMetrics, finite
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.loggers import require_packages
from hivetrain.protocol.commit import Head, Outcome
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.ranges import Ranges
from hivetrain.signals import DeferredStop
from hivetrain.strategies.gradients import GradientAccumulator
from hivetrain.strategies.local import clipped
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.batch_size import BatchSize, explaining_lack_of_memory
from hivetrain.trainer.device import Hardware, pick_hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.prefetch import Prefetcher

logger = logging.getLogger(__name__)

_NAME = "baseline"
_MOST_FAILURES_IN_A_ROW = 100


def run_baseline(arguments: BaselineArguments) -> None:
    """Into a folder inside `output_dir`, so that it lies beside the run that it is to be compared with."""
    if arguments.standby or arguments.monitor_only or arguments.resume_from:
        raise ConfigError("--baseline trains from the start, alone; drop --standby, --monitor_only and --resume_from")
    require_packages(arguments)
    hardware = pick_hardware(arguments)
    with ExitStack() as stack:
        stack.enter_context(explaining_lack_of_memory(hardware.device))
        folder = stack.enter_context(RunFolder(arguments.output_dir / _NAME, arguments.run_id))
        _Baseline(arguments, hardware, folder, stack).run()
    logger.info("Peak memory: %s", hardware.peak_memory())


class _Baseline:
    def __init__(self, arguments: BaselineArguments, hardware: Hardware, folder: RunFolder, stack: ExitStack) -> None:
        self._arguments, self._run = arguments, arguments.run_settings()
        job, files = prepare_job(arguments.job_settings(), folder.files_dir, self._run.most_samples)
        stack.callback(files.cache.close)
        task = load_task(job, files, arguments.task, arguments.rewards)
        self._run = self._run.with_epoch(task.dataset.samples)
        self._run.require_countable_end()
        report_data(task.dataset)
        # It pushes nowhere, or it would write over the run's own model.
        self._publisher = Publisher(OutputSettings(keep_checkpoints=arguments.keep_checkpoints), folder.checkpoints_dir)
        newest = self._publisher.store.newest()
        saved = TaskModel(task, lambda: Ends.of(self._run), not newest, hardware.device, arguments.offload_optimizer)
        if newest is not None:
            saved.load(newest)
        disable_progress_bar()
        folder.remember([])
        self._saved, self._replica = saved, saved.replica
        self._position = newest.progress.contributors.get(_NAME, 0) if newest else 0
        self._dataset = task.dataset
        self._tokens = Outcome(None, self._position, saved.replica.data).progress(self._run).tokens
        self._saved_step = saved.replica.step
        self._losses: list[float] = []
        self._mean = GradientAccumulator(saved.replica.workings)
        self._engine = Engine(task, saved.model, hardware, arguments)
        self._size = BatchSize(arguments.batch_size_per_step, hardware.device)
        if arguments.find_batch_size:
            self._size.search(self._engine, task, self._run, 1, arguments.offload_optimizer)
        self._batches = stack.enter_context(closing(Prefetcher(task)))
        self._reporter = stack.enter_context(Reporter(folder, f"{arguments.run_id} ({_NAME})", _NAME, arguments))
        self._scoring = stack.enter_context(closing(Scoring(saved, arguments, self._reporter, self._publisher)))
        logger.info("Training alone from step %d, on %s, in %s", self._saved_step, hardware, folder.path)

    def run(self) -> None:
        arguments, replica, scoring = self._arguments, self._replica, self._scoring
        self._reporter.resume_at(replica.step, replica.step, _no_log)
        scoring.realign()
        scoring.score_the_start(self._dataset)
        if self._is_over():
            logger.info("This baseline has reached its end; to train with other settings, pass a new --output_dir")
        with DeferredStop() as stop:
            while not (stop.requested or self._is_over()):
                metrics = self._take_step()
                saves = arguments.store_checkpoints and replica.step % arguments.save_checkpoint_step_interval == 0
                scoring.poll()
                self._reporter.report(metrics, awaits_scores=(saves or scoring.is_due()) and scoring.start(saves))
                if saves:
                    self._save()
            self._save()
            while not stop.requested and (scoring.poll(timeout=0.25) or scoring.start()):
                pass

    def _is_over(self) -> bool:
        run = self._run
        return self._replica.step >= (run.max_steps or math.inf) or run.is_spent(self._position, self._tokens)

    def _take_step(self) -> StepMetrics:
        """Where peers would take local steps, it steps as often as one of them, on all of the round's samples."""
        run, replica, started, first = self._run, self._replica, time.monotonic(), self._position
        rate = float(replica.optimizer.param_groups[0]["lr"])
        ends_at, last = started + (run.window_seconds or math.inf), first + (run.target_batch_size or math.inf)
        last = min(last, run.max_samples or math.inf)
        loss_sum = weight = held_weight = 0.0
        stepped_at = first
        while True:
            loss, batch_weight = self._next_gradients(held_weight, most=last - self._position)
            loss_sum, weight, held_weight = (
                loss_sum + loss * batch_weight,
                weight + batch_weight,
                held_weight + batch_weight,
            )
            is_full = self._position >= last or time.monotonic() >= ends_at
            if is_full or (run.steps_locally and self._position - stepped_at >= (run.local_batch_size or 1)):
                replica.descend(clipped(self._mean.means(), run.max_grad_norm))
                held_weight, stepped_at = 0.0, self._position
            if is_full:
                break
        samples = self._position - first
        self._losses.append(loss_sum / weight)
        replica.head = Head(step=replica.step + 1, hash=replica.head.hash)
        done, tokens = self._position, self._tokens
        replica.data = DataProgress(dataset=self._dataset.id, samples=done, tokens=tokens, used=((0, done),))
        replica.schedule.advance(Outcome(self._losses[-1], done, replica.data))
        speed = samples / (time.monotonic() - started)
        counts = tokens if run.tokens_per_sample else None, run.epoch_at(done)
        return StepMetrics(replica.step, finite(self._losses[-1]), samples, 1, None, rate, speed, *counts)

    def _next_gradients(self, held_weight: float, most: float) -> tuple[float, float]:
        """Adds one micro-batch to the mean, passing over any that a run would drop."""
        for _ in range(_MOST_FAILURES_IN_A_ROW):
            size = int(min(self._size.samples, most)) if most > 0 else self._size.samples
            pieces = self._batches.take(
                Ranges([(self._position, self._position + size)]), Ranges([(self._position, 2**61)])
            )
            if pieces is None or (result := self._size.backward(self._engine, pieces)) is None:
                continue
            self._position += size
            if result.weight and (gradients := self._replica.gradients.take()) is not None:
                self._tokens += max(0, (self._run.tokens_in(size) or 0) - pieces[0].padding)
                self._mean.add(gradients, result.weight / (held_weight + result.weight), first=not held_weight)
                return result
        raise ConfigError(
            f"step {self._replica.step + 1} gets no finite gradients; lower --learning_rate, or check the data"
        )

    def _save(self) -> None:
        saved, step = self._saved, self._replica.step
        if self._arguments.store_checkpoints and step > self._saved_step:
            progress = Progress(
                run_id=self._run.run_id,
                step=step,
                commit_hash=self._replica.commit_hash,
                loss=finite(sum(self._losses) / len(self._losses)),
                contributors={_NAME: self._position},
            )
            self._publisher.save(saved.model, saved.tokenizer, self._replica.training_state(), progress)
            self._saved_step, self._losses = step, []


def _no_log(step: int) -> StepMetrics:
    raise CheckpointError("a baseline keeps no commit log")
