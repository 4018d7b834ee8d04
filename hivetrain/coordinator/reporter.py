"""Sends each step's metrics and sample generations to the terminal, the run's files, the loggers and the dashboard."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Self

from hivetrain.config.loggers import LoggerSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.generations_file import GenerationsFile
from hivetrain.coordinator.metrics_file import MetricsFile, scored_steps
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.dashboard import Dashboard
from hivetrain.loggers import Generations, Loggers, Source
from hivetrain.loggers.generations import shortened
from hivetrain.protocol.dataset import Dataset
from hivetrain.protocol.wire import printable

logger = logging.getLogger(__name__)

_TERMINAL_CHARACTERS = 80


def describe_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {score:.4f}" for name, score in scores.items())


def report_data(dataset: Dataset | None) -> None:
    if dataset is not None and (description := printable(dataset.describe())):
        logger.info("The run's data: %s", description)


class Reporter:
    def __init__(
        self, folder: RunFolder, run_id: str, peer_id: str, settings: LoggerSettings, dashboard: Dashboard | None = None
    ) -> None:
        self._file = MetricsFile(folder.metrics_path, self._restore)
        self._generations = GenerationsFile(folder.generations_path)
        self._dashboard = dashboard
        self._loggers = Loggers(settings, Source(run_id, peer_id, folder.path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.release({})
        self._loggers.close()

    def _restore(self, lines: list[dict[str, Any]]) -> None:
        # A line of an abandoned history is dropped or rebuilt without its scores, and its generations go with them.
        self._generations.resume(scored_steps(lines))
        if self._dashboard:
            self._dashboard.restore(lines)
            self._dashboard.show_generations(self._generations.newest)

    def resume(self) -> int | None:
        """Return the last step that was reported."""
        return self._file.resume()

    def resume_at(self, step: int, trusted_step: int, from_log: Callable[[int], StepMetrics]) -> None:
        """Report the steps up to `step` that were committed and never reported, and forget any later ones."""
        added = self._file.resume_at(step, trusted_step, from_log)
        self._loggers.rewind(step)
        for metrics in added:
            self._loggers.log(asdict(metrics))

    def held_out_losses(self) -> dict[int, float]:
        return self._file.held_out_losses()

    def report_scores(self, step: int, scores: dict[str, float]) -> None:
        self._file.add_scores(step, scores)
        if scores:
            logger.info("Held out, at step %d: %s", step, describe_scores(scores))
            self._loggers.log({"step": step} | {f"eval_{name}": score for name, score in scores.items()})
            if self._dashboard:
                self._dashboard.add_scores(step, scores)

    def report_generations(self, generations: Generations) -> None:
        # A restart evaluates a step again if its scores have no loss.
        newest = self._generations.newest
        if not generations.pairs or (newest and newest.step == generations.step):
            return
        self._generations.append(generations)
        first = (shortened(printable(" ".join(text.split())), _TERMINAL_CHARACTERS) for text in generations.pairs[0])
        logger.info('Generated, at step %d: "%s" -> "%s"', generations.step, *first)
        self._loggers.log_generations(generations)
        if self._dashboard:
            self._dashboard.show_generations(generations)

    def report_start(self, step: int) -> None:
        """Report a line for the state before the first step. It is held until its scores come."""
        self._file.keep_through(step - 1)
        self._file.append(start := StepMetrics(step, None, 0, 0, None, None, None), awaits_scores=True)
        if self._dashboard:
            self._dashboard.add_step(asdict(start))

    def report_rollback(self, step: int, target: int, cause: str, rollbacks: int) -> None:
        """Call it before the rollback is carried out. `rollbacks` includes this one."""
        if self._dashboard:
            self._dashboard.rolling_back(step, target, cause, rollbacks)

    def report(self, metrics: StepMetrics, awaits_scores: bool = False) -> None:
        self._file.append(metrics, awaits_scores)
        logger.info("%s", metrics.describe())
        self._loggers.log(line := asdict(metrics))
        if self._dashboard:
            self._dashboard.add_step(line)
