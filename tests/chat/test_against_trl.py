"""A run of two unequal trainers, with TRL as the oracle."""

import json
import re

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from hivetrain.checkpoints.weights import save_weights
from tests.support.chats import MARKED_TEMPLATE, chat_task, example_at, records_for
from tests.support.commands import LOOPBACK
from tests.support.replay import commits_in

RATE, STEPS, GROUP = 0.2, 3, 4
# It also writes down what it is asked, so that TRL can be given the same completions.
REWARD = """
import json

def vowels(prompts, completions, completion_ids, answer, **_):
    with open("completions.jsonl", "a") as file:
        print(json.dumps([answer, completion_ids]), file=file)
    return [sum(map(each[0]["content"].count, "aeiou")) + int(own) for each, own in zip(completions, answer)]
"""
GRPO = {"rewards": "own_reward:vowels", "num_generations": GROUP, "max_completion_length": 40, "temperature": 0.8}


def step_of_trl(task, model, base, records, folder, roll_out):
    """Take one step of SGD on the records, and return its loss."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = MARKED_TEMPLATE
    arguments = {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    arguments |= {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 1.0, "max_steps": 1}
    arguments["per_device_train_batch_size"] = len(records) * (GROUP if task == "grpo" else 1)
    common = {"model": model, "train_dataset": Dataset.from_list(records), "processing_class": tokenizer}
    if task == "sft":
        trainer = trl.SFTTrainer(args=trl.SFTConfig(assistant_only_loss=True, **arguments), **common)
    elif task == "dpo":
        reference = AutoModelForCausalLM.from_pretrained(base)
        trainer = trl.DPOTrainer(ref_model=reference, args=trl.DPOConfig(**arguments), **common)
    else:
        from own_reward import vowels

        config = trl.GRPOConfig(num_generations=GROUP, temperature=GRPO["temperature"], **arguments)
        trainer = trl.GRPOTrainer(reward_funcs=vowels, rollout_func=roll_out, args=config, **common)
    return trainer.train().training_loss


@pytest.mark.parametrize(("name", "lora_rank"), [("sft", 4), ("dpo", 4), ("dpo", None), ("grpo", 4)])
def test_each_loss_and_step_is_trls(organiser, tmp_path, monkeypatch, name, lora_rank):
    (tmp_path / "own_reward.py").write_text(REWARD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    # No trainer gets as far as the second epoch, in which a prompt's completions would be written down again.
    records = records_for(name, count=96)
    settings = {"lora_rank": lora_rank, **(GRPO if name == "grpo" else {})}
    task = chat_task(tmp_path, name, records, **settings)
    settings |= {"task": name, "model": tmp_path / "model", "data": "records.jsonl"}
    settings |= {"eval_data": "held-out-records.jsonl", "eval_samples": 2, "output_dir": "run", "run_id": "chat"}
    settings |= {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "learning_rate": RATE, "schedule": "constant"}
    settings |= {
        "target_batch_size": 7,
        "max_steps": STEPS,
        "min_peers": 2,
        "min_contributors": 2,
        "compression": "none",
    }
    flags = (f"--{key}={value}" for key, value in settings.items())
    coordinator = organiser.command("coordinator", LOOPBACK, *flags, cwd=tmp_path)
    organiser.address, allowing = coordinator.expect(r"trainer --initial_peers (\S+)(.*)\n").groups()
    for size in (1, 3):
        organiser.trainer(f"by-{size}", f"--batch_size_per_step={size}", *allowing.split(), wait=False, cwd=tmp_path)
    assert coordinator.wait() == 0, coordinator.output

    base = tmp_path / "model"
    save_weights(task.build_model(initial_weights=True), tmp_path / "start")
    model = AutoModelForCausalLM.from_pretrained(base)
    if lora_rank:
        model = PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True)
    start = {key: value.clone() for key, value in model.state_dict().items()}

    def roll_out(prompts, trainer):
        groups = {}
        for numbers, ids in map(json.loads, (tmp_path / "completions.jsonl").read_text().splitlines()):
            # An evaluation samples only one completion for each prompt.
            if len(numbers) % GROUP == 0:
                groups |= {numbers[first]: ids[first : first + GROUP] for first in range(0, len(ids), GROUP)}
        ids = [groups[prompt[0]["content"].split()[1]][place % GROUP] for place, prompt in enumerate(prompts)]
        asked = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        return {"prompt_ids": asked, "completion_ids": ids, "logprobs": None}

    commits = commits_in(tmp_path / "run")
    assert any(len({share.weight for share in commit.shares}) == 2 for commit in commits)
    for commit, line in zip(commits, organiser.metrics()[1:], strict=True):
        texts = (task.tokenizer.decode(example_at(task, i).tokens) for s in commit.shares for i in s.indices())
        used = [records[int(re.search(r"number (\d+)", text)[1])] for text in texts]
        assert line["loss"] == pytest.approx(step_of_trl(name, model, base, used, tmp_path, roll_out), abs=1e-5)

    ours = tmp_path / "run" / "checkpoints" / f"step-{STEPS}"
    ours = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), ours)
        if lora_rank
        else AutoModelForCausalLM.from_pretrained(ours)
    )
    theirs = model.state_dict()
    assert max((theirs[key] - value).abs().max() for key, value in start.items()) > 1e-3
    for key, value in ours.state_dict().items():
        torch.testing.assert_close(value, theirs[key], atol=1e-5, rtol=0)
    generations = [json.loads(line) for line in (tmp_path / "run" / "generations.jsonl").read_text().splitlines()]
    assert [line["step"] for line in generations] == [0, STEPS] and "number 0" in json.dumps(generations[-1])
