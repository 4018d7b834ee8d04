"""The reference job, its larger sibling, and a record of each micro-batch's time."""

import bisect
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers.models.llama.modeling_llama  # noqa: F401  (imported once, before the peers are forked)

from hivetrain.config.job import JobSettings
from hivetrain.data.order import own_indices
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.schedules import Ends

MAX_GRAD_NORM = 1.0

_LLAMA = {"model_type": "llama", "vocab_size": 256, "num_attention_heads": 4}
MODELS = {
    "reference": {**_LLAMA, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2},
    "5M": {**_LLAMA, "hidden_size": 256, "intermediate_size": 720, "num_hidden_layers": 6},
}


@dataclass
class Job:
    """Sequences of 64 bytes, AdamW (0.9, 0.95, decay 0.1) or Muon, a warm-up, and cosine decay to a tenth."""

    data: str
    # 0 holds the rate after the warm-up.
    steps: int
    rank: int = 0
    size: str = "reference"
    batch_size: int = 16
    seed: int = 0
    optimizer_name: str = "adamw"
    rate: float = 2e-3
    beta1: float = 0.9
    warmup_steps: int = 60
    # If it is set, this many peers take the corpus's micro-batches in turn, so that none is seen twice.
    turns: int = 0
    # Sleep after each micro-batch, to act as a machine this many times slower.
    slowdown: float = 1
    # The seconds that each micro-batch took, and the index of its first sample.
    durations: list[float] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    position: int = 0

    def __post_init__(self) -> None:
        recipe: dict[str, Any] = {"adam_beta1": self.beta1, "adam_beta2": 0.95, "weight_decay": 0.1}
        recipe |= {"optimizer": self.optimizer_name, "learning_rate": self.rate, "warmup_steps": self.warmup_steps}
        settings = JobSettings.parse({"model": MODELS[self.size], "data": self.data, "seed": self.seed, **recipe})
        self._folder = tempfile.TemporaryDirectory()
        self.task = load_task(*prepare_job(settings, Path(self._folder.name)))
        self.model = self.task.build_model(initial_weights=True)
        self.optimizer = self.task.build_optimizer(self.model)
        self.scheduler = self.task.build_scheduler(self.optimizer, lambda: Ends(self.steps or None))

    def backward(self, size: int | None = None) -> torch.Tensor:
        started, size = time.monotonic(), size or self.batch_size
        first = self.position * self.turns + self.rank * size
        indices = range(first, first + size) if self.turns else own_indices(f"peer {self.rank}", self.position, size)
        batch = self.task.batch(indices)
        self.starts.append(self.position)
        self.position += size
        loss, _ = self.task.loss(self.model, batch)
        loss.backward()
        if self.slowdown > 1:
            time.sleep((self.slowdown - 1) * (time.monotonic() - started))
        self.durations.append(time.monotonic() - started)
        return loss

    def seconds_computing(self, start: int, stop: int) -> float:
        """For the micro-batches that made those samples."""
        return sum(self.durations[bisect.bisect_left(self.starts, start) : bisect.bisect_left(self.starts, stop)])

    def step_alone(self) -> None:
        """What one machine does with the gradients."""
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
