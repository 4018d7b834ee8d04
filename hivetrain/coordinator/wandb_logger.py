"""Sends metrics to Weights & Biases from a background thread, so that its failures and delays stay its own."""

import logging
import queue
import threading
from pathlib import Path
from typing import Any

from blake3 import blake3

from hivetrain.coordinator.step_metrics import StepMetrics

logger = logging.getLogger(__name__)

_MOST_WAITING = 100_000
_EXIT_SECONDS = 30.0


class WandbLogger:
    def __init__(self, project: str, run_id: str, peer_id: str, folder: Path) -> None:
        self._options: dict[str, Any] = {
            "project": project,
            "name": run_id,
            # The same id after a restart, so that the charts carry on.
            "id": blake3(f"{peer_id} {run_id}".encode()).hexdigest()[:16],
            "dir": folder,
        }
        self._waiting: queue.SimpleQueue[dict[str, float] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="hivetrain-wandb", daemon=True)
        self._thread.start()

    def log(self, metrics: StepMetrics) -> None:
        self._send(_as_row(metrics))

    def log_scores(self, step: int, scores: dict[str, float]) -> None:
        self._send({"step": step} | {f"eval {name}": score for name, score in scores.items()})

    def _send(self, row: dict[str, float]) -> None:
        if self._thread.is_alive() and self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(row)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_EXIT_SECONDS)
        if self._thread.is_alive():
            logger.warning("W&B did not finish in %.0f s; metrics.jsonl has every step", _EXIT_SECONDS)

    def _run(self) -> None:
        try:
            self._send_until_closed()
        except Exception as error:  # noqa: BLE001 - whatever a logger does, training goes on
            reason = " ".join(str(error).split())
            logger.warning("W&B logging stopped (%s); training goes on, and metrics.jsonl has every step", reason)

    def _send_until_closed(self) -> None:
        import wandb

        # Only the metrics leave the machine: no console output, command line or host details.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            finish_timeout=_EXIT_SECONDS / 2,
        )
        run = wandb.init(resume="allow", settings=settings, **self._options)
        try:
            # Charts follow this key and not W&B's own counter, which cannot go back after a rollback.
            run.define_metric("*", step_metric="step")
            while row := self._waiting.get():
                run.log(row)
        finally:
            run.finish()


def _as_row(metrics: StepMetrics) -> dict[str, float]:
    # The first five names are those of hivemind's own monitor, so that existing dashboards work.
    row = {
        "step": metrics.step,
        "loss": metrics.loss,
        "alive peers": metrics.alive_peers,
        "samples": metrics.samples,
        "performance": metrics.samples_per_second,
        "bytes sent": metrics.bytes_sent,
        "learning rate": metrics.learning_rate,
        "tokens": metrics.tokens,
    }
    return {name: value for name, value in row.items() if value is not None}
