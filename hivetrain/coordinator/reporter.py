"""Sends each step's metrics to the terminal, `metrics.jsonl` and W&B."""

import logging
from collections.abc import Callable
from typing import Self

from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.metrics_file import MetricsFile
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.coordinator.wandb_logger import WandbLogger

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, folder: RunFolder, run_id: str, peer_id: str, wandb_project: str | None) -> None:
        self._file = MetricsFile(folder.metrics_path)
        self._wandb = WandbLogger(wandb_project, run_id, peer_id, folder.path) if wandb_project else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._wandb:
            self._wandb.close()

    def resume(self) -> int | None:
        """Return the last step that was reported."""
        return self._file.resume()

    def resume_at(self, step: int, trusted_step: int, from_log: Callable[[int], StepMetrics]) -> None:
        """Report the steps up to `step` that were committed and never reported, and forget any later ones."""
        for metrics in self._file.resume_at(step, trusted_step, from_log):
            if self._wandb:
                self._wandb.log(metrics)

    def report(self, metrics: StepMetrics) -> None:
        self._file.append(metrics)
        logger.info("%s", metrics.describe())
        if self._wandb:
            self._wandb.log(metrics)
