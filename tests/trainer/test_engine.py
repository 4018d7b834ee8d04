import math
import threading
from contextlib import closing

import pytest
import torch

from hivetrain.config.hardware import HardwareSettings
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError
from hivetrain.protocol.ranges import Ranges
from hivetrain.trainer.batch_size import BatchSize
from hivetrain.trainer.device import pick_hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.prefetch import Prefetcher, build_pieces
from tests.support.jobs import SMALL_ALBERT, SMALL_BERT, SMALL_GPT2, SMALL_XLM, small_task

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def engine_for(task, **settings):
    settings = HardwareSettings(**{"device": "cpu", "precision": "fp32"} | settings)
    hardware = pick_hardware(settings)
    return Engine(task, task.build_model(True).to(hardware.device), hardware, settings)


def gradient_of(engine):
    engine.backward(build_pieces(engine._task, range(4)))
    return torch.cat([each.flatten() for each in engine.gradients() if each is not None])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_fp32_gradient_in_fp32(tmp_path, device, precision):
    task = small_task(tmp_path)
    exact, rough = (gradient_of(engine_for(task, device=device, precision=each)) for each in ("fp32", precision))
    assert rough.dtype == torch.float32 and 0 < (rough - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_lowers_the_scale_and_loses_no_micro_batch(tmp_path, device):
    task = small_task(tmp_path)
    usual, overflowing = (engine_for(task, device=device, precision="fp16") for _ in range(2))
    overflowing.scale = 2.0**30
    wanted = gradient_of(usual)
    assert (gradient_of(overflowing) - wanted).norm() < 0.01 * wanted.norm()
    assert 2**16 <= overflowing.scale < 2**30


def test_a_loss_that_is_not_finite_leaves_the_scale_alone(tmp_path):
    engine = engine_for(small_task(tmp_path), precision="fp16")
    engine.model.lm_head.weight.data[0] = math.nan
    assert not gradient_of(engine).isfinite().all() and engine.scale == 2**16


@pytest.mark.parametrize(
    "changes",
    [
        {"model": SMALL_GPT2},
        {"task": "masked_lm", "model": SMALL_BERT},
        {"task": "masked_lm", "model": SMALL_XLM},
        {"task": "albert", "model": SMALL_ALBERT},
    ],
    ids=lambda changes: changes["model"]["model_type"],
)
def test_checkpointing_keeps_fewer_activations_for_the_same_gradient_dropout_and_all(tmp_path, changes):
    task, outcomes = small_task(tmp_path, **changes), []
    for recomputes in (False, True):
        engine, kept = engine_for(task, gradient_checkpointing=recomputes), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t):
            outcomes.append((gradient_of(engine), sum(kept)))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0])
    assert outcomes[1][1] < 0.9 * outcomes[0][1]


def test_a_compiled_model_keeps_its_names_and_its_gradient_and_a_failure_is_one_line(tmp_path):
    task, graphs = small_task(tmp_path), []
    plain, compiled = engine_for(task), engine_for(task, compile=True)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        torch.testing.assert_close(gradient_of(compiled), gradient_of(plain))
    assert graphs and compiled.model.state_dict().keys() == plain.model.state_dict().keys()
    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend=lambda *_: 1 / 0),
        pytest.raises(ConfigError, match="leave --compile out"),
    ):
        gradient_of(compiled)


def cramped(task, fits, device="cpu"):
    """Really runs out of memory on a micro-batch of more samples than that."""
    engine = engine_for(task, device=device)

    def allocate(_, inputs):
        torch.empty(2**60 * (len(inputs[0]) > fits), dtype=torch.uint8, device=device)

    engine.model.lm_head.register_forward_pre_hook(allocate)
    return engine


@pytest.mark.parametrize("device", DEVICES)
def test_the_micro_batch_is_halved_until_it_fits(tmp_path, device):
    task, size = small_task(tmp_path), BatchSize(16, torch.device(device))
    engine = cramped(task, 5, device)
    results = [size.backward(engine, build_pieces(task, range(size.samples))) for _ in range(3)]
    assert [result and result.weight for result in results] == [None, None, 4 * 15]
    engine, size = cramped(task, 0, device), BatchSize(1, torch.device(device))
    assert size.backward(engine, build_pieces(task, range(1))) is None and engine.model.is_gradient_checkpointing
    with pytest.raises(ConfigError, match="on a single sample"):
        size.backward(engine, build_pieces(task, range(1)))


@pytest.mark.parametrize(
    ("start", "fits", "run", "found"),
    [
        (2, 20, {"target_batch_size": 4096}, 16),
        (64, 20, {"target_batch_size": 4096}, 16),
        (2, 1000, {"target_batch_size": 64}, 8),
        (2, 1000, {"target_batch_size": 4096}, 64),
        (2, 1000, {"window_seconds": 8 * 17}, 16),
        (2, 1000, {"target_batch_size": 4096, "strategy": "diloco"}, 2),
    ],
    ids=["grows", "shrinks", "a share of the round", "while it pays", "a share of the window", "local steps"],
)
def test_the_search_finds_the_largest_that_fits_pays_and_suits_the_run(tmp_path, monkeypatch, start, fits, run, found):
    task, size, clock = small_task(tmp_path), BatchSize(start, torch.device("cpu")), []
    engine = cramped(task, fits)
    # A micro-batch takes 4 s and half a second a sample, so from 64 samples a doubling gains under 6%; then none.
    engine.model.lm_head.register_forward_hook(
        lambda _, inputs, __: clock.append(max(4 + len(inputs[0]) / 2, 0.56 * len(inputs[0])))
    )
    monkeypatch.setattr("hivetrain.trainer.batch_size.time", type("Clock", (), {"perf_counter": lambda: sum(clock)}))
    size.search(engine, task, RunSettings(run_id="a", **run), ranks=1, offloads=False)
    assert size.samples == found and engine.gradients() == [None] * len(engine.gradients())


def test_batches_are_built_ahead_and_a_slow_one_does_not_block(tmp_path, monkeypatch):
    task, may_build, built = small_task(tmp_path), threading.Event(), threading.Semaphore(0)
    build = task.batch
    monkeypatch.setattr(task, "batch", lambda *place: (may_build.wait(), build(*place), built.release())[1])
    with closing(Prefetcher(task)) as batches:
        assert batches.take(Ranges([(0, 4)]), Ranges([(0, 200)]), timeout=0) is None
        may_build.set()
        assert all(built.acquire(timeout=30) for _ in range(3))
        for samples in map(Ranges, [[(0, 4)], [(4, 8)], [(8, 10)], [(3, 4), (100, 102)]]):
            assert torch.equal(batches.take(samples, Ranges([(0, 200)]))[0].batch, build(list(samples)))
