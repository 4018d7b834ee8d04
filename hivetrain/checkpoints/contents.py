"""Turns a model and its training state into a checkpoint's files, and back."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from hivetrain.checkpoints.header import FORMAT_VERSION, HEADER_FILE, Checkpoint, Header, Progress, digest_file
from hivetrain.checkpoints.tensor_files import open_tensors, save_tensors
from hivetrain.checkpoints.weights import load_weights, save_weights
from hivetrain.durable import sync
from hivetrain.errors import CheckpointError
from hivetrain.replica.state_tree import flatten, unflatten
from hivetrain.replica.stored_tensors import AnyTensor, is_finite

STATE_TREE_FILE = "training_state.json"
STATE_TENSORS_FILE = "training_state.safetensors"


class Saveable(Protocol):
    """A tokenizer, or whatever else writes its files beside the weights."""

    def save_pretrained(self, folder: str | os.PathLike[str], /) -> object: ...


def write_contents(
    folder: Path,
    model: torch.nn.Module,
    tokenizer: Saveable | None,
    training_state: dict[str, Any],
    progress: Progress,
) -> Header:
    """Fill the empty `folder` and flush it to the disk. Refuses non-finite values before writing anything."""
    skeleton, tensors = flatten(training_state)
    _require_finite(dict(model.named_parameters()), "weight", progress.step)
    _require_finite(tensors, "optimizer value", progress.step)

    save_weights(model, folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    (folder / STATE_TREE_FILE).write_text(json.dumps(skeleton), encoding="utf-8")
    save_tensors(tensors, folder / STATE_TENSORS_FILE)

    # safetensors makes its files owner-only, whatever the umask.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / STATE_TREE_FILE, path)

    paths = sorted(folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): digest_file(path) for path in paths if path.is_file()}
    header = Header(format_version=FORMAT_VERSION, progress=progress, progress_checksum=progress.checksum, files=files)
    (folder / HEADER_FILE).write_text(header.model_dump_json(indent=2) + "\n", encoding="utf-8")
    for path in [*paths, folder / HEADER_FILE, folder]:
        sync(path)
    return header


def load_contents(checkpoint: Checkpoint, model: torch.nn.Module) -> dict[str, Any]:
    """Put the checkpoint's weights into `model` and return its training state, whose tensors stay in the file."""
    folder = checkpoint.folder
    load_weights(model, folder)
    tensors, _ = open_tensors(folder / STATE_TENSORS_FILE)
    return unflatten(json.loads((folder / STATE_TREE_FILE).read_bytes()), tensors)


def _require_finite(tensors: Mapping[str, AnyTensor], kind: str, step: int) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not is_finite(tensor):
            raise CheckpointError(
                f"step {step} has a non-finite {kind} ({name}) and was not saved: go back with `hivetrain rollback`"
            )
