"""GPT-NeoX's way to draw a new model's weights."""

import math
import re

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hivetrain.errors import ConfigError

# The layers whose output is added to the residual stream, by their names in transformers' models.
_RESIDUAL_OUTPUT = re.compile(
    r"\.(o_proj|down_proj|c_proj|out_proj|out_lin|lin2|fc2|fc_out|dense_4h_to_h|ffn_output|(attention|output)\.dense)$"
)


@torch.no_grad()
def initialize_as_gpt_neox(model: PreTrainedModel) -> None:
    """Nguyen and Salazar's small initialisation, and Wang's for the layers that write to the residual stream."""
    config = model.config.get_text_config()
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding | Conv1D)}
    if not any(map(_RESIDUAL_OUTPUT.search, layers)):
        raise ConfigError(f"gpt_neox does not know the layers of {config.model_type}; leave initialization out")
    small, wang = math.sqrt(2 / (5 * config.hidden_size)), 2 / config.num_hidden_layers / math.sqrt(config.hidden_size)
    for name, layer in layers.items():
        layer.weight.normal_(0, wang if _RESIDUAL_OUTPUT.search(name) else small)
    for layer in layers.values():
        if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            layer.weight[layer.padding_idx] = 0
