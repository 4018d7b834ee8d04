"""A small version of each config learns across two trainers, and leaves a checkpoint that its own library opens."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hivetrain
from tests.support.images import striped, write_idx
from tests.support.jobs import SMALL_ALBERT, SMALL_BERT, SMALL_GPT2, SMALL_LLAMA, SMALL_XLM
from tests.support.swarm import ROOT

STEPS = 40


def train(organiser, *flags, trainer_flags=(), after_start=lambda: None, **options):
    """The first line of metrics, and the last."""
    coordinator = organiser.coordinator(f"--max_steps={STEPS}", "--min_peers=2", *flags, **options)
    after_start()
    trainers = [organiser.trainer(name, *trainer_flags, wait=False, **options) for name in "ab"]
    assert [command.wait() for command in (*trainers, coordinator)] == [0, 0, 0]
    assert len(organiser.progress(STEPS).contributors) == 2
    assert not any("warning" in command.output for command in (*trainers, coordinator))
    first, *_, last = organiser.metrics()
    return first, last


def config(name):
    return f"--config={ROOT / 'configs' / name}.yaml"


@pytest.mark.parametrize(
    ("name", "model", "opener"),
    [
        ("llama", SMALL_LLAMA, "AutoModelForCausalLM"),
        ("gpt2", SMALL_GPT2, "AutoModelForCausalLM"),
        ("bert", SMALL_BERT, "AutoModelForMaskedLM"),
        ("xlm", SMALL_XLM, "AutoModelForMaskedLM"),
        ("albert-large", SMALL_ALBERT, "AutoModelForPreTraining"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_language_models_from_scratch(organiser, name, model, opener):
    rate = f"--learning_rate={0.6 if name == 'albert-large' else 0.02}"
    first, last = train(
        organiser, config(name), f"--model={json.dumps(model)}", "--tokenizer=bytes", "--warmup_tokens=0", rate
    )
    assert last["eval_loss"] < first["loss"] - 2 and last["eval_perplexity"] < 30
    _, report = getattr(transformers, opener).from_pretrained(organiser.folder / "best", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_a_pretrained_model(organiser, pretrained):
    first, last = train(
        organiser, config("distilgpt2"), f"--model={pretrained}", after_start=lambda: shutil.rmtree(pretrained)
    )
    assert last["eval_loss"] < first["loss"] / 2


def test_only_a_lora_adapter_is_trained_and_travels(organiser, pretrained):
    import peft

    flags = [config("distilgpt2-lora"), f"--model={pretrained}", "--lora_rank=2", "--compression=none"]
    base = transformers.GPT2LMHeadModel.from_pretrained(pretrained, dtype=torch.float32)
    first, last = train(organiser, *flags, after_start=lambda: shutil.rmtree(pretrained))
    assert last["eval_loss"] < first["loss"] - 0.5
    adapter = load_file(organiser.folder / "best" / "adapter_model.safetensors")
    manifest = (organiser.folder / "state" / "run.json").read_text()
    assert all("lora_" in name for name in adapter) and "wte" not in manifest
    values = sum(tensor.numel() for tensor in adapter.values())
    assert (
        (organiser.folder / "state" / "updates" / f"{STEPS}.bin").stat().st_size == 4 * values < base.num_parameters()
    )
    text = transformers.AutoTokenizer.from_pretrained(organiser.folder / "best")(
        "Bees dance to tell the hive", return_tensors="pt"
    )
    before = base(**text, labels=text.input_ids).loss
    assert peft.PeftModel.from_pretrained(base, organiser.folder / "best")(**text, labels=text.input_ids).loss < before


def test_images(organiser):
    flags = [config("mnist"), f"--data={write_idx(organiser.root / 'idx')}", '--model={"hidden_sizes": [16]}']
    _, last = train(organiser, *flags)
    model, (images, labels) = hivetrain.ImageClassifier.from_pretrained(organiser.folder / "best"), striped(200, 1)
    right = (model(torch.from_numpy(images)).argmax(1).numpy() == labels).mean()
    assert last["eval_accuracy"] == pytest.approx(right) and right > 0.95


def test_the_example_of_an_own_task(organiser):
    task = "--task=own_task:Sums"
    first, last = train(organiser, task, '--task_options={"terms": 3}', trainer_flags=[task], cwd=ROOT / "examples")
    assert last["eval_loss"] < first["loss"] / 10
    assert load_file(organiser.folder / "best" / "model.safetensors")["0.weight"].shape == (32, 3)
