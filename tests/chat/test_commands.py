"""From a chat file to a chat with the result, with the commands that users type."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hivetrain.checkpoints.weights import save_weights
from hivetrain.cli import main
from hivetrain.errors import ConfigError
from tests.support.chats import chat_task, records_for, save_chat_model, turns, write_records
from tests.support.commands import LOOPBACK
from tests.support.ranks import rank_environments
from tests.support.replay import batches_of, commits_in, descend


def found(organiser, *flags):
    own = [f"--output_dir={organiser.folder}", f"--data={organiser.root / 'records.jsonl'}", "--run_id=chat", LOOPBACK]
    coordinator = organiser.command("coordinator", f"--model={organiser.root / 'model'}", *own, *flags)
    organiser.address = coordinator.expect(r"trainer --initial_peers (\S+)\s")[1]
    return coordinator


def test_a_base_in_four_bits_learns_under_a_validator_and_its_export_answers_and_stops(organiser, tmp_path, capsys):
    save_chat_model(tmp_path / "model", dtype=torch.bfloat16)
    write_records(tmp_path / "records.jsonl", [{"instruction": f"number {n}", "output": "yes"} for n in range(40)])
    flags = "--task=sft --lora_rank=8 --base_precision=4bit --learning_rate=0.02 --target_batch_size=4 --max_steps=30"
    coordinator = found(organiser, *flags.split(), "--validators=coordinator")
    assert "pip install peft bitsandbytes" in coordinator.output
    trainer = organiser.trainer("friend")
    assert coordinator.wait() == trainer.wait() == 0
    assert "warning" not in coordinator.output + trainer.output
    assert organiser.metrics()[-1]["eval_accuracy"] == 1

    assert main(["export", str(organiser.folder), f"--output_dir={tmp_path / 'merged'}", "--dtype=float32"]) == 0
    assert "step-30" in capsys.readouterr().out
    assert not [path for path in (tmp_path / "merged").iterdir() if path.name.startswith(("adapter", "training"))]
    chat = pipeline("text-generation", tmp_path / "merged")
    assert chat(turns("number 77"), do_sample=False)[0]["generated_text"][-1]["content"] == "yes"


@pytest.fixture
def adapter(tmp_path):
    task = chat_task(tmp_path, "sft", model=save_chat_model(tmp_path / "model", dtype=torch.bfloat16), lora_rank=2)
    model = task.build_model(initial_weights=True)
    descend(task, model, [task.batch(range(4))], rate=1.0)
    save_weights(model, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.bfloat16), (["--dtype=fp16"], torch.float16)])
def test_an_export_is_the_merged_adapter_in_the_dtype_asked_for(adapter, tmp_path, flags, dtype):
    assert main(["export", str(adapter), "--output_dir", str(tmp_path / "merged"), *flags]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    wanted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).merge_and_unload().state_dict()
    torch.testing.assert_close(merged, {name: each.to(dtype) for name, each in wanted.items()}, atol=3e-4, rtol=0.01)


def test_a_small_change_is_not_rounded_away(adapter, tmp_path, caplog):
    weights = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name: each / 30 for name, each in weights.items()}, path)
    assert main(["export", str(adapter), "--output_dir", str(tmp_path / "auto")]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "auto").state_dict()
    wanted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).merge_and_unload().state_dict()
    torch.testing.assert_close(merged, wanted, atol=1e-7, rtol=0)
    assert main(["export", str(adapter), "--output_dir", str(tmp_path / "asked"), "--dtype=bf16"]) == 0
    assert "--dtype fp32 keeps it all" in caplog.text


def test_an_export_overwrites_nothing_and_says_what_is_missing(adapter, tmp_path, capsys):
    def error_of(*words):
        assert main(["export", *map(str, words)]) == 2
        return capsys.readouterr().err

    out = f"--output_dir={tmp_path / 'out' / 'merged'}"
    assert "has files already" in error_of(adapter, f"--output_dir={adapter}")
    assert "no such folder" in error_of(tmp_path / "missing", out)
    shutil.move(tmp_path / "model", tmp_path / "moved")
    assert "say where it is now with --model" in error_of(adapter, out)
    save_chat_model(tmp_path / "model")
    assert "not the folder of weights that the adapter was trained on" in error_of(adapter, out)
    with pytest.raises(ConfigError, match="not the folder of weights"):
        chat_task(tmp_path, "sft", model=adapter, lora_rank=2)
    assert "not the folder" in error_of(adapter, out, "--model", save_chat_model(tmp_path / "b", intermediate_size=128))
    assert not any((tmp_path / "out").iterdir())
    assert main(["export", str(adapter), out, f"--model={tmp_path / 'moved'}"]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out" / "merged").chat_template


def test_a_baseline_uses_an_own_reward_and_dpo_does_not_resume_from_its_checkpoint(organiser, tmp_path):
    (tmp_path / "brief.py").write_text(
        "def score(completion_ids, **_):\n    return [-len(e) for e in completion_ids]\n"
    )
    model, data = save_chat_model(tmp_path / "model"), write_records(tmp_path / "records.jsonl", records_for("dpo"))
    flags = f"--config=grpo --model={model} --data={data} --rewards=brief:score --max_steps=1 --max_completion_length=2"
    assert organiser.command("trainer", "--baseline", *flags.split(), "--output_dir=alone", cwd=tmp_path).wait() == 0
    flags = f"--config=dpo --model={model} --data={data} --resume_from=alone/baseline {LOOPBACK}"
    refused = organiser.command("coordinator", *flags.split(), cwd=tmp_path)
    assert refused.wait() == 2 and "it would not be the reference model" in refused.output


@pytest.mark.parametrize(("name", "parallelism"), [("dpo", "fsdp"), ("grpo", "ddp")])
def test_a_peer_of_two_ranks_takes_one_machines_steps(organiser, tmp_path, name, parallelism):
    own = {"rewards": "pattern", "reward_pattern": "[a-m]", "max_completion_length": 8} if name == "grpo" else {}
    own |= {"lora_rank": 2, "base_precision": "bf16" if name == "dpo" else "fp32"}
    task = chat_task(tmp_path, name, **own, **{"num_generations": 8} if name == "grpo" else {})
    flags = "--optimizer=sgd --momentum=0 --weight_decay=0 --learning_rate=0.1 --schedule=constant --max_grad_norm=none"
    flags += f" --task={name} --target_batch_size=4 --max_steps=2 --compression=none --eval_interval=0"
    held_out = f"--eval_data={tmp_path / 'held-out-records.jsonl'}"
    coordinator = found(organiser, *flags.split(), held_out, *(f"--{key}={value}" for key, value in own.items()))
    for rank in rank_environments(2):
        organiser.trainer("pair", f"--parallelism={parallelism}", wait=False, environment=rank)
    assert coordinator.wait() == 0
    model = task.build_model(initial_weights=True)
    for commit in commits_in(organiser.folder):
        descend(task, model, batches_of(task, commit), rate=0.1)
    saved = AutoPeftModelForCausalLM.from_pretrained(organiser.folder / "checkpoints" / "step-2").state_dict()
    ours, theirs = (
        torch.cat([v.flatten() for k, v in s.items() if "lora_B" in k]) for s in (saved, model.state_dict())
    )
    assert (ours - theirs).norm() < (0.05 if name == "dpo" else 1e-4) * theirs.norm()


@pytest.mark.parametrize(
    ("name", "changes", "parallelism"),
    [("sft", {"lora_rank": 2, "base_precision": "4bit"}, "ddp"), ("dpo", {}, "ddp"), ("grpo", {}, "fsdp")],
)
def test_what_several_ranks_cannot_do_is_refused(tmp_path, name, changes, parallelism):
    with pytest.raises(ConfigError, match="card"):
        chat_task(tmp_path, name, **changes).require_ranks(parallelism)


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_the_shipped_config_is_planned_with_its_data(tmp_path, capsys, name):
    data, model = write_records(tmp_path / "a.jsonl", records_for(name)), save_chat_model(tmp_path / "model")
    flags = f"--config={name} --data={data} --model={model} --peers=2 --bandwidth=20 --tflops=1 --json"
    assert main(["plan", *flags.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["data"]["samples"] == 23 and plan["given"]["memory_bytes"]["activations"] > 0


def test_by_the_plan_a_7b_base_in_four_bits_fits_a_12_gb_card(tmp_path, capsys):
    # Only its config is read. These are the sizes of Qwen2.5-7B, whose large vocabulary makes it the harder case.
    config = json.loads((path := save_chat_model(tmp_path) / "config.json").read_text())
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    path.write_text(json.dumps(config | sizes | {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}))

    def card_bytes(*flags):
        own = f"--config=qlora --model={tmp_path} --peers=4 --bandwidth=20 --json"
        assert main(["plan", *own.split(), *flags]) == 0
        plan = json.loads(capsys.readouterr().out)
        assert 7.6e9 < plan["parameters"]["frozen"] < 7.7e9
        return plan["given"]["memory_bytes"]["card"]

    assert 6e9 < card_bytes("--gradient_checkpointing") < 10e9 < 12e9 < card_bytes()
