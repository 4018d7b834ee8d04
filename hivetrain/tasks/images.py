"""Image classification with a feed-forward net."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from huggingface_hub import PyTorchModelHubMixin
from pydantic import Field
from torch import nn

from hivetrain.config.base import Settings
from hivetrain.data.files import RunFiles
from hivetrain.data.images import Images
from hivetrain.hashing import hash_files
from hivetrain.protocol.dataset import Dataset
from hivetrain.tasks.base import LoadedTask, Loss, Scores, mean_scores
from hivetrain.tasks.job import IMAGES_FILE, Job
from hivetrain.tasks.model_config import require_memory

_IMAGES_AT_ONCE = 256

Width = Annotated[int, Field(gt=0, le=2**20)]
ImageBatch = tuple[torch.Tensor, torch.Tensor]


class NetSettings(Settings):
    """What a config's `model` may say."""

    hidden_sizes: list[Width] = Field(default=[256, 128], max_length=100)
    dropout: float = Field(default=0.0, ge=0, lt=1)


class NetConfig(NetSettings):
    shape: list[Width] = Field(min_length=2, max_length=3)
    classes: Width


class ImageClassifier(nn.Module, PyTorchModelHubMixin):
    """Takes images whose pixels run from 0 to 255, and gives logits. `from_pretrained` opens a checkpoint."""

    def __init__(self, shape: Sequence[int], classes: int, hidden_sizes: Sequence[int], dropout: float = 0.0) -> None:
        super().__init__()
        widths = [math.prod(shape), *hidden_sizes]
        self.hidden = nn.Sequential(
            *(nn.Sequential(nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout)) for pair in itertools.pairwise(widths))
        )
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.hidden(images.flatten(1) / 127.5 - 1))


class ImageClassification(LoadedTask):
    def __init__(self, job: Job, files: RunFiles) -> None:
        super().__init__(job, files)
        self._config = NetConfig.parse(job.model)

    @functools.cached_property
    def _images(self) -> Images:
        return Images(self.files.path(IMAGES_FILE), self._config.shape, self._config.classes, self.job.seed)

    def open_data(self) -> None:
        self._images  # noqa: B018

    def architecture(self) -> nn.Module:
        config = self._config
        widths = [math.prod(config.shape), *config.hidden_sizes, config.classes]
        require_memory(sum(map(math.prod, itertools.pairwise(widths))))
        return ImageClassifier(**config.model_dump())

    @functools.cached_property
    def dataset(self) -> Dataset:
        name = f"{hash_files(self.files.path(IMAGES_FILE))[:16]}/{self.job.seed}"
        return Dataset(id=name, samples=self._images.count)

    def batch(self, indices: Sequence[int]) -> ImageBatch:
        return self._images.batch(indices)

    def batch_among(self, count: int, indices: Sequence[int]) -> ImageBatch:
        """Draw a batch from only `count` of the images, which are the same for every peer."""
        return self._images.batch(indices, count)

    def loss(self, model: nn.Module, batch: ImageBatch) -> Loss:
        means, count = _measure(model, batch)
        return means["loss"], count

    def evaluate(self, model: nn.Module, max_samples: int | None) -> Scores:
        return mean_scores(model, self._images.held_out(max_samples, _IMAGES_AT_ONCE), _measure)


def _measure(model: nn.Module, batch: ImageBatch) -> tuple[Mapping[str, Any], int]:
    images, labels = batch
    logits = model(images).float()
    accuracy = (logits.argmax(-1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}, len(labels)
