"""How the frozen base of an adapter is held: in fp32, in bf16, or in 4 bits as QLoRA does (Dettmers et al., 2023)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

# Four bits, a byte of scale for every 64 weights, and four bytes for every 256 of those scales.
_QUANTIZED_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)


def as_published(config: Mapping[str, Any]) -> str:
    return "bf16" if config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16") else "fp32"


def dtype_of(precision: str | None) -> torch.dtype:
    """Return the type of the weights that are not quantized, which the layers also compute in."""
    return torch.float32 if precision in (None, "fp32") else torch.bfloat16


def loading_options(precision: str | None) -> dict[str, Any]:
    """Return arguments for `from_pretrained`, which converts each weight as it reads it."""
    options: dict[str, Any] = {"dtype": dtype_of(precision)}
    if precision == "4bit":
        # Every peer quantizes on its CPU, so that all get the same base whatever their cards.
        options["device_map"] = "cpu"
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    return options


def keep_quantized_layout(model: Any) -> None:
    """On some CPUs, bitsandbytes repacks a layer at its first evaluation, after which no gradient passes through it."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def frozen_bytes(architecture: Any, precision: str | None) -> int:
    """Return the memory of the frozen weights. `architecture` has them in `dtype_of(precision)`, none quantized."""
    head = architecture.get_output_embeddings()
    layers = [each for each in architecture.modules() if isinstance(each, nn.Linear | Conv1D) and each is not head]
    quantized = {layer.weight for layer in layers} if precision == "4bit" else set()
    frozen = (parameter for parameter in architecture.parameters() if not parameter.requires_grad)
    return int(sum(each.numel() * _QUANTIZED_BYTES if each in quantized else each.nbytes for each in frozen))
