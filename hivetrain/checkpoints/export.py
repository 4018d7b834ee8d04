"""`hivetrain export`: a checkpoint as a plain transformers model, with its adapter merged in."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from hivetrain.checkpoints.header import HEADER_FILE
from hivetrain.checkpoints.save_pretrained import save_pretrained
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.checkpoints.weights import load_weights
from hivetrain.config.base import quote
from hivetrain.config.export import ExportArguments
from hivetrain.data.tokenizers import find_tokenizer
from hivetrain.durable import writing_to
from hivetrain.errors import ConfigError
from hivetrain.tasks.lora import require_peft
from hivetrain.tasks.model_config import blaming_the_model
from hivetrain.tasks.model_source import find_file, require_same_base
from hivetrain.tasks.pretrained import ADAPTER_CONFIG, NO_CODE
from hivetrain.tasks.saved_files import GENERATION_CONFIG, SavedFiles, is_saved_file

logger = logging.getLogger(__name__)

_LEAST_SHARE_KEPT = 0.95
_DTYPES = {"auto": "auto", "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run_export(arguments: ExportArguments) -> None:
    target = arguments.output_dir.resolve()
    # The model is written beside its place and then moved, so that a failure leaves no half of one.
    with (
        writing_to(target.parent),
        tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch,
    ):
        source, written = _find(arguments.checkpoint, Path(scratch)), Path(scratch, "model")
        written.mkdir()
        has_adapter = (source / ADAPTER_CONFIG).is_file()
        model = _merged(source, arguments, written) if has_adapter else _whole(source, arguments)
        for name in filter(is_saved_file, (path.relative_to(source).as_posix() for path in source.rglob("*"))):
            (written / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, written / name)
        _save(model, written)
        written.replace(target)
    origin = arguments.checkpoint if source.is_relative_to(scratch) else source
    print(f"Exported {origin} to {arguments.output_dir}, in {str(model.dtype).removeprefix('torch.')}")


def _save(model: Any, folder: Path) -> None:
    """Keep the folder's generation config as it is, since `save_pretrained` refuses many that load well."""
    kept = path.read_bytes() if (path := folder / GENERATION_CONFIG).exists() else None
    if model.can_generate():
        model.generation_config = GenerationConfig.from_model_config(model.config)
    save_pretrained(model, folder)
    if kept is not None:
        path.write_bytes(kept)


def _find(checkpoint: str, scratch: Path) -> Path:
    # An adapter that peft saved in a loop of the user's own will do as well.
    if ((folder := Path(checkpoint).expanduser()) / ADAPTER_CONFIG).is_file() and not (folder / HEADER_FILE).exists():
        return folder
    try:
        return fetch_checkpoint(checkpoint, scratch).folder
    except ConfigError as error:
        raise ConfigError(str(error).replace("--resume_from", "the checkpoint")) from None


def _merged(source: Path, arguments: ExportArguments, written: Path) -> Any:
    """Return the merged model, and put those of its base's files that it needs into `written`."""
    require_peft("merging an adapter")
    import peft

    with blaming_the_model(f"cannot read the adapter in {quote(source)}", "export another checkpoint"):
        config = peft.PeftConfig.from_pretrained(str(source))
    name = config.base_model_name_or_path = arguments.model or str(config.base_model_name_or_path)
    require_same_base(name, config.revision, "say where it is now with --model")
    revision = None if arguments.model else config.revision
    kind = (
        AutoModelForCausalLM
        if config.task_type == "CAUSAL_LM"
        else _class((config.auto_mapping or {}).get("base_model_class"))
    )
    with blaming_the_model(f"cannot load the adapter's base {quote(name)}", "say where it is now with --model"):
        base = kind.from_pretrained(name, revision=revision, dtype=_DTYPES[arguments.dtype], **NO_CODE)
    with blaming_the_model(f"the adapter does not fit {quote(name)}", "name its own base as --model"):
        # Unlike peft's own loading, this refuses an adapter of which a part has no place in the model.
        load_weights(adapted := peft.get_peft_model(base, config), source)
    # An adapter that peft saved has no tokenizer or generation config of its own.
    if not (source / "tokenizer_config.json").exists():
        SavedFiles(find_tokenizer(name, {}, revision)).save_pretrained(written)
    if (generation := find_file(name, GENERATION_CONFIG, revision)) is not None:
        shutil.copyfile(generation, written / GENERATION_CONFIG)
    if (kept := _share_kept_by_rounding(adapted)) < _LEAST_SHARE_KEPT:
        cause = f"Rounding to {str(base.dtype).removeprefix('torch.')} keeps only {kept:.0%} of this adapter's change"
        if arguments.dtype == "auto":
            logger.info("%s, so the model is written in float32", cause)
            adapted.float()
        else:
            logger.warning("%s; --dtype fp32 keeps it all", cause)
    with blaming_the_model("the adapter cannot be merged", "export another checkpoint, or pass --dtype fp32"):
        return adapted.merge_and_unload(safe_merge=True)


@torch.no_grad()
def _share_kept_by_rounding(adapted: Any) -> float:
    """A change of less than half a weight's last digit is lost, and a short run of dpo or grpo makes mostly those."""
    kept = whole = 0.0
    for layer in adapted.modules():
        if "default" in getattr(layer, "lora_A", ()):
            weight, change = layer.get_base_layer().weight, layer.get_delta_weight("default").float()
            kept += float((((weight + change).to(weight.dtype).float() - weight) * change).sum())
            whole += float(change.square().sum())
    return kept / whole if whole else 1.0


def _whole(source: Path, arguments: ExportArguments) -> Any:
    if arguments.model is not None:
        raise ConfigError("--model names an adapter's base, and this checkpoint has no adapter; leave it out")
    with blaming_the_model(f"{quote(source)} is not a transformers model", "open it as docs/tasks.md says"):
        kind = _class(AutoConfig.from_pretrained(source, trust_remote_code=False).architectures[0])
        return kind.from_pretrained(source, dtype=_DTYPES[arguments.dtype], **NO_CODE)


def _class(name: object) -> Any:
    if not (isinstance(kind := getattr(transformers, str(name), None), type) and issubclass(kind, PreTrainedModel)):
        raise ConfigError(f"transformers has no model class {quote(name)}; merge this checkpoint with peft")
    return kind
