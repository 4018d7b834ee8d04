import copy
import json
import math
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import torch_optimizer
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import SWALR

from hivetrain.errors import ConfigError, ProtocolError
from hivetrain.replica.lr_schedule import scheduler_state
from hivetrain.replica.state_tree import MAX_DEPTH, flatten, unflatten


def subclasses_in(module, base):
    found = (getattr(module, name) for name in module.__all__)
    return [kind for kind in found if isinstance(kind, type) and issubclass(kind, base) and kind is not base]


SCHEDULES = {
    schedules.ChainedScheduler: lambda opt: ([schedules.ConstantLR(opt), schedules.ExponentialLR(opt, 0.9)], opt),
    schedules.ConstantLR: lambda opt: (opt,),
    schedules.CosineAnnealingLR: lambda opt: (opt, 10),
    schedules.CosineAnnealingWarmRestarts: lambda opt: (opt, 4),
    schedules.CyclicLR: lambda opt: (opt, 0.01, 0.1, 2),
    schedules.ExponentialLR: lambda opt: (opt, 0.9),
    schedules.LambdaLR: lambda opt: (opt, lambda step: np.cos(step / 10)),
    schedules.LinearLR: lambda opt: (opt,),
    schedules.MultiStepLR: lambda opt: (opt, [2, 0.5 * 8, np.int64(5)]),
    schedules.MultiplicativeLR: lambda opt: (opt, lambda step: 0.9),
    schedules.OneCycleLR: lambda opt: (opt, 0.1, 10),
    schedules.PolynomialLR: lambda opt: (opt,),
    schedules.ReduceLROnPlateau: lambda opt: (opt, "min", 0.5, 1),
    schedules.SequentialLR: lambda opt: (opt, [schedules.LinearLR(opt), schedules.StepLR(opt, 1)], [4]),
    schedules.StepLR: lambda opt: (opt, 2),
    SWALR: lambda opt: (opt, 0.05),
}


def through_bytes(tree):
    skeleton, tensors = flatten(tree)
    stored = safetensors.torch.save({name: tensor.clone() for name, tensor in tensors.items()})
    return unflatten(json.loads(json.dumps(skeleton, allow_nan=False)), safetensors.torch.load(stored))


def nested(depth, wrap):
    tree = 1
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def test_values_keep_their_types_and_order():
    tree = {
        "plain": [None, True, 0, 2**70, -0.0, 0.1, "", "é\n", b"\x00\xff", [], (), {}],
        "non-finite": (math.inf, -math.inf, math.nan),
        "numpy": [np.float64(0.1), np.float32(0.1), np.float16("inf"), np.uint64(2**64 - 1), np.int8(-3), np.True_],
        "keys": {1: "int", "1": "str", 0: Counter({30: 2, 10: 1})},
        "looks like a kind": {"tensor": "x"},
    }
    assert repr(through_bytes(tree)) == repr(tree)


def test_tensors_are_not_copied_and_get_unique_readable_names():
    a, b, c, d = torch.zeros(4, 2)
    skeleton, tensors = flatten({"state": {0: {"exp_avg": a}, "0": {"exp_avg": b}}, "state.0": {"exp_avg": c}, 7: [d]})
    assert list(tensors) == ["state.0.exp_avg", "state.0.exp_avg#2", "state.0.exp_avg#3", "7.0"]
    tree = unflatten(skeleton, tensors)
    assert tree["state"][0]["exp_avg"] is a and tree["state"]["0"]["exp_avg"] is b
    assert tree["state.0"]["exp_avg"] is c and tree[7][0] is d
    assert len(tensors) == 4


@pytest.mark.parametrize("kind", [*subclasses_in(torch.optim, torch.optim.Optimizer), torch_optimizer.Lamb])
def test_an_optimizer_carries_on_exactly(kind):
    def train(weight, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = (weight**4).sum()
            loss.backward()
            if kind is torch.optim.SparseAdam:
                weight.grad = weight.grad.to_sparse()
            return loss

        for _ in range(2):
            optimizer.step(closure)

    options = {torch.optim.SGD: {"momentum": 0.9}, torch.optim.LBFGS: {"max_iter": 2}}.get(kind, {})
    weight = torch.nn.Parameter(torch.linspace(-1, 2, 12).reshape(3, 4).clone())
    optimizer = kind([weight], lr=0.01, **options)
    train(weight, optimizer)
    twin_weight = copy.deepcopy(weight)
    twin = kind([twin_weight], lr=0.5)
    twin.load_state_dict(through_bytes(optimizer.state_dict()))
    train(weight, optimizer)
    train(twin_weight, twin)
    assert torch.equal(weight, twin_weight)


@pytest.mark.parametrize("kind", [*subclasses_in(schedules, schedules.LRScheduler), SWALR])
def test_a_schedule_carries_on_exactly(kind):
    def build():
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
        return optimizer, kind(*SCHEDULES[kind](optimizer))

    def rates(optimizer, schedule):
        for _ in range(3):
            optimizer.step()
            schedule.step(*([1.0] if kind is schedules.ReduceLROnPlateau else []))
            yield optimizer.param_groups[0]["lr"]

    original, twin = build(), build()
    list(rates(*original))
    for state, target in zip((original[0].state_dict(), scheduler_state(original[1])), twin, strict=True):
        target.load_state_dict(through_bytes(state))
    assert list(rates(*twin)) == list(rates(*original))


@pytest.mark.parametrize(
    "value", [print, {1, 2}, np.zeros(2), np.complex64(1), torch.float32, {(1, 2): 0}, torch.eye(2).to_sparse()]
)
def test_an_unstorable_value_is_refused_by_its_path(value):
    with pytest.raises(ConfigError, match=r"'param_groups\.0\.extra'"):
        flatten({"param_groups": [{"extra": value}]})


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"k": x}])
def test_the_deepest_tree_that_flattens_also_unflattens(wrap):
    deepest = nested(MAX_DEPTH, wrap)
    assert through_bytes(deepest) == deepest
    with pytest.raises(ConfigError, match="nested"):
        flatten(wrap(deepest))


@pytest.mark.parametrize(
    "skeleton",
    [
        {},
        b"raw",
        {"tuple": [], "dict": []},
        {"pickle": "x"},
        {"float": "1.0"},
        {"float": []},
        {"bytes": "é"},
        {"bytes": "!"},
        {"tuple": "ab"},
        {"tensor": "missing\n"},
        {"tensor": ["a"]},
        [{"tensor": "a"}, {"tensor": "a"}],
        {"dict": [[1]]},
        {"dict": ["ab"]},
        {"dict": [[[], 1]]},
        {"dict": [[1, 1], [1, 2]]},
        {"counter": {"a": 1}},
        {"numpy": ["object", 1]},
        {"numpy": ["int8", 1000]},
        {"numpy": ["int8", {"float": "nan"}]},
        {"numpy": ["float16", 1e30]},
        {"numpy": ["float32", [1.0]]},
        nested(5000, lambda x: [x]),
        nested(5000, lambda x: {"dict": [[x, 0]]}),
    ],
)
def test_a_malformed_skeleton_is_refused_in_one_line(skeleton):
    with pytest.raises(ProtocolError) as caught:
        unflatten(skeleton, {"a": torch.zeros(1)})
    assert "\n" not in str(caught.value)
