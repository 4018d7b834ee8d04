import math

import pytest

from hivetrain.checkpoints.weights import load_weights
from tests.support.checkpoints import names_in
from tests.support.jobs import small_task


def test_scores_are_those_of_their_own_step_and_survive_a_restart(organiser):
    flags = ["--max_steps=12", "--eval_interval=4", "--save_checkpoint_step_interval=4", "--eval_samples=8"]
    coordinator = organiser.coordinator(*flags)
    assert (organiser.trainer("a").wait(), coordinator.wait()) == (0, 0)
    scored = {line["step"]: line for line in organiser.metrics() if "eval_loss" in line}
    assert {4, 12} <= scored.keys() <= {4, 8, 12}
    task = small_task(organiser.root / "again", data=organiser.root / "text.txt")
    for step, line in scored.items():
        load_weights(model := task.build_model(False), organiser.folder / "checkpoints" / f"step-{step}")
        assert line["eval_loss"] == pytest.approx(task.held_out_loss(model, 8), rel=1e-5)
        assert line["eval_perplexity"] == pytest.approx(math.exp(line["eval_loss"]))
    before = organiser.metrics()
    assert organiser.coordinator(*flags, wait=False).wait() == 0
    assert organiser.metrics() == before


def test_the_held_out_loss_picks_the_best_checkpoint_where_the_training_loss_would_not(organiser):
    (organiser.root / "text.txt").write_text("ab" * 950 + "zy" * 50)
    coordinator = organiser.coordinator("--max_steps=30", "--save_checkpoint_step_interval=5", "--keep_checkpoints=1")
    assert (organiser.trainer("a").wait(), coordinator.wait()) == (0, 0)
    best = min((line for line in organiser.metrics() if "eval_loss" in line), key=lambda line: line["eval_loss"])[
        "step"
    ]
    assert organiser.progress(30).loss < organiser.progress(best).loss
    assert set(names_in(organiser.folder / "checkpoints")) == {f"step-{best}", "step-30"}
    assert (organiser.folder / "best").resolve().name == f"step-{best}"


def test_it_can_be_turned_off(organiser):
    coordinator = organiser.coordinator("--max_steps=3", "--eval_interval=0")
    assert (organiser.trainer("a").wait(), coordinator.wait()) == (0, 0)
    assert "eval_loss" not in organiser.metrics()[-1]


@pytest.mark.parametrize("strategy", ["gradients", "slices"])
def test_max_tokens_ends_the_run_and_its_schedule_and_a_restart_can_raise_it(organiser, strategy):
    flags = [f"--strategy={strategy}", "--schedule=linear", "--min_lr_ratio=0", "--warmup_steps=0", "--min_peers=2"]
    for budget in (3000, 5000):
        coordinator = organiser.coordinator(*flags, f"--max_tokens={budget}")
        trainers = [organiser.trainer(name, f"--batch_size_per_step={size}", wait=False) for name, size in ("a3", "b5")]
        assert {command.wait() for command in (*trainers, coordinator)} == {0}
        lines = organiser.metrics()
        # The text's last sample has 3 tokens of padding, and a little over one epoch is trained on.
        assert 16 * sum(line["samples"] for line in lines) - lines[-1]["tokens"] in (0, 3, 6)
        # Rounds that take turns need one more, to cover every value.
        before, reaching = lines[-3:-1] if strategy == "slices" else lines[-2:]
        assert before["tokens"] < budget <= reaching["tokens"]
        assert reaching["learning_rate"] == pytest.approx(0.02 * (1 - before["tokens"] / budget))
