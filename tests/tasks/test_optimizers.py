import pytest
import torch

from hivetrain.config.job import Recipe
from hivetrain.tasks.optimizers import build_optimizer, build_scheduler


def rates(optimizer, scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def scheduled(max_steps):
    recipe = Recipe(learning_rate=1.0, warmup_steps=4, min_lr_ratio=0.1)
    optimizer = build_optimizer(torch.nn.Linear(2, 2), recipe)
    return optimizer, build_scheduler(optimizer, recipe, max_steps)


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


def test_warm_up_then_cosine_to_the_floor():
    seen = rates(*scheduled(max_steps=14), 17)
    assert seen[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert [seen[9], seen[14], seen[16]] == pytest.approx([0.55, 0.1, 0.1])


def test_a_run_with_no_end_does_not_decay():
    assert rates(*scheduled(max_steps=None), 50)[-1] == 1.0


def test_a_restart_follows_a_larger_max_steps():
    optimizer, short = scheduled(max_steps=10)
    rates(optimizer, short, 10)
    optimizer, longer = scheduled(max_steps=30)
    longer.load_state_dict(short.state_dict())
    assert rates(optimizer, longer, 5)[1:] == rates(*scheduled(max_steps=30), 15)[11:]
