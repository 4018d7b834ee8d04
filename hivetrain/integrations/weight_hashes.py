"""Hashes of the weights that a run does not send to a joiner, and that every peer must therefore load alike."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from blake3 import blake3

from hivetrain.replica.model_buffers import bytes_of


class Requirement(NamedTuple):
    """A value that a joiner must have in common with the founder, and what to tell one that does not."""

    value: str
    refusal: str


def hash_weights(weights: Iterable[torch.Tensor]) -> str:
    """Floats are rounded to bf16 first, so that a peer in bf16 agrees with one in fp32."""
    hasher = blake3()
    for weight in weights:
        if (state := getattr(weight, "quant_state", None)) is not None:
            hasher.update(f"{state.quant_type} {state.blocksize} {state.nested}".encode())
            # Double quantization subtracts a mean from the scales, whose last bits depend on the hardware.
            if state.nested:
                continue
            weight = state.absmax
        values = weight.detach().bfloat16() if weight.is_floating_point() else weight.detach()
        hasher.update(bytes_of(values.cpu()).numpy().data)
    return hasher.hexdigest(8)


def quantization_requirements(model: Any) -> dict[str, Requirement]:
    """A joiner is sent a quantized weight's integers, but keeps its own scales, since those are not parameters."""
    if not getattr(model, "is_quantized", False):
        return {}
    quantized = [each for each in model.parameters() if getattr(each, "quant_state", None) is not None]
    embeddings = [each for each in model.get_input_embeddings().parameters() if not each.requires_grad]
    refusal = (
        "this peer's quantized base differs from the run's; load the founder's model, with its quantization_config"
    )
    return {"quantized_base": Requirement(hash_weights([*quantized, *embeddings]), refusal)}
