"""Muon takes the steps that torch's own Muon and AdamW take, and unlike hardware agrees on them."""

import copy

import pytest
import torch
import transformers
from torch import nn

import hivetrain
from hivetrain import muon
from hivetrain.errors import ConfigError
from hivetrain.replica import drift
from hivetrain.strategies.full_precision import FULL_PRECISION
from tests.support.families import CAUSAL
from tests.support.jobs import small_task
from tests.support.unlike import Pair


def names_by_rule(model):
    names = {parameter: name for name, parameter in model.named_parameters()}
    rules = {"matrix": set(), "stack": set(), "adamw": set(), "no decay": set()}
    for group in hivetrain.Muon(model).param_groups:
        rule = ("stack" if group["stacked"] else "matrix") if group["muon"] else "adamw"
        rules[rule if group["weight_decay"] else "no decay"] |= {names[each] for each in group["params"]}
    return rules


def test_it_takes_the_steps_of_torchs_muon_and_adamw():
    ours = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 96), nn.Linear(96, 16), nn.Linear(16, 9))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        hivetrain.Muon(ours, **options),
        torch.optim.Muon([theirs[1].weight, theirs[2].weight], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([theirs[0].weight, theirs[3].weight], **options),
        torch.optim.AdamW([layer.bias for layer in theirs[1:]], lr=0.01, weight_decay=0),
    ]
    for _ in range(10):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, expected in theirs.state_dict().items():
        # torch's Muon computes in bf16.
        tolerance = 0.02 if name in ("1.weight", "2.weight") else 1e-5
        assert (ours.state_dict()[name] - expected).norm() < tolerance * (expected - start[name]).norm()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "opt", "mixtral"])
def test_embeddings_and_the_head_stay_with_adamw(family):
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **CAUSAL[family][0])
    model = transformers.AutoModelForCausalLM.from_config(config)
    rules, parameters = names_by_rule(model), dict(model.named_parameters())
    in_a_layer = {name for name in parameters if ".0." in name and parameters[name].ndim > 1}
    assert rules["matrix"] | rules["stack"] == in_a_layer
    assert rules["stack"] == {name for name in in_a_layer if parameters[name].ndim == 3}
    assert rules["no decay"] == {name for name, each in parameters.items() if each.ndim == 1}


def test_a_convolution_is_one_matrix_and_an_adapter_has_two(pretrained, tmp_path):
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(4, 2))
    assert names_by_rule(net) == {
        "matrix": {"0.weight"},
        "stack": set(),
        "adamw": {"2.weight"},
        "no decay": {"0.bias", "2.bias"},
    }
    (text := tmp_path / "text.txt").write_text("Bees dance. " * 200)
    task = small_task(tmp_path, data=text, model=str(pretrained), lora_rank=2, optimizer="muon", learning_rate=0.01)
    optimizer, batch = task.build_optimizer(model := task.build_model(True)), task.batch(range(4))
    assert [group["muon"] for group in optimizer.param_groups] == [True]
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(task.loss(model, batch)[0])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3


def test_each_matrix_of_a_stack_is_stepped_by_itself_and_a_zero_gradient_moves_nothing():
    stack = torch.randn(3, 20, 8) * torch.tensor([1, 1e-9, 0])[:, None, None]
    result = muon.orthogonalized(stack)
    torch.testing.assert_close(result, torch.stack([muon.orthogonalized(each) for each in stack]))
    assert result.square().mean((1, 2)).sqrt().tolist() == pytest.approx([0.2, 0.2, 0], abs=0.04)


def test_a_list_of_parameters_is_refused_with_the_cure():
    with pytest.raises(ConfigError, match=r"write Muon\(model\)"):
        hivetrain.Muon(nn.Linear(2, 2).parameters())
    with pytest.raises(ConfigError, match="has a vector"):
        hivetrain.Muon([{"params": nn.Linear(2, 2).parameters(), "muon": True}])


@pytest.mark.parametrize("rank", [4, 64])
def test_a_kernel_that_rounds_differently_drifts_too_slowly_to_be_a_fault(rank, monkeypatch):
    """Gradients of low rank are the worst case, since the iteration magnifies rounding in the empty directions."""
    plain = muon.orthogonalized

    def of(parameters):
        return hivetrain.Muon([{"params": parameters, "muon": True}], lr=0.01, weight_decay=0.1)

    pair, basis = Pair(of, of, values=(64, 192)), torch.randn(64, rank)
    for _ in range(10):
        gradients = [basis @ torch.randn(rank, 192) for _ in range(50)]
        for replica, kernel in ((pair.leader, plain), (pair.member, lambda x: plain(x.flip(0, 1)).flip(0, 1))):
            monkeypatch.setattr(muon, "orthogonalized", kernel)
            for gradient in gradients:
                replica.descend([gradient])
        pair.step += len(gradients)
        assert pair.fault() is None
    assert 0 < pair.distance() < drift.REFRESH_DISTANCE


@pytest.mark.parametrize("way", ["overall", "old flag", "by backend"])
def test_the_programs_choice_of_tf32_is_put_back(way):
    matmul = torch.backends.cuda.matmul
    try:
        if way == "overall":
            torch.set_float32_matmul_precision("medium")
        else:
            setattr(matmul, *(("allow_tf32", True) if way == "old flag" else ("fp32_precision", "tf32")))
        with FULL_PRECISION:
            with FULL_PRECISION:
                pass
            assert not matmul.allow_tf32
        assert matmul.fp32_precision == "tf32"
        assert way == "by backend" or torch.get_float32_matmul_precision() == ("medium" if way == "overall" else "high")
    finally:
        torch.set_float32_matmul_precision("highest")
