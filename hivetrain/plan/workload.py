"""A job's model and micro-batch, sized on stand-in data and with no memory behind the weights."""

import logging
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER, hub_name
from hivetrain.config.job import TEXT_TASKS, JobSettings
from hivetrain.config.post_training import CHAT_TASKS
from hivetrain.data.files import OwnFiles
from hivetrain.data.prepared import open_prepared
from hivetrain.data.sources import find_sources
from hivetrain.data.tokenizers import find_tokenizer
from hivetrain.errors import ConfigError, HivetrainError
from hivetrain.muon import muon_groups, step_flops
from hivetrain.plan.chat_stand_in import ChatStandIn
from hivetrain.plan.tracing import trace
from hivetrain.protocol.dataset import Dataset
from hivetrain.strategies.layout import Shape
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.chat.base import ChatTask
from hivetrain.tasks.loading import TEXT_CLASSES, make_task
from hivetrain.tasks.model_config import config_class
from hivetrain.tasks.model_source import find_model
from hivetrain.tasks.prepare import job_without_data

logger = logging.getLogger(__name__)

_IMAGE_SIDE, _IMAGE_CLASSES = 28, 10
# The operations of a forward and a backward pass, for each weight and token.
_FLOPS_A_WEIGHT = 6
_MOST_TEXT_BYTES = 100_000_000


@dataclass(frozen=True)
class Workload:
    task: LoadedTask
    # The shapes of the trained parameters.
    shapes: list[Shape]
    frozen_values: int
    frozen_bytes: int
    # The operations and the activations of one micro-batch.
    flops: float
    activation_bytes: int
    assumptions: list[str]
    # None if the data was not read.
    dataset: Dataset | None = None
    # The values that Muon steps, if it is the optimizer, and the operations in its step.
    muon_values: int = 0
    muon_flops: int = 0

    @property
    def trained_values(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes)


def size_up(settings: JobSettings, folder: Path, recomputes: bool = False) -> Workload:
    """Size a job. The returned task reads stand-in data from `folder`, so keep that for as long as it is used."""
    assumptions: list[str] = []
    task, dataset = _task_and_data(settings, folder, assumptions)
    model = _hollow_model(task)
    shapes = [tuple(parameter.shape) for parameter in model.parameters() if parameter.requires_grad]
    if not any(map(all, shapes)):
        raise ConfigError("the model has no parameters to train; check the task's build_model")
    frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    usual, largest = _usual_and_largest(task, dataset, assumptions) if isinstance(task, ChatTask) else (task, task)
    try:
        flops, activation_bytes = trace(largest, model, recomputes)
        flops = flops if usual is largest else trace(usual, model, recomputes)[0]
    except HivetrainError:
        raise
    except Exception:
        # A model whose path depends on its values fails in any way that it likes.
        logger.debug("The model does not run without values", exc_info=True)
        flops, activation_bytes = 0, 0
        assumptions.append("The model cannot be traced without its values, so memory leaves out the activations.")
    tokens = settings.batch_size_per_step * (settings.sequence_length if settings.task in TEXT_TASKS else 1)
    groups = muon_groups(model) if settings.optimizer == "muon" else []
    return Workload(
        task=usual,
        shapes=shapes,
        frozen_values=frozen,
        frozen_bytes=task.frozen_bytes(model),
        flops=flops or _FLOPS_A_WEIGHT * tokens * sum(parameter.numel() for parameter in model.parameters()),
        activation_bytes=activation_bytes,
        assumptions=assumptions,
        dataset=dataset,
        muon_values=sum(each.numel() for group in groups if group["muon"] for each in group["params"]),
        muon_flops=step_flops(groups),
    )


