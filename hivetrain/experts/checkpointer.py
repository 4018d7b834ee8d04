"""An expert's metrics and checkpoints, and its way back to the last good one."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import TypeVar

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import Progress
from hivetrain.config.expert import ExpertArguments
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.metrics_file import MetricsFile
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.reporter import describe_scores
from hivetrain.errors import CheckpointError, SyncError
from hivetrain.experts.learner import Learner, Losses, NotFiniteError
from hivetrain.experts.rankings import Ranking
from hivetrain.loggers import Loggers
from hivetrain.replica.stored_tensors import in_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RELOADS_A_CHECKPOINT = 5


class ExpertCheckpointer:
    """Use it from the learner's thread. Any thread may read `ranking`."""

    def __init__(
        self, learner: Learner, arguments: ExpertArguments, folder: RunFolder, publisher: Publisher, loggers: Loggers
    ) -> None:
        # Only a checkpoint's ranking is published, so none ever comes from steps that turn out to have diverged.
        self.ranking: Ranking = {}
        self._learner, self._arguments, self._publisher, self._loggers = learner, arguments, publisher, loggers
        self._metrics = MetricsFile(folder.metrics_path)
        self._saved_step, self._reloads = -1, 0
        if publisher.store.newest() is None:
            self.save()
        self._reload()

    def _reload(self) -> None:
        learner, checkpoint = self._learner, self._publisher.store.newest()
        assert checkpoint is not None
        learner.load_state(in_memory(load_contents(checkpoint, learner.model)))
        self._saved_step, self.ranking = learner.step, learner.ranking
        self._metrics.keep_through(learner.step)
        self._loggers.rewind(learner.step)

    def guard(self, change: Callable[[], T]) -> T | None:
        """Run `change`. If it breaks the weights, reload the last checkpoint before any caller sees them, and return
        None.
        """
        try:
            return change()
        except NotFiniteError:
            nonfinite_at, self._reloads = self._learner.step + 1, self._reloads + 1
            self._reload()
        if self._reloads > _RELOADS_A_CHECKPOINT:
            raise SyncError(
                f"this expert diverges again and again after step {self._saved_step}; lower --learning_rate"
            )
        logger.warning("The weights are not finite at step %d; going back to step %d", nonfinite_at, self._saved_step)
        return None

    def record(self, losses: Losses) -> None:
        saves = losses.step % self._arguments.save_checkpoint_step_interval == 0
        self._metrics.append(losses, awaits_scores=saves)
        self._loggers.log(asdict(losses))
        if saves:
            try:
                self.save()
            except CheckpointError as error:
                logger.error("%s. Training goes on", error)

    def save(self) -> None:
        learner, arguments = self._learner, self._arguments
        if learner.step <= self._saved_step:
            return
        scores = {} if arguments.serve_only else learner.task.evaluate(learner.model, arguments.eval_samples)
        if not all(map(math.isfinite, scores.values())):
            raise NotFiniteError
        self._metrics.add_scores(learner.step, scores)
        if scores:
            logger.info("Held out, with no network, at step %d: %s", learner.step, describe_scores(scores))
            self._loggers.log({"step": learner.step} | {f"eval_{name}": score for name, score in scores.items()})
        progress = Progress(
            run_id=arguments.run_id, step=learner.step, commit_hash="00" * 32, loss=scores.get("loss"), contributors={}
        )
        self._publisher.save(learner.model, learner.task.saved_files, learner.state(), progress)
        self._saved_step, self._reloads, self.ranking = learner.step, 0, learner.ranking
