import pytest
import torch

from hivetrain.config.job import Recipe
from hivetrain.tasks.optimizers import build_optimizer


@pytest.mark.parametrize("name", ["adamw", "lamb", "sgd"])
def test_only_weight_matrices_decay_and_tied_ones_count_once(name):
    model = torch.nn.Sequential(
        torch.nn.Embedding(4, 4), torch.nn.LayerNorm((4, 4)), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    decayed, exempt = build_optimizer(model, Recipe(optimizer=name, weight_decay=0.2)).param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert (decayed["weight_decay"], [names[each] for each in decayed["params"]]) == (0.2, ["0.weight"])
    assert (exempt["weight_decay"], [names[each] for each in exempt["params"]]) == (0, ["1.weight", "1.bias", "2.bias"])


def test_each_optimizer_gets_its_own_options():
    model = torch.nn.Linear(2, 2)
    lamb = build_optimizer(model, Recipe(optimizer="lamb", clamp_value=10000, debias=True))
    assert (lamb.clamp_value, lamb.debias) == (10000, True)
    assert build_optimizer(model, Recipe(optimizer="sgd", momentum=0.5)).defaults["momentum"] == 0.5
    assert build_optimizer(model, Recipe(adam_beta2=0.95)).defaults["betas"] == (0.9, 0.95)
