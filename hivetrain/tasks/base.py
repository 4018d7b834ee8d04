"""What trainers and coordinators need of any task."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerFast

from hivetrain.data.files import RunFiles
from hivetrain.protocol.dataset import Dataset
from hivetrain.tasks import optimizers, schedules
from hivetrain.tasks.job import Job
from hivetrain.tasks.saved_files import SavedFiles

# Tensors, alone or in tuples, lists and dicts.
Batch = Any
# A mean loss, and its denominator.
Loss = tuple[torch.Tensor, torch.Tensor | float]
Scores = dict[str, float]

_LARGEST_EXPONENT = 700


class Generation(NamedTuple):
    """What the model wrote for a held-out prompt. Either text may hold any character."""

    prompt: str
    completion: str


class LoadedTask(ABC):
    """Only `open_data`, `build_model` and what gives samples read the run's files, which most ranks of a peer lack."""

    # Whether `architecture` can run on torch's meta device, which allocates no memory.
    builds_on_meta = True
    # Whether the seed alone is known to decide the initial weights.
    is_reproducible = True
    # Whether a micro-batch may be cut to any size, because no sample's loss depends on the others.
    has_independent_samples = True

    def __init__(self, job: Job, files: RunFiles) -> None:
        self.job, self.files = job, files

    @property
    def tokenizer(self) -> PreTrainedTokenizerFast | None:
        return None

    @property
    def saved_files(self) -> SavedFiles | None:
        return None

    def open_data(self) -> None:  # noqa: B027
        """Raise a ConfigError now, if the data cannot be used or does not fit the model."""

    @abstractmethod
    def architecture(self) -> nn.Module:
        """The model with any weights, on torch's default device."""

    def build_model(self, initial_weights: bool) -> nn.Module:
        """Build the model on the CPU, in training mode.

        With `initial_weights` it has the run's weights at step 0, the same at every call. Otherwise its weights are
        arbitrary until the run's are loaded.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.job.seed)
            return self._build(initial_weights).train()

    def _build(self, initial_weights: bool) -> nn.Module:
        return self.architecture()

    def frozen_bytes(self, architecture: nn.Module) -> int:
        """Return the memory that the built model's frozen weights take."""
        return sum(parameter.nbytes for parameter in architecture.parameters() if not parameter.requires_grad)

    def require_ranks(self, parallelism: str) -> None:  # noqa: B027
        """Raise a ConfigError if one peer cannot spread this task over several ranks in that way."""

    def shared_part(self, model: nn.Module) -> nn.Module | None:
        """Return the module whose tensors peers share, or None if they share only the optimizer's parameters."""
        return model

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Call it once the model is on its device."""
        return optimizers.build_optimizer(model, self.job)

    def build_scheduler(self, optimizer: torch.optim.Optimizer, ends: Callable[[], schedules.Ends]) -> LRScheduler:
        return schedules.build_scheduler(optimizer, self.job, ends)

    @property
    @abstractmethod
    def dataset(self) -> Dataset: ...

    @abstractmethod
    def batch(self, indices: Sequence[int]) -> Batch:
        """Each sample depends on the run's seed and its index alone. Indices run on through the epochs."""

    def padding_in(self, batch: Batch) -> int:
        """Return the number of tokens by which the batch's samples fall short of the sequence length."""
        return 0

    def fetch_ahead(self, start: int, stop: int) -> None:  # noqa: B027
        """Start to fetch the samples from `start` to `stop`, which will probably be wanted in that order."""

    def any_batch(self) -> Batch:
        """Return a small batch to try the model on."""
        return self.batch([0])

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """Return the mean loss and its denominator, for a batch that is already on the model's device."""

    @abstractmethod
    def evaluate(self, model: nn.Module, max_samples: int | None) -> Scores:
        """Score the model on held-out data. The result is empty if the task has none."""

    def sample_generations(self, model: nn.Module) -> list[Generation]:
        """Answer a few held-out prompts, which are the same at every call. Empty if the task has no prompts."""
        return []

    def held_out_loss(self, model: nn.Module, max_samples: int | None = 2048) -> float:
        return self.evaluate(model, max_samples)["loss"]


def mean_scores(
    model: nn.Module, batches: Iterable[Batch], measure: Callable[[nn.Module, Batch], tuple[Mapping[str, Any], Any]]
) -> Scores:
    """`measure` gives a batch's means and their weight. A `log_perplexity` comes out as a `perplexity`."""
    device = next(model.parameters()).device
    sums: dict[str, float] = defaultdict(float)
    total = 0.0
    with evaluating(model):
        for batch in batches:
            means, weight = measure(model, to_device(batch, device))
            total += float(weight)
            for name, mean in means.items():
                sums[name] += float(mean) * float(weight)
    scores = {name: value / total for name, value in sums.items()} if total else {}
    if "log_perplexity" in scores:
        scores["perplexity"] = math.exp(min(scores.pop("log_perplexity"), _LARGEST_EXPONENT))
    return scores


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def to_device(batch: Batch, device: torch.device) -> Batch:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        moved = [to_device(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(moved)
    return batch
