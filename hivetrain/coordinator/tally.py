"""What a checkpoint says about the steps that led to it."""

import secrets
from collections import Counter

from hivetrain.checkpoints.header import Progress
from hivetrain.coordinator.step_metrics import finite
from hivetrain.protocol.commit import Commit


class Tally:
    """Each peer's samples in the whole run, and the mean loss since the previous checkpoint."""

    def __init__(self, run_id: str, previous: Progress | None) -> None:
        self._run_id = run_id
        self._lineage = previous.lineage if previous else secrets.token_hex(16)
        self._samples = Counter(previous.contributors if previous else {})
        self.start_new_mean()

    def add(self, commit: Commit) -> None:
        for share in commit.shares:
            self._samples[share.peer] += share.samples
        if (loss := finite(commit.loss)) is not None:
            self._loss_sum += loss * commit.samples
            self._loss_samples += commit.samples

    def start_new_mean(self) -> None:
        self._loss_sum, self._loss_samples = 0.0, 0

    def progress(self, step: int, commit_hash: str) -> Progress:
        loss = finite(self._loss_sum / self._loss_samples) if self._loss_samples else None
        return Progress(
            run_id=self._run_id,
            lineage=self._lineage,
            step=step,
            commit_hash=commit_hash,
            loss=loss,
            contributors=dict(self._samples),
        )
