"""Models as their owners change them come back whole."""

import pytest
import torch
from transformers import AutoConfig, LlamaForCausalLM

from hivetrain.checkpoints.weights import load_weights, save_weights
from hivetrain.errors import MismatchError
from tests.support.jobs import SMALL_LLAMA


def config(**changes):
    return AutoConfig.for_model(vocab_size=8, **SMALL_LLAMA | changes)


class WithAnArgument(LlamaForCausalLM):
    def __init__(self, config, strength):
        super().__init__(config)


def with_a_new_head():
    model = LlamaForCausalLM(config())
    model.lm_head = torch.nn.Linear(16, 8)
    return model


def with_an_adapter_and_unfrozen_norms():
    import peft

    model = peft.get_peft_model(LlamaForCausalLM(config()), peft.LoraConfig(r=1, target_modules=["q_proj"]))
    model.base_model.model.model.norm.requires_grad_(True)
    return model


def plain_and_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def subclass():
    return WithAnArgument(config(tie_word_embeddings=True), 1)


@pytest.mark.parametrize("build", [with_a_new_head, with_an_adapter_and_unfrozen_norms, plain_and_tied, subclass])
def test_every_trained_weight_comes_back(tmp_path, build):
    trained, fresh = build(), build()
    wanted = {name: weight for name, weight in trained.named_parameters() if weight.requires_grad}
    for weight in wanted.values():
        weight.data.normal_()
    save_weights(trained, tmp_path)
    load_weights(fresh, tmp_path)
    torch.testing.assert_close({name: fresh.get_parameter(name) for name in wanted}, wanted, rtol=0, atol=0)
    with pytest.raises(MismatchError, match="another model"):
        load_weights(torch.nn.Linear(2, 2), tmp_path)
