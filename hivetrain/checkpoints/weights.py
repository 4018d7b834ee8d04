"""Writes each kind of model as its own library opens it, and reads it back."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, PreTrainedModel

from hivetrain.checkpoints.save_pretrained import save_pretrained
from hivetrain.checkpoints.tensor_files import save_tensors
from hivetrain.errors import MismatchError
from hivetrain.replica.model_buffers import persistent_buffers
from hivetrain.tasks.pretrained import NO_CODE

WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
BESIDE_ADAPTER_FILE = "unfrozen.safetensors"


def _is_wrapped_by_peft(model: nn.Module) -> bool:
    # Check by name, since peft is an optional dependency.
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def _has_adapter(model: nn.Module) -> bool:
    """Whether the model has an adapter, from peft or from transformers' own `add_adapter`."""
    return _is_wrapped_by_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def _adapter_name(model: Any) -> str:
    return "default" if "default" in model.peft_config else next(iter(model.peft_config))


def _as_written(module: nn.Module) -> nn.Module:
    """The model without the wrappers that only change how it runs, at any depth. It shares the original's tensors."""
    if isinstance(module, DistributedDataParallel | nn.DataParallel) or "_orig_mod" in module._modules:
        return _as_written(next(module.children()))
    children = {name: None if child is None else _as_written(child) for name, child in module._modules.items()}
    if all(children[name] is child for name, child in module._modules.items()):
        return module
    plain = object.__new__(type(module))
    plain.__dict__.update(vars(module), _modules=children)
    return plain


def save_weights(wrapped: nn.Module, folder: Path) -> None:
    model: Any = _as_written(wrapped)
    if _has_adapter(model):
        options = {"save_embedding_layers": _was_resized(model)} if _is_wrapped_by_peft(model) else {}
        save_pretrained(model, folder, **options)
        if others := _trained_beside_the_adapter(model) | persistent_buffers(model):
            save_tensors(others, folder / BESIDE_ADAPTER_FILE)
    elif isinstance(model, PreTrainedModel | PyTorchModelHubMixin):
        save_pretrained(model, folder)
    else:
        # Tied weights go under each of their names, so that a plain load_state_dict takes the file.
        save_tensors(model.state_dict(), folder / WEIGHTS_FILE)
    # The Hub gets hivetrain's own card.
    (folder / "README.md").unlink(missing_ok=True)


def _was_resized(model: Any) -> bool:
    """Whether an adapter's embeddings are not its base's. peft's own way to tell would ask the Hub."""
    base = model.peft_config[_adapter_name(model)]
    with suppress(OSError, ValueError, AttributeError):
        config = AutoConfig.from_pretrained(
            base.base_model_name_or_path, revision=base.revision, local_files_only=True, trust_remote_code=False
        )
        return bool(config.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    return False


def load_weights(wrapped: nn.Module, folder: Path) -> None:
    """Load the weights in `folder`. If they do not fit, raise MismatchError before changing anything."""
    model: Any = _as_written(wrapped)
    if _has_adapter(model):
        return _load_adapter(model, folder)
    wanted = model.state_dict()
    # The first release saved a wrapped model as a plain module, under its wrappers' names.
    own_names = dict(zip(wrapped.state_dict(), wanted, strict=False))
    is_plain = not isinstance(model, PreTrainedModel) or (
        model is not wrapped and not (folder / "config.json").exists()
    )
    saved = (None if is_plain else _as_transformers_reads_it(model, folder)) or _read(folder, "model*.safetensors")
    if saved.keys() == own_names.keys():
        saved = {own_names[name]: tensor for name, tensor in saved.items()}
    # A library may keep one name for tied weights.
    covered = {wanted[name].data_ptr() for name in saved.keys() & wanted.keys()}
    _compare(folder, saved, {k: v for k, v in wanted.items() if k in saved or v.data_ptr() not in covered})
    model.load_state_dict(saved, strict=False)


def _load_adapter(model: Any, folder: Path) -> None:
    import peft

    name, others = _adapter_name(model), _trained_beside_the_adapter(model)
    # peft saves an adapter that has a name of its own in a folder of that name.
    saved = _read(folder / name if (folder / name).is_dir() else folder, ADAPTER_FILE)
    if not _is_wrapped_by_peft(model):
        saved = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
    wanted = _adapter_of(model)
    if saved.keys() - wanted.keys():
        wanted |= {k: v for k, v in _adapter_of(model, with_embeddings=True).items() if k in saved}
    _compare(folder, saved, wanted)
    saved_others = load_file(folder / BESIDE_ADAPTER_FILE) if (folder / BESIDE_ADAPTER_FILE).exists() else {}
    # Checkpoints of earlier releases have no buffers.
    _compare(folder, saved_others, others | {k: v for k, v in persistent_buffers(model).items() if k in saved_others})
    peft.set_peft_model_state_dict(model, saved, name)
    model.load_state_dict(saved_others, strict=False)


def _as_transformers_reads_it(model: PreTrainedModel, folder: Path) -> dict[str, Tensor] | None:
    """Read the weights through from_pretrained, which alone undoes save_pretrained's renaming.

    Returns None if the config alone does not build this model.
    """
    config = folder / "config.json"
    saved_type = json.loads(config.read_bytes()).get("model_type") if config.exists() else None
    if saved_type != model.config.model_type:
        raise _other_model(folder, f"it is a {saved_type or 'different'} model, not {model.config.model_type}")
    try:
        saved = type(model).from_pretrained(folder, local_files_only=True, **NO_CODE).state_dict()
    except (TypeError, RuntimeError):
        return None
    return saved if saved.keys() == model.state_dict().keys() else None


def _adapter_of(model: nn.Module, with_embeddings: bool = False) -> dict[str, Tensor]:
    import peft

    return peft.get_peft_model_state_dict(
        model, adapter_name=_adapter_name(model), save_embedding_layers=with_embeddings
    )


def _trained_beside_the_adapter(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that the user has unfrozen beside the adapter, which peft does not save."""
    known = {tensor.data_ptr() for tensor in _adapter_of(model).values()}
    return {k: v.detach() for k, v in model.named_parameters() if v.requires_grad and v.data_ptr() not in known}


def _read(folder: Path, pattern: str) -> dict[str, Tensor]:
    if not (paths := list(folder.glob(pattern))):
        raise _other_model(folder, f"it has no {pattern}")
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def _compare(folder: Path, saved: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for name in sorted(saved.keys() | wanted.keys()):
        there, here = (tuple(state[name].shape) if name in state else "absent" for state in (saved, wanted))
        if there != here:
            raise _other_model(folder, f"{name} is {there} there and {here} here")


def _other_model(folder: Path, difference: str) -> MismatchError:
    return MismatchError(
        f"{folder} holds another model ({difference}): use the config that the run began with, or a new --output_dir"
    )
