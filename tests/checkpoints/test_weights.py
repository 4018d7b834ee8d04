"""Models as their owners change them come back whole."""

import pytest
import torch
from safetensors.torch import save_file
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


def with_a_named_adapter():
    import peft

    return peft.get_peft_model(LlamaForCausalLM(config()), peft.LoraConfig(r=1), adapter_name="mine")


def with_transformers_own_adapter():
    import peft

    (model := LlamaForCausalLM(config())).add_adapter(peft.LoraConfig(r=1))
    return model


ADAPTED = [with_an_adapter_and_unfrozen_norms, with_a_named_adapter, with_transformers_own_adapter]


@pytest.mark.parametrize("build", [with_a_new_head, *ADAPTED, plain_and_tied, subclass])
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


def compiled(module):
    return torch.compile(module, backend="eager")


def with_compiled_layers(model):
    model.model.layers[0] = compiled(model.model.layers[0])
    return model


@pytest.mark.parametrize("wrap", [compiled, torch.nn.DataParallel, with_compiled_layers])
def test_a_wrapped_and_resized_model_is_saved_as_the_plain_one(tmp_path, wrap):
    plain, other = LlamaForCausalLM(config()), LlamaForCausalLM(config())
    for model in (plain, other):
        model.resize_token_embeddings(11, mean_resizing=False)
    plain.generation_config.eos_token_id, wanted = [2, 5], list(plain.state_dict().items())
    save_weights(wrap(plain), tmp_path)
    opened = LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), dict(wanted))
    assert opened.generation_config.eos_token_id == [2, 5]
    load_weights(wrap(other), tmp_path)
    torch.testing.assert_close(list(other.state_dict().values()), [tensor for _, tensor in wanted])


def test_a_checkpoint_under_a_wrappers_names_still_loads(tmp_path):
    saved, other = (compiled(LlamaForCausalLM(config())) for _ in range(2))
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    load_weights(other, tmp_path)
    torch.testing.assert_close(other.state_dict(), saved.state_dict())


@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [9]}], ids=str)
def test_an_adapter_on_a_resized_base_keeps_the_new_rows(tmp_path, more):
    import peft

    def adapted():
        base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(11, mean_resizing=False)
        return peft.get_peft_model(base, peft.LoraConfig(r=1, init_lora_weights=False, **more))

    LlamaForCausalLM(config()).save_pretrained(tmp_path / "base")
    model, again = adapted(), adapted()
    save_weights(compiled(model), tmp_path / "saved")
    load_weights(again, tmp_path / "saved")
    torch.testing.assert_close(again.state_dict(), model.state_dict())
    (base := LlamaForCausalLM.from_pretrained(tmp_path / "base")).resize_token_embeddings(11, mean_resizing=False)
    opened, tokens = peft.PeftModel.from_pretrained(base, tmp_path / "saved"), torch.tensor([[1, 9, 10]])
    torch.testing.assert_close(opened(tokens).logits, model(tokens).logits)
