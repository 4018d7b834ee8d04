"""A task as an expert sees it: inputs that travel, targets that stay, and a model cut in two before its last layer."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from hivetrain.config.expert import ExpertArguments
from hivetrain.data.files import OwnFiles
from hivetrain.data.order import own_indices
from hivetrain.errors import ConfigError
from hivetrain.experts.spec import PADDING, ExpertSpec
from hivetrain.protocol.wire import digest
from hivetrain.tasks import LoadedTask, load_task, prepare_job
from hivetrain.tasks.base import Batch
from hivetrain.tasks.causal_lm import next_tokens
from hivetrain.tasks.images import ImageClassification, ImageClassifier
from hivetrain.tasks.loading import make_task
from hivetrain.tasks.prepare import job_without_data
from hivetrain.tasks.text import IGNORED, TextTask


class SplitBatch(NamedTuple):
    # The batch in the task's own form.
    batch: Batch
    # The inputs in the form that is sent to experts. Any rows beyond the targets' have no label.
    inputs: torch.Tensor
    targets: torch.Tensor


def open_task(arguments: ExpertArguments, files_dir: Path, saved: Path | None, joined: ExpertSpec | None) -> LoadedTask:
    """Load the task. With `serve_only` there is no data, so an image's shape comes from a checkpoint, the run or a
    flag.
    """
    settings = arguments.job_settings()
    if not arguments.serve_only:
        run_samples = arguments.max_steps and arguments.max_steps * arguments.batch_size_per_step
        return load_task(*prepare_job(settings, files_dir, run_samples))
    shape: Sequence[int] = [int(size) for size in arguments.image_shape.split("x")] if arguments.image_shape else []
    images = {"shape": list(joined.shape if joined and not joined.is_of_text else shape), "classes": 1}
    if saved is not None and settings.task == "image_classification":
        images = {key: json.loads((saved / "config.json").read_bytes()).get(key) for key in images}
    if settings.task == "image_classification" and not images["shape"]:
        raise ConfigError("with --serve_only there are no images to measure; pass --image_shape, as 28x28")
    files = OwnFiles(files_dir)
    if isinstance(task := make_task(job_without_data(settings, files, images), files, None), TextTask):
        task.check_fit()
    return task


def spec_for(task: LoadedTask, arguments: ExpertArguments) -> ExpertSpec:
    agreed = arguments.model_dump(include={"width", "max_call_samples"})
    if not isinstance(task, TextTask):
        return ExpertSpec(shape=task.job.model["shape"], **agreed)
    # Hash the vocabulary without the task's added tokens, so that causal and masked models can share a run.
    vocabulary = json.dumps(task.base_vocabulary, sort_keys=True).encode()
    return ExpertSpec(shape=(task.job.sequence_length,), tokenizer=digest(vocabulary).hex(), **agreed)


def split_batch(task: LoadedTask, peer: str, position: int, labelled_samples: int | None) -> SplitBatch:
    batch = task.batch(indices := own_indices(peer, position, task.job.batch_size_per_step))
    if isinstance(task, ImageClassification) and labelled_samples:
        labelled = task.batch_among(labelled_samples, indices)
        return SplitBatch(labelled, torch.cat([labelled[0], batch[0]]).float(), labelled[1])
    if isinstance(task, ImageClassification):
        return SplitBatch(batch, batch[0].float(), batch[1])
    if isinstance(batch, dict):
        return SplitBatch(batch, batch["input_ids"].masked_fill(batch["attention_mask"] == 0, PADDING), batch["labels"])
    return SplitBatch(batch, batch.masked_fill(batch == IGNORED, PADDING), next_tokens(batch))


class _CutShortError(Exception):
    pass


class Trunk(nn.Module):
    """What callers get: the model up to its last layer, brought to the run's width. Use it from one thread."""

    def __init__(self, model: Any, width: int, seed: int) -> None:
        super().__init__()
        self.model = model
        if not isinstance(self.head, nn.Linear):
            raise ConfigError("this model does not end in a linear layer, so it cannot be an expert; choose another")
        self.projection: nn.Module = nn.Identity()
        if self.head.in_features != width:
            self.projection = nn.Linear(self.head.in_features, width, bias=False)
            # Only callers' gradients train the projection, so it starts orthogonal, which loses the least information.
            nn.init.orthogonal_(self.projection.weight, generator=torch.Generator().manual_seed(seed))

    @property
    def head(self) -> nn.Linear:
        return self.model.head if isinstance(self.model, ImageClassifier) else self.model.get_output_embeddings()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.projection(self.hidden(inputs.to(self.head.weight.device))).cpu()

    def hidden(self, inputs: torch.Tensor) -> torch.Tensor:
        def stop() -> None:
            raise _CutShortError

        with self.watching(stop) as seen, contextlib.suppress(_CutShortError):
            if isinstance(self.model, ImageClassifier):
                self.model(inputs)
            else:
                # A caller with a masked model may send tokens, such as the mask, that a causal model does not have.
                is_known = (inputs >= 0) & (inputs < self.model.get_input_embeddings().num_embeddings)
                self.model(input_ids=inputs * is_known, attention_mask=(inputs >= 0).long())
        return seen[0]

    @contextlib.contextmanager
    def watching(self, then: Callable[[], object] = bool) -> Iterator[list[torch.Tensor]]:
        """Collects what the last layer is given."""
        seen: list[torch.Tensor] = []

        def note(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
            seen.append(arguments[0])
            then()

        with self.head.register_forward_pre_hook(note):
            yield seen
