"""Turns plain JSON into a transformers config and a model, without letting it name any code."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForPreTraining,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hivetrain.config.base import did_you_mean, quote
from hivetrain.errors import ConfigError, HivetrainError

_CODE_KEYS = {"auto_map", "custom_pipelines", "kernel_config", "quantization_config", "use_kernels"}
_LOCAL_KEYS = {"dtype", "torch_dtype", "name_or_path", "transformers_version", "transformers_weights"}


class Head(NamedTuple):
    """What a task puts on top of a transformer."""

    name: str
    auto_class: Any
    model_types: Collection[str]


CAUSAL = Head("causal language model", AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MASKED = Head("masked language model", AutoModelForMaskedLM, MODEL_FOR_MASKED_LM_MAPPING_NAMES)
ALBERT = Head("model of sentence order", AutoModelForPreTraining, ("albert",))


def config_class(values: Mapping[str, Any], head: Head) -> type[PreTrainedConfig]:
    model_type = values.get("model_type")
    if model_type is None:
        raise ConfigError("the model's config has no model_type; add one, such as llama or gpt2")
    if not isinstance(model_type, str) or model_type not in head.model_types:
        advice = did_you_mean(str(model_type), head.model_types, "choose one, or upgrade transformers")
        if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
            advice = "choose another model_type, or another task"
        raise ConfigError(f"transformers has no {head.name} of type {quote(model_type)}; {advice}")
    return CONFIG_MAPPING[model_type]


def portable(values: Any) -> Any:
    """A config without the keys that name code, or that describe the machine that saved it."""
    if isinstance(values, list):
        return [portable(value) for value in values]
    if isinstance(values, dict):
        return {key: portable(value) for key, value in values.items() if not _is_local_or_code(str(key))}
    return values


def build_config(values: Mapping[str, Any], head: Head) -> PreTrainedConfig:
    kind = config_class(values, head)
    for key, value in _items(values):
        # A config sets each of its keys as an attribute. timm's models, and a named backbone, are looked up on the Hub.
        shadows_method = callable(getattr(kind, key, None))
        asks_the_hub = (key == "model_type" and str(value).startswith("timm")) or (key == "backbone" and bool(value))
        if _is_local_or_code(key) or shadows_method or asks_the_hub:
            raise ConfigError(
                f"the model's config sets {quote(key)}, which could load code; the organiser must drop it"
            )
    with blaming_the_model("the model's config is not valid"):
        return kind.from_dict(json.loads(json.dumps(values), object_hook=_read_special_float))


def new_model(config: PreTrainedConfig, head: Head, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """A model with random weights, on torch's default device."""
    with blaming_the_model("the model cannot be built"):
        with torch.device("meta"):
            parameters = _instantiate(config, head, dtype).num_parameters()
        require_memory(parameters, dtype)
        return _instantiate(config, head, dtype)


def require_memory(parameters: int, dtype: torch.dtype = torch.float32) -> None:
    needed, memory = dtype.itemsize * parameters, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory and torch.get_default_device().type != "meta":
        raise ConfigError(
            f"the model's weights alone take {needed / 1e9:.1f} GB and this machine has {memory / 1e9:.1f} GB; "
            "use a larger machine or a smaller model"
        )


@contextmanager
def blaming_the_model(what: str, advice: str = "check the model's settings") -> Iterator[None]:
    """transformers reports a bad config with whatever exception the first use of it happens to raise."""
    try:
        yield
    except HivetrainError:
        raise
    except Exception as error:
        raise ConfigError(f"{what}: {quote(' '.join(str(error).split()))}; {advice}") from error


def _instantiate(config: PreTrainedConfig, head: Head, dtype: torch.dtype) -> PreTrainedModel:
    return head.auto_class.from_config(config, dtype=dtype, trust_remote_code=False)


def _is_local_or_code(key: str) -> bool:
    # attn_implementation and its kin can name a kernel on the Hub.
    is_private = key.startswith("_") and key != "__float__"
    return is_private or key.endswith("_implementation") or key in _CODE_KEYS or key in _LOCAL_KEYS


def _items(values: Any) -> Iterator[tuple[str, Any]]:
    pending = [values]
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            yield from ((str(key), item) for key, item in value.items())
            pending.extend(value.values())
        elif isinstance(value, list | tuple):
            pending.extend(value)


def _read_special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity, which JSON lacks, as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