def _task_and_data(settings: JobSettings, folder: Path, assumptions: list[str]) -> tuple[LoadedTask, Dataset | None]:
    if settings.task in CHAT_TASKS:
        files = OwnFiles(folder / "files")
        task = make_task(job_without_data(settings, files, {}), files, None)
        return task, _read_data(settings, folder / "data", assumptions) if settings.data else None
    stand_ins: dict[str, Any] = {}
    if settings.task in TEXT_TASKS:
        stand_ins = _text_stand_ins(settings, folder, assumptions)
    elif settings.task == "image_classification" and _is_on_the_hub(settings.data):
        stand_ins = {"data": [str(_write_blank_images(folder / "images"))], "eval_data": None}
        assumptions.append(f"The images were not fetched: {_IMAGE_SIDE}x{_IMAGE_SIDE}, in {_IMAGE_CLASSES} classes.")
    job, files = prepare_job(settings.model_copy(update=stand_ins), folder / "files", copies_base=False)
    task = load_task(job, files, allowed=settings.task)
    if not stand_ins:
        return task, task.dataset
    is_readable = settings.task in TEXT_TASKS and "tokenizer" not in stand_ins
    return task, _read_data(settings, folder / "data", assumptions) if is_readable else None


def _usual_and_largest(
    task: ChatTask, dataset: Dataset | None, assumptions: list[str]
) -> tuple[LoadedTask, LoadedTask]:
    """Records differ in length. Time goes by the usual one, and memory by the longest that is allowed."""
    length = task.job.sequence_length
    if dataset is not None and dataset.tokens and dataset.samples:
        length = dataset.tokens // dataset.samples + task.job.max_completion_length * (task.job.task == "grpo")
    assumptions.append(f"Time is for sequences of {length:,} tokens, and memory for {task.job.sequence_length:,}.")
    if task.job.task == "grpo":
        assumptions.append("Sampling costs one forward pass. On a card it takes far longer; see --samples_per_second.")
    return ChatStandIn(task, length), ChatStandIn(task, task.job.sequence_length)


def _read_data(settings: JobSettings, folder: Path, assumptions: list[str]) -> Dataset | None:
    """Read the real data, but only if it is local text that takes seconds to tokenise."""
    own = settings.model_copy(update={"eval_data": None if _is_on_the_hub(settings.eval_data) else settings.eval_data})
    if _is_on_the_hub(own.data) or sum(each.size for each in find_sources(own, folder).training) > _MOST_TEXT_BYTES:
        advice = " To see its tokens and epochs, plan with what `hivetrain prepare` makes of it."
        assumptions.append("The data was not read." + advice * (settings.task not in CHAT_TASKS))
        return None
    return load_task(*prepare_job(own, folder, copies_base=False), rewards=settings.rewards).dataset


def _is_on_the_hub(data: list[str] | None) -> bool:
    return any(map(hub_name, data or ()))


def _text_stand_ins(settings: JobSettings, folder: Path, assumptions: list[str]) -> dict[str, Any]:
    if not settings.packing:
        assumptions.append("Every document fills its sample.")
    if open_prepared(settings.data) is not None:
        return {}
    (text := folder / "text.txt").write_text("a b " * (settings.sequence_length + 100))
    stand_ins: dict[str, Any] = {"data": [str(text)], "eval_data": None, "split_text": "files", "packing": True}
    if not isinstance(settings.model, dict) or settings.tokenizer is None or Path(settings.tokenizer).exists():
        return stand_ins
    try:
        find_tokenizer(settings.tokenizer, settings.special_tokens)
    except ConfigError:
        # Only the size of its vocabulary matters here.
        head = TEXT_CLASSES[settings.task].head
        values, _ = find_model(settings, head)
        if (size := values.get("vocab_size", getattr(config_class(values, head), "vocab_size", None))) is None:
            raise
        assumptions.append(
            f"The tokenizer {quote(settings.tokenizer)} did not load; it is taken to have {size} tokens."
        )
        stand_ins |= {"tokenizer": BYTE_TOKENIZER, "model": values | {"vocab_size": size}}
    return stand_ins


def _write_blank_images(folder: Path) -> Path:
    folder.mkdir()
    labels = bytes(range(_IMAGE_CLASSES)) * 3
    pixels = bytes(len(labels) * _IMAGE_SIDE**2)
    header = struct.pack(">4I", 0x803, len(labels), _IMAGE_SIDE, _IMAGE_SIDE)
    (folder / "train-images-idx3-ubyte").write_bytes(header + pixels)
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(labels)) + labels)
    return folder


def _hollow_model(task: LoadedTask) -> nn.Module:
    try:
        with torch.device("meta"):
            return task.architecture().train()
    except Exception:
        if task.builds_on_meta:
            raise
    # A task of the organiser's own may load weights as it builds.
    return task.architecture().train()
