"""Writes each kind of model as its own library opens it, and reads it back."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from hivetrain.errors import MismatchError

WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"


def _has_adapter(model: nn.Module) -> bool:
    # By name, since peft is an extra.
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def save_weights(model: Any, folder: Path) -> None:
    if _has_adapter(model):
        # "auto" would ask the Hub about the base.
        model.save_pretrained(str(folder), save_embedding_layers=False)
    elif isinstance(model, PreTrainedModel | PyTorchModelHubMixin):
        model.save_pretrained(folder)
    else:
        # Tied weights go under each of their names, so that a plain load_state_dict takes the file.
        save_file(unshared(model.state_dict()), folder / WEIGHTS_FILE)
    # The Hub gets hivetrain's own card.
    (folder / "README.md").unlink(missing_ok=True)


def load_weights(model: Any, folder: Path) -> None:
    """Raises MismatchError before it changes anything."""
    if _has_adapter(model):
        import peft

        saved = _read(folder, ADAPTER_FILE)
        _compare(folder, saved, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
        peft.set_peft_model_state_dict(model, saved)
    elif isinstance(model, PreTrainedModel):
        config = folder / "config.json"
        saved_type = json.loads(config.read_bytes()).get("model_type") if config.exists() else None
        if saved_type != model.config.model_type:
            raise _other_model(folder, f"it is a {saved_type or 'different'} model, not {model.config.model_type}")
        # Only from_pretrained undoes what save_pretrained does to tied and renamed weights.
        saved = type(model).from_pretrained(folder, use_safetensors=True, local_files_only=True).state_dict()
        _compare(folder, saved, model.state_dict())
        model.load_state_dict(saved)
    else:
        saved, wanted = _read(folder, WEIGHTS_FILE), model.state_dict()
        # The Hub's mixin keeps one name for tied weights.
        covered = {wanted[name].data_ptr() for name in saved.keys() & wanted.keys()}
        _compare(folder, saved, {k: v for k, v in wanted.items() if k in saved or v.data_ptr() not in covered})
        model.load_state_dict(saved, strict=False)


def _read(folder: Path, name: str) -> dict[str, Tensor]:
    if not (folder / name).exists():
        raise _other_model(folder, f"it has no {name}")
    return load_file(folder / name)


def _compare(folder: Path, saved: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for name in sorted(saved.keys() | wanted.keys()):
        there, here = (tuple(state[name].shape) if name in state else "absent" for state in (saved, wanted))
        if there != here:
            raise _other_model(folder, f"{name} is {there} there and {here} here")


def unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory or have gaps, so copy those and no others."""
    seen: set[int] = set()
    result = {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.detach().clone() if address in seen else tensor.detach()).contiguous()
        seen.add(address)
    return result


def _other_model(folder: Path, difference: str) -> MismatchError:
    return MismatchError(
        f"{folder} holds another model ({difference}): use the config that the run began with, or a new --output_dir"
    )
