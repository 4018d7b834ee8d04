"""A job's model and micro-batch, sized on stand-in data and with no memory behind the weights."""

import logging
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER, hub_name
from hivetrain.config.job import TEXT_TASKS, JobSettings
from hivetrain.data.prepared import open_prepared
from hivetrain.data.sources import find_sources
from hivetrain.data.tokenizers import find_tokenizer
from hivetrain.errors import ConfigError, HivetrainError
from hivetrain.muon import muon_groups, step_flops
from hivetrain.protocol.dataset import Dataset
from hivetrain.strategies.layout import Shape
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.base import Batch, LoadedTask, to_device
from hivetrain.tasks.loading import TEXT_CLASSES
from hivetrain.tasks.model_config import config_class
from hivetrain.tasks.model_source import find_model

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


def size_up(settings: JobSettings, folder: Path) -> Workload:
    """Size a job. The returned task reads stand-in data from `folder`, so keep that for as long as it is used."""
    assumptions: list[str] = []
    stand_ins: dict[str, Any] = {}
    if settings.task in TEXT_TASKS:
        stand_ins = _text_stand_ins(settings, folder, assumptions)
    elif settings.task == "image_classification" and _is_on_the_hub(settings.data):
        stand_ins = {"data": [str(_write_blank_images(folder / "images"))], "eval_data": None}
        assumptions.append(f"The images were not fetched: {_IMAGE_SIDE}x{_IMAGE_SIDE}, in {_IMAGE_CLASSES} classes.")
    # Preparing an adapter would copy its base's weights.
    job, files = prepare_job(settings.model_copy(update=stand_ins | {"lora_rank": None}), folder / "files")
    task = load_task(job | {"lora_rank": settings.lora_rank}, files, allowed=settings.task)
    model = _hollow_model(task)
    shapes = [tuple(parameter.shape) for parameter in model.parameters() if parameter.requires_grad]
    if not any(map(all, shapes)):
        raise ConfigError("the model has no parameters to train; check the task's build_model")
    frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    batch = task.batch(range(settings.batch_size_per_step))
    try:
        flops, activation_bytes = _trace(task, model, batch)
    except HivetrainError:
        raise
    except Exception:
        # A model whose path depends on its values fails in any way that it likes.
        logger.debug("The model does not run without values", exc_info=True)
        flops, activation_bytes = 0, 0
        assumptions.append("The model cannot be traced without its values, so memory leaves out the activations.")
    tokens = settings.batch_size_per_step * (settings.sequence_length if settings.task in TEXT_TASKS else 1)
    flops = flops or _FLOPS_A_WEIGHT * tokens * sum(parameter.numel() for parameter in model.parameters())
    dataset = _read_data(settings, stand_ins, folder / "data", assumptions) if stand_ins else task.dataset
    groups = muon_groups(model) if settings.optimizer == "muon" else []
    muon_values = sum(each.numel() for group in groups if group["muon"] for each in group["params"])
    return Workload(
        task, shapes, frozen, flops, activation_bytes, assumptions, dataset, muon_values, step_flops(groups)
    )


def _read_data(
    settings: JobSettings, stand_ins: dict[str, Any], folder: Path, assumptions: list[str]
) -> Dataset | None:
    """Read the real data, but only if it is local text that takes seconds to tokenise."""
    if settings.task not in TEXT_TASKS or "tokenizer" in stand_ins:
        return None
    own = settings.model_copy(
        update={"lora_rank": None, "eval_data": None if _is_on_the_hub(settings.eval_data) else settings.eval_data}
    )
    if _is_on_the_hub(own.data) or sum(each.size for each in find_sources(own, folder).training) > _MOST_TEXT_BYTES:
        assumptions.append(
            "The data was not read. To see its tokens and epochs, plan with what `hivetrain prepare` makes of it."
        )
        return None
    return load_task(*prepare_job(own, folder)).dataset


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


def _trace(task: LoadedTask, model: nn.Module, batch: Batch) -> tuple[float, int]:
    """A micro-batch's floating-point operations, and the most bytes that its backward pass holds."""
    batch, kept = to_device(batch, next(model.parameters()).device), _KeptForBackward(model.parameters())
    with FlopCounterMode(display=False) as counter:
        with kept, torch.autograd.graph.saved_tensors_hooks(kept.note, lambda tensor: tensor):
            loss, _ = task.loss(model, batch)
        loss.backward()
    # Add the gradients into and out of the largest tensor, which in a language model is the logits.
    return counter.get_total_flops(), sum(kept.sizes) + 2 * max(kept.sizes, default=0)


class _KeptForBackward(TorchFunctionMode):
    """Adds up the tensors that a forward pass on the meta device saves, each storage once."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self._seen = {parameter.untyped_storage() for parameter in parameters}
        self._in_attention = False

    def note(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._in_attention and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self.sizes.append(storage.nbytes())
        return tensor

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.item, torch.Tensor.__bool__) and args[0].is_meta:
            # transformers reads values only to check them, or to look for a short cut.
            return False
        if func is not nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        # The meta device spells attention out, where real kernels keep only its inputs and its result.
        self._in_attention = True
        result = func(*args, **kwargs or {})
        self._in_attention = False
        for tensor in (*args[:3], result):
            self.note(tensor)
        return result
