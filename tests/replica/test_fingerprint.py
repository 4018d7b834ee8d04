import json
import math
import os
import subprocess
import sys

import pytest
import torch

from hivetrain.replica.fingerprint import agree, sketch

SEEDS = [bytes([index]) for index in range(30)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved_by(values, relative, direction):
    return values + direction * (relative * values.norm() / direction.norm())


def verdicts(mine, theirs):
    return {agree(sketch([mine], seed), sketch([theirs], seed)) for seed in SEEDS}


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e32])
def test_the_first_number_is_the_norm_and_scale_changes_no_verdict(scale):
    values = normal(50_000)
    norm, *projections = sketch([values * scale], b"seed")
    assert norm == pytest.approx(values.double().norm().item() * scale, rel=1e-6, abs=0)
    assert len(set(projections)) == 8
    assert verdicts(values * scale, moved_by(values, 4e-7, normal(50_000, seed=1)) * scale) == {True}
    assert verdicts(values * scale, moved_by(values, 1e-4, normal(50_000, seed=1)) * scale) == {False}


def test_changes_with_structure_are_caught():
    values = normal(600_001)
    assert verdicts(values, moved_by(values, 1e-4, torch.ones(600_001))) == {False}
    assert verdicts(values, values * (1 - 1e-4)) == {False}
    swapped = values.clone()
    swapped[[0, 2**19]] = values[[2**19, 0]]
    # These two share a column, so the rare seed that gives them nearly equal factors misses the swap.
    assert sum(agree(sketch([values], seed), sketch([swapped], seed)) for seed in SEEDS) <= 2


@pytest.mark.parametrize("index", [0, 2**19 - 1, 2**19, 600_000])
def test_one_tampered_value_is_caught(index):
    values = normal(600_001)
    tampered = values.clone()
    tampered[index] += 0.02
    assert verdicts(values, tampered) == {False}


def test_only_the_values_and_their_order_matter():
    tensors = [
        normal(700, 1000).t().unsqueeze(0),
        torch.tensor(7),
        torch.empty(0, 3),
        normal(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_(),
        normal(1_200_000)[::2],
        *(normal(300).to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.bool)),
    ]
    as_one = torch.cat([tensor.flatten().float() for tensor in tensors])
    assert sketch(tensors, b"seed") == sketch([as_one], b"seed")


def test_it_leaves_tensors_and_the_rng_alone_and_ignores_autocast():
    values, rng = normal(2**19), torch.get_rng_state()
    plain = sketch([values], b"seed")
    with torch.autocast("cpu", torch.bfloat16):
        assert sketch([values], b"seed") == plain
    assert not agree(plain, sketch([values], b"other seed"))
    assert torch.equal(values, normal(2**19)) and torch.equal(rng, torch.get_rng_state())


def test_zeros_and_nothing_agree_with_themselves():
    assert sketch([], b"") == sketch([torch.zeros(5)], b"") == (0.0,) * 9
    assert agree(sketch([], b""), sketch([], b""))
    assert not agree(sketch([torch.zeros(5)], b""), sketch([torch.full((5,), 1e-20)], b""))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_non_finite_tensors_agree_with_nothing(poison):
    poisoned = sketch([normal(100), torch.full((600_000,), poison)], b"seed")
    assert not agree(poisoned, poisoned)


def test_malformed_sketches_do_not_agree():
    mine = sketch([normal(100)], b"seed")
    for theirs in [(), mine[:1], (*mine, 0.0), (math.inf, *mine[1:]), (1e308,) * 9, (-mine[0], *mine[1:])]:
        assert not agree(mine, theirs) and not agree(theirs, mine)
    assert not agree((), ())


def test_sketches_stay_comparable_between_releases():
    recorded = (1549.195, 1978.9637, -328.3875, -1457.8876, 2087.7806, -1022.4016, -1238.484, 2474.3517, -3217.0317)
    assert agree(sketch([torch.arange(600_000) % 7 - 3], b"seed"), recorded)


def test_a_large_replica_agrees_under_other_cpu_kernels():
    script = """
import json, torch
from hivetrain.replica.fingerprint import sketch
values = (torch.arange(1_000_003) * 7919 % 10007 - 3000) / 1000
print(json.dumps(sketch([values * (1 + 4e-7)] * 100, b"seed")))
"""
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=100))
    values = (torch.arange(1_000_003) * 7919 % 10007 - 3000) / 1000
    assert agree(sketch([values] * 100, b"seed"), theirs)
    assert not agree(sketch([values * (1 + 1e-4)] * 100, b"seed"), theirs)


def test_an_accelerator_is_not_read_until_the_last_slice():
    # The meta device holds no data, so the first attempt to read from it raises.
    tensors = [torch.tensor(3.0), torch.empty(5000, 5000, device="meta").t()]
    with pytest.raises(NotImplementedError, match="meta tensor") as caught:
        sketch(tensors, b"seed")
    assert len(caught.traceback[-1].locals["on_device"]) == 3


@pytest.mark.cuda
def test_a_gpu_agrees_with_the_cpu():
    step, moments = torch.tensor(3.0), normal(3000, 4000).t()
    with torch.autocast("cuda", torch.bfloat16):
        on_gpu = sketch([step, moments.cuda()], b"seed")
    assert agree(on_gpu, sketch([step, moments], b"seed"))


def test_roots_let_small_values_count_and_keep_their_signs():
    values = normal(50_000)
    assert agree(sketch([values * values.abs()], b"seed", roots=True), sketch([values], b"seed"))
