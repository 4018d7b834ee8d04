"""A run that starts from another's checkpoint."""

import pytest
import torch
import transformers

from hivetrain.errors import ConfigError
from tests.support.jobs import small_task


def train(organiser, *flags, name="run"):
    coordinator = organiser.coordinator(*flags, name=name)
    assert (organiser.trainer("trainer").wait(), coordinator.wait()) == (0, 0)
    return organiser.metrics(name)


def test_a_second_phase_has_its_own_schedule_and_keeps_the_count_of_tokens(organiser):
    earlier = train(organiser, "--max_steps=10", "--save_checkpoint_step_interval=5")
    moved = train(organiser, "--max_steps=10", f"--resume_from={organiser.folder}/checkpoints/step-5", name="moved")
    for key in ("step", "learning_rate", "tokens", "epoch", "loss"):
        assert [line[key] for line in moved] == pytest.approx([line[key] for line in earlier[5:]], rel=1e-3)

    phase = [f"--resume_from={organiser.folder}", "--sequence_length=32", "--learning_rate=1e-3", "--warmup_steps=4"]
    phase += ["--schedule=linear", "--min_lr_ratio=0"]
    later = train(organiser, *phase, "--max_steps=18", name="second")
    rates = [1 / 4, 2 / 4, 3 / 4, 1, 1, 3 / 4, 2 / 4, 1 / 4]
    assert [line["learning_rate"] for line in later] == pytest.approx([1e-3 * rate for rate in rates])
    assert later[0]["tokens"] - earlier[-1]["tokens"] == pytest.approx(16 * 32, abs=31)
    assert later[0]["epoch"] == pytest.approx(16 / 152)
    restarted = train(organiser, *phase, "--max_steps=22", name="second")
    assert restarted[8]["learning_rate"] == pytest.approx(1e-3 / 2)


def test_a_phase_that_peaks_at_the_last_rate_warms_up_and_has_its_own_epoch_and_first_score(organiser):
    (held_out := organiser.root / "eval.txt").write_text("Bees dance to tell the flowers.\n" * 9)
    train(organiser, "--max_steps=6", "--schedule=constant", f"--eval_data={held_out}")
    phase = [f"--resume_from={organiser.folder}", f"--eval_data={held_out}", "--schedule=wsd", "--warmup_steps=4"]
    start, first, *_, last = train(organiser, *phase, "--num_train_epochs=1", name="second")
    assert (start["step"], first["learning_rate"], last["epoch"]) == (6, pytest.approx(0.02 / 4), 1)
    assert start["eval_loss"] > last["eval_loss"]

    again = [f"--resume_from={organiser.root / 'second'}", *phase[1:3], "--num_train_epochs=1", "--warmup_steps=3"]
    _, first, *_, end = train(organiser, *again, name="third")
    assert first["learning_rate"] == pytest.approx(0.02 / 3) and end["tokens"] - last["tokens"] == 5100

    held_out.write_text("Other text.\n" * 9)
    restarted = organiser.coordinator(*phase, "--num_train_epochs=2", name="second", wait=False)
    assert restarted.wait() == 2 and "the text to evaluate on" in restarted.output


def test_another_tokenizer_of_the_same_size_is_refused(organiser, pretrained):
    train(organiser, "--max_steps=1", f"--tokenizer={pretrained}")
    path = pretrained / "tokenizer.json"
    path.write_text(path.read_text().replace('"!":', '"?!":'))
    flags = [f"--resume_from={organiser.folder}", f"--tokenizer={pretrained}"]
    second = organiser.coordinator(*flags, name="second", wait=False)
    assert second.wait() == 2 and "another tokenizer" in second.output


@pytest.fixture
def adapter(pretrained, tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    (model := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    return model.eval()


@pytest.mark.parametrize("rank", [None, 2])
def test_a_lora_checkpoint_is_merged_or_trained_on(tmp_path, adapter, rank):
    task = small_task(tmp_path / "run", model=str(tmp_path / "adapter"), lora_rank=rank)
    model, tokens = task.build_model(True).eval(), task.batch(range(2))
    torch.testing.assert_close(model(tokens).logits, adapter(tokens).logits, atol=1e-4, rtol=1e-4)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert len(trained) == (2 if rank else len(list(model.parameters())))
    assert task.build_model(False).state_dict().keys() == model.state_dict().keys()


@pytest.mark.usefixtures("adapter")
def test_an_adapter_of_another_rank_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="lora_rank of 2"):
        small_task(tmp_path / "run", model=str(tmp_path / "adapter"), lora_rank=4)
