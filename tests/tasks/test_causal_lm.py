import math

import pytest
import torch

from hivetrain.errors import ConfigError, MismatchError
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.schedules import Ends
from tests.support.jobs import SMALL_LLAMA, small_settings, small_task

MODELS = [
    SMALL_LLAMA,
    SMALL_LLAMA | {"model_type": "bert"},
    {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2},
    {"model_type": "mamba2", "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 8, "head_dim": 4, "chunk_size": 8},
]


def weights(task):
    return torch.nn.utils.parameters_to_vector(task.build_model(initial_weights=True).parameters())


def test_initial_weights_follow_the_seed_and_leave_the_callers_generator(tmp_path):
    state = torch.get_rng_state()
    first, again, other = (weights(small_task(tmp_path, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("config", MODELS, ids=lambda config: config["model_type"])
def test_the_loss_is_the_one_that_transformers_computes(tmp_path, config):
    task = small_task(tmp_path, model=config)
    model, batch = task.build_model(True).eval(), task.batch(range(3))
    loss, weight = task.loss(model, batch)
    torch.testing.assert_close(loss, model(input_ids=batch, labels=batch, use_cache=False).loss)
    assert weight == 3 * 15


def test_padding_is_in_neither_the_loss_nor_the_weight(tmp_path):
    (tmp_path / "lines.txt").write_text("".join("b" + "z" * (number % 18) + "\n" for number in range(300)))
    task = small_task(tmp_path, data=tmp_path / "lines.txt", split_text="lines", packing=False)
    model = task.build_model(True)
    loss, weight = task.loss(model, task.batch(range(12)))
    alone = [task.batch(range(index, index + 1)) for index in range(12)]
    assert len({row.numel() for row in alone}) > 3
    assert weight == sum(row.numel() - 1 for row in alone)
    torch.testing.assert_close(loss * weight, sum(model(row, labels=row).loss * (row.numel() - 1) for row in alone))


def test_perplexity_is_that_of_the_held_out_loss(tmp_path):
    task = small_task(tmp_path)
    scores = task.evaluate(task.build_model(True), 8)
    assert scores == {
        "loss": pytest.approx(math.log(256), rel=0.02),
        "perplexity": pytest.approx(math.exp(scores["loss"])),
    }


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw", 0.02), ("lamb", 0.05), ("sgd", 0.3)])
def test_each_optimizer_learns_a_text_and_writes_it(tmp_path, optimizer, rate):
    # Its length is odd, so that samples begin at every place in it.
    (tmp_path / "text.txt").write_text("The owls fund. " * 200)
    task = small_task(tmp_path, data=tmp_path / "text.txt", optimizer=optimizer, learning_rate=rate, warmup_steps=5)
    model = task.build_model(True)
    inner = task.build_optimizer(model)
    scheduler = task.build_scheduler(inner, lambda: Ends(100))
    assert task.held_out_loss(model) > 5
    for step in range(100):
        task.loss(model, task.batch(range(8 * step, 8 * step + 8)))[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        inner.step()
        inner.zero_grad()
        scheduler.step()
    assert task.held_out_loss(model) < 0.5
    assert task.sample(model, length=26, temperature=0.05) == "The owls fund. " * 2
    assert model.training


@pytest.mark.parametrize(
    "extra",
    [
        {"auto_map": {"AutoModelForCausalLM": "theirs.Model"}},
        {"attn_implementation": "someone/kernel"},
        {"_attn_implementation_internal": "someone/kernel"},
        {"experts_implementation": "someone/kernel"},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"per_layer_config": {"0": {"attn_implementation": "someone/kernel"}}},
        {"vision_config": {"model_type": "timm_wrapper"}},
        {"text_config": {"model_type": "dpt", "backbone": "owner/private"}},
        {"to_dict": 1},
    ],
)
def test_a_run_cannot_name_code(tmp_path, extra):
    job, files = prepare_job(small_settings(), tmp_path)
    with pytest.raises(ConfigError, match="could load code"):
        load_task(job | {"model": job["model"] | extra}, files)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4"),
        ({"task": "theirs:Task"}, "task"),
        ({"optimizer": "theirs.Optimizer"}, "optimizer"),
        ({"sequence_length": -1}, "sequence_length"),
        ({"tokenizer": "file"}, "no tokenizer file"),
        ({"\x1b[2J": 1, "in_use": ["\x1b[2J"]}, "which this hivetrain lacks"),
    ],
)
def test_a_job_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    job, files = prepare_job(small_settings(), tmp_path)
    with pytest.raises(MismatchError, match=message) as caught:
        load_task(job | changes, files)
    assert str(caught.value).isprintable()


def test_a_library_run_has_no_task():
    with pytest.raises(MismatchError, match="their script"):
        load_task({}, None)
