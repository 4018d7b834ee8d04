"""Decides which steps are evaluated, and takes their scores to the metrics and to the choice of the best checkpoint."""

import functools
import logging

from hivetrain.config.output import OutputSettings
from hivetrain.coordinator.evaluator import Evaluation, Evaluator
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.reporter import Reporter
from hivetrain.coordinator.saved_model import SavedModel
from hivetrain.devices import pick_device
from hivetrain.protocol.dataset import Dataset

logger = logging.getLogger(__name__)


class Scoring:
    """Runs evaluations in the background. Call its methods only between steps, starting with `realign`."""

    def __init__(self, saved: SavedModel, settings: OutputSettings, reporter: Reporter, publisher: Publisher) -> None:
        self._replica, self._reporter, self._publisher = saved.replica, reporter, publisher
        self._interval = settings.eval_interval or (
            0 if settings.store_checkpoints else settings.save_checkpoint_step_interval
        )
        self._evaluator: Evaluator | None = None
        if saved.evaluate is not None and settings.eval_interval != 0:
            evaluate = functools.partial(saved.evaluate, max_samples=settings.eval_samples)
            device = pick_device(settings.eval_device, "--eval_device")
            self._evaluator = Evaluator(saved.model, evaluate, saved.generate, device)
        self._started_step = 0
        self._is_of_a_checkpoint = False
        self._has_skipped = False

    def realign(self) -> None:
        """Reload the known scores. After the replica has jumped, call `abandon`, resume the metrics, and then this."""
        losses = self._publisher.store.held_out_losses = {**self._reporter.held_out_losses()}
        self._started_step = max(losses, default=0)

    def score_the_start(self, dataset: Dataset | None) -> None:
        """If the organiser gave data to evaluate on, score it before the run or its phase has trained."""
        step, data = self._replica.step, self._replica.data
        is_wanted = (
            dataset is not None and dataset.has_eval_data and step == (data.phase.step if data and data.phase else 0)
        )
        if is_wanted and self._evaluator is not None and step not in self._publisher.store.held_out_losses:
            self._reporter.report_start(step)
            # Treat it like a checkpoint's evaluation, so that no later step displaces it.
            self._is_of_a_checkpoint, self._started_step = True, step
            self._evaluator.start(step)

    def is_due(self) -> bool:
        return bool(self._interval) and self._replica.step // self._interval > self._started_step // self._interval

    def start(self, of_a_checkpoint: bool = False) -> bool:
        """Score the replica's step, unless that is done or an earlier one is being scored. Tells whether it began."""
        step = self._replica.step
        self.poll()
        if self._evaluator is None or step == self._started_step:
            return False
        # Only a checkpoint can be the best, so its score matters more.
        if self._evaluator.is_busy and of_a_checkpoint and not self._is_of_a_checkpoint:
            self.abandon()
            self._reporter.report_scores(self._started_step, {})
        if not self._evaluator.is_busy:
            self._is_of_a_checkpoint = of_a_checkpoint
            self._started_step, self._publisher.store.held_out_losses[step] = step, None
            self._evaluator.start(step)
            return True
        if not self._has_skipped:
            self._has_skipped = True
            logger.info("Evaluation is slower than the run, so it skips steps; see --eval_samples and --eval_device")
        return False

    def poll(self, timeout: float = 0.0) -> bool:
        """Record the scores and generations that have come. Returns whether an evaluation is still running."""
        while self._evaluator is not None and (result := self._evaluator.take(timeout)) is not None:
            if isinstance(result, Evaluation):
                self._record(result)
            else:
                self._reporter.report_generations(result)
        return self._evaluator is not None and self._evaluator.is_busy

    def _record(self, evaluation: Evaluation) -> None:
        self._reporter.report_scores(evaluation.step, evaluation.scores)
        self._publisher.store.held_out_losses[evaluation.step] = evaluation.scores.get("loss")
        self._forget_awaited()
        self._publisher.tidy()

    def _forget_awaited(self) -> None:
        store = self._publisher.store
        store.held_out_losses = {step: loss for step, loss in store.held_out_losses.items() if loss is not None}

    def abandon(self) -> None:
        if self._evaluator is not None:
            self._evaluator.abandon()
            self._forget_awaited()

    def close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()
