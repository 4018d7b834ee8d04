"""Finds the organiser's language model, and writes its config so that it means the same on every machine."""

import difflib
import inspect
import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import PreTrainedTokenizerFast

from hivetrain.config.base import did_you_mean, quote
from hivetrain.config.job import JobSettings
from hivetrain.config.text_files import read_text
from hivetrain.errors import ConfigError
from hivetrain.hashing import hash_files
from hivetrain.tasks.job import Pretrained
from hivetrain.tasks.model_config import CAUSAL, Head, blaming_the_model, build_config, config_class, portable
from hivetrain.tasks.pretrained import ADAPTER_CONFIG

# Older spellings, which transformers converts but no config class declares.
_LEGACY_KEYS = {"model_type", "rope_theta", "rope_scaling", "partial_rotary_factor", "tie_word_embeddings"}
# These model types are always causal, whatever `is_decoder` says in their configs.
_ALWAYS_CAUSAL = ("gpt_neox", "gpt_neox_japanese")


def find_model(settings: JobSettings, head: Head) -> tuple[dict[str, Any], Pretrained | None]:
    if settings.model_config_path:
        values = _read_json(_find_config(settings.model_config_path, settings.model_revision))
        if Path(settings.model_config_path).exists():
            _check_keys(values, head, only_misspelt=True)
        return values, None
    if isinstance(settings.model, dict):
        _check_keys(settings.model, head)
        return settings.model, None
    if settings.model is None:
        raise ConfigError("there is no model; set model or model_config_path")
    if Path(settings.model).is_file():
        raise ConfigError(f"model: {quote(settings.model)} is a file; name its folder, or use model_config_path")
    if (adapter := find_file(settings.model, ADAPTER_CONFIG, settings.model_revision)) is None:
        return _find_pretrained(settings.model, settings.model_revision)
    if not isinstance(base := (its := _read_json(adapter)).get("base_model_name_or_path"), str):
        raise ConfigError(f"{quote(adapter)} names no base model; set its base_model_name_or_path")
    require_same_base(
        base, its.get("revision"), "put it there, or change base_model_name_or_path in the adapter's config"
    )
    values, pretrained = _find_pretrained(base, its.get("revision"))
    return values, pretrained.model_copy(update={"adapter": _pinned(settings.model, adapter)})


def require_same_base(name: str, revision: object, advice: str) -> None:
    """An adapter on a local base has the hash of its weights as its revision. The same path may now hold others."""
    if re.fullmatch(r"[0-9a-f]{64}", str(revision)) and not (
        Path(name).is_dir() and _hash_weights(Path(name)) == revision
    ):
        raise ConfigError(f"{quote(name)} is not the folder of weights that the adapter was trained on; {advice}")


def _find_pretrained(name: str, revision: str | None) -> tuple[dict[str, Any], Pretrained]:
    return _read_json(path := _find_config(name, revision)), _pinned(name, path)


def _pinned(name: str, its_file: Path) -> Pretrained:
    # The Hub's cache keeps each file in a folder named after its commit.
    is_folder = Path(name).is_dir()
    revision = _hash_weights(its_file.parent) if is_folder else its_file.parent.name
    return Pretrained(name=name, revision=revision, is_folder=is_folder)


def find_file(source: str, name: str, revision: str | None) -> Path | None:
    """Find a file in a model's folder or Hub repository, or return None if it is not there."""
    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    with blaming_the_model(f"{quote(source)} is neither on disk nor on the Hub", "check the name and your access"):
        try:
            return Path(hf_hub_download(source, name, revision=revision))
        except EntryNotFoundError:
            return None


def adapter_settings(settings: JobSettings, adapter: Pretrained) -> dict[str, Any]:
    """Return a saved adapter's LoRA settings, for a run that goes on training it."""
    path = find_file(adapter.name, ADAPTER_CONFIG, adapter.revision)
    assert path is not None
    its = _read_json(path)
    is_plain = not any(its.get(key) for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern"))
    if not (is_plain and isinstance(its.get("target_modules"), list)):
        raise ConfigError(f"{quote(adapter.name)} is not a plain LoRA adapter; leave lora_rank out to merge it")
    saved = {"lora_rank": its["r"], "lora_alpha": its["lora_alpha"], "lora_targets": sorted(its["target_modules"])}
    for name in ("lora_rank", "lora_alpha"):
        if getattr(settings, name) not in (None, saved[name]):
            raise ConfigError(
                f"the adapter {quote(adapter.name)} has a {name} of {saved[name]}; use that, to train it on"
            )
    return saved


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


def _check_keys(values: dict[str, Any], head: Head, only_misspelt: bool = False) -> None:
    """Reject unknown keys. transformers would silently use the default, which for Llama makes a 7B model."""
    kind = config_class(values, head)
    known = {*inspect.signature(kind).parameters, *kind.__dataclass_fields__, *kind.attribute_map, *_LEGACY_KEYS}
    for key in portable(values):
        # Published configs have keys that transformers no longer reads, so in a file only a near miss is an error.
        near_miss = difflib.get_close_matches(key, known - values.keys(), n=1, cutoff=0.9)
        if key not in known and (near_miss or not only_misspelt):
            advice = did_you_mean(key, known, f"see the arguments of transformers.{kind.__name__}")
            raise ConfigError(f"model: {values['model_type']} has no setting {quote(key)}; {advice}")


def fit_to_tokenizer(values: dict[str, Any], head: Head, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """A new model takes its vocabulary's size, unless it has one, and its special tokens from the tokenizer."""
    fields = config_class(values, head).__dataclass_fields__
    fitted = {"vocab_size": len(tokenizer), **values} if "vocab_size" in fields else dict(values)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        token_id = getattr(tokenizer, key)
        # Some models count positions from the padding token, and cannot do without one.
        if key in fields and (token_id is not None or key != "pad_token_id"):
            fitted[key] = token_id
    if "pad_index" in fields and tokenizer.pad_token_id is not None:
        fitted["pad_index"] = tokenizer.pad_token_id
    return fitted


def with_balancing_loss(values: dict[str, Any], head: Head) -> dict[str, Any]:
    """Turn on the router's balancing loss, without which a new mixture of experts sends most tokens to a few."""
    is_a_mixture = "output_router_logits" in config_class(values, head).__dataclass_fields__
    return {"output_router_logits": True, **values} if is_a_mixture else values


def resolve(values: dict[str, Any], head: Head) -> dict[str, Any]:
    """Write out every default, so that peers with other releases of transformers build the same model."""
    config = build_config(portable(values), head)
    if head is CAUSAL and hasattr(config, "is_decoder") and config.model_type not in _ALWAYS_CAUSAL:
        config.is_decoder = True  # or BERT and its kin would see the token that they are to predict
    return portable(json.loads(config.to_json_string()))


def _hash_weights(folder: Path) -> str:
    weights = sorted(folder.glob("*.safetensors"))
    if not weights:
        raise ConfigError(f"{quote(folder)} has no .safetensors weights; convert them, or use model_config_path")
    return hash_files(*weights)
