"""The organiser's side: turns settings into a job and files that mean the same on every machine."""

import difflib
import inspect
import json
import os
from pathlib import Path
from typing import Any

from blake3 import blake3
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

from hivetrain.config.base import did_you_mean, quote
from hivetrain.config.job import BYTE_TOKENIZER, JobSettings, Recipe
from hivetrain.config.text_files import read_text
from hivetrain.data.text import load_text
from hivetrain.data.tokenizers import byte_tokenizer, export_tokenizer, open_tokenizer
from hivetrain.errors import ConfigError
from hivetrain.tasks.job import JOB_VERSION, TEXT_FILE, TOKENIZER_FILE, Job, Pretrained
from hivetrain.tasks.model_config import blaming_the_model, build_config, config_class, portable

# Older spellings, which transformers converts but no config class declares.
_LEGACY_KEYS = {"model_type", "rope_theta", "rope_scaling", "partial_rotary_factor", "tie_word_embeddings"}


def prepare_job(settings: JobSettings, folder: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """Resolve `settings` to plain JSON, and copy the files that trainers need into `folder`.

    The same settings and sources give the same result. Copies are named by their hash, so none replaces another.
    """
    text = load_text(settings.data)
    values, pretrained = _find_model(settings)
    files = {}
    name = settings.tokenizer or (pretrained.name if pretrained else BYTE_TOKENIZER)
    special_tokens: dict[str, str] = {}
    if name == BYTE_TOKENIZER:
        tokenizer = byte_tokenizer()
    else:
        revision = pretrained.revision if pretrained and name == pretrained.name else None
        description, special_tokens = export_tokenizer(name, revision)
        files[TOKENIZER_FILE] = _keep(description, folder, "tokenizer-{}.json")
        tokenizer = open_tokenizer(files[TOKENIZER_FILE], special_tokens)
    job = Job(
        **{name: getattr(settings, name) for name in Recipe.model_fields},
        version=JOB_VERSION,
        model=_resolve(values if pretrained else _fit_to_tokenizer(values, tokenizer)),
        pretrained=pretrained,
        tokenizer="file" if files else "bytes",
        special_tokens=special_tokens,
    )
    files[TEXT_FILE] = _keep(text, folder, "text-{}.txt")
    return job.model_dump(mode="json"), files


def _find_model(settings: JobSettings) -> tuple[dict[str, Any], Pretrained | None]:
    if settings.model_config_path:
        values = _read_json(_find_config(settings.model_config_path, settings.model_revision))
        if Path(settings.model_config_path).exists():
            _check_keys(values, only_misspelt=True)
        return values, None
    if isinstance(settings.model, dict):
        _check_keys(settings.model)
        return settings.model, None
    if settings.model is None:
        raise ConfigError("there is no model; set model or model_config_path")
    if Path(settings.model).is_file():
        raise ConfigError(f"model: {quote(settings.model)} is a file; name its folder, or use model_config_path")
    path = _find_config(settings.model, settings.model_revision)
    # The Hub's cache keeps each file in a folder named after its commit.
    revision = _hash_weights(path.parent) if Path(settings.model).is_dir() else path.parent.name
    return _read_json(path), Pretrained(name=settings.model, revision=revision)


def _find_config(source: str, revision: str | None) -> Path:
    path = Path(source)
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    with blaming_the_model(f"{quote(source)} is neither on disk nor on the Hub", "check the name and your access"):
        return Path(hf_hub_download(source, "config.json", revision=revision))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{quote(path)}, line {error.lineno}: not valid JSON ({error.msg}); mend it") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{quote(path)} is not a transformers config; name a model's config.json")
    if values.get("quantization_config"):
        raise ConfigError(f"{quote(path)} describes a quantized model, which cannot be trained; use the original")
    return values


def _check_keys(values: dict[str, Any], only_misspelt: bool = False) -> None:
    """transformers keeps a misspelt key and uses the default in its place, which for Llama makes a 7B model."""
    kind = config_class(values)
    known = {*inspect.signature(kind).parameters, *kind.__dataclass_fields__, *kind.attribute_map, *_LEGACY_KEYS}
    for key in portable(values):
        # Published configs have keys that transformers no longer reads, so in a file only a near miss is an error.
        near_miss = difflib.get_close_matches(key, known - values.keys(), n=1, cutoff=0.9)
        if key not in known and (near_miss or not only_misspelt):
            advice = did_you_mean(key, known, f"see the arguments of transformers.{kind.__name__}")
            raise ConfigError(f"model: {values['model_type']} has no setting {quote(key)}; {advice}")


def _fit_to_tokenizer(values: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """A new model takes its vocabulary's size, unless it has one, and its special tokens from the tokenizer."""
    fields = config_class(values).__dataclass_fields__
    fitted = {"vocab_size": len(tokenizer), **values} if "vocab_size" in fields else dict(values)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        token_id = getattr(tokenizer, key)
        # Some models count positions from the padding token, and cannot do without one.
        if key in fields and (token_id is not None or key != "pad_token_id"):
            fitted[key] = token_id
    return fitted


def _resolve(values: dict[str, Any]) -> dict[str, Any]:
    """Write out every default, so that peers with other releases of transformers build the same model."""
    config = build_config(portable(values))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True  # or BERT and its kin would see the token that they are to predict
    return portable(json.loads(config.to_json_string()))


def _hash_weights(folder: Path) -> str:
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        raise ConfigError(f"{quote(folder)} has no .safetensors weights; convert them, or use model_config_path")
    hasher = blake3()
    for path in weights:
        hasher.update_mmap(path)
    return hasher.hexdigest()


def _keep(text: str, folder: Path, pattern: str) -> Path:
    content = text.encode()
    path = folder / pattern.format(blake3(content).hexdigest(length=16))
    partial = path.with_suffix(".partial")
    try:
        if not path.is_file() or path.read_bytes() != content:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            os.replace(partial, path)
    except OSError as error:
        raise ConfigError(f"cannot write to {quote(folder)}: {error.strerror}; choose another --output_dir") from None
    return path
