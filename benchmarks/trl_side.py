"""python -m benchmarks.trl_side JSON: trains and scores adapters without hivetrain's tasks, and prints a report."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.tasks import base_precision
from hivetrain.tasks.chat import rewards

_HELD_OUT_BATCH = 32


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.time())


def _trainer(run: CoordinatorArguments, model: Any, folder: str, **options: Any) -> Any:
    """TRL's trainer with the run's recipe. It recomputes no activations, as ours does not."""
    assert run.data and run.eval_data and run.target_batch_size
    group = run.num_generations if run.task == "grpo" else 1
    arguments: dict[str, Any] = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "seed": run.seed,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        **run.model_dump(include={"learning_rate", "weight_decay", "warmup_steps", "max_grad_norm"}),
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": run.min_lr_ratio},
        "max_steps": run.max_steps,
        "per_device_train_batch_size": run.batch_size_per_step * group,
        "gradient_accumulation_steps": run.target_batch_size // run.batch_size_per_step,
    }
    training, held_out = (Dataset.from_json(files[0], cache_dir=folder) for files in (run.data, run.eval_data))
    options |= {"model": model, "train_dataset": training, "eval_dataset": held_out}
    options["processing_class"] = AutoTokenizer.from_pretrained(str(run.model))
    if run.task == "sft":
        return trl.SFTTrainer(args=trl.SFTConfig(**arguments), **options)
    if run.task == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(**arguments), **options)
    arguments |= {"num_generations": group, "max_completion_length": run.max_completion_length}
    config = trl.GRPOConfig(num_generations_eval=1, per_device_eval_batch_size=_HELD_OUT_BATCH, **arguments)
    options["reward_funcs"] = rewards.number
    return trl.GRPOTrainer(args=config, **options)


def _base(run: CoordinatorArguments, name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, **base_precision.loading_options(run.base_precision or "bf16"))
    base_precision.keep_quantized_layout(model)
    return model


def train(run: CoordinatorArguments, folder: str, adapter: str) -> dict[str, Any]:
    assert run.lora_rank
    set_seed(run.seed)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=run.lora_rank, lora_alpha=2 * run.lora_rank, target_modules="all-linear"
    )
    trainer = _trainer(run, _base(run, str(run.model)), folder, peft_config=lora, callbacks=[clock := _Clock()])
    trainer.train()
    trainer.save_model(adapter)
    tokens = [line["num_tokens"] for line in trainer.state.log_history if "loss" in line]
    speed = (tokens[-1] - tokens[0]) / (clock.times[-1] - clock.times[0])
    return {"tokens_per_second": speed, "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def score(run: CoordinatorArguments, folder: str, adapter: str | None, model: str | None) -> dict[str, Any]:
    """Score an adapter on the base, or a whole `model`. Either side's result is judged by this same code."""
    base = _base(run, str(run.model)) if model is None else AutoModelForCausalLM.from_pretrained(model)
    if adapter is not None:
        base = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    if run.task == "sft":
        return {"eval_loss": _answer_loss(run, base.eval())}
    reference = {"ref_model": _base(run, str(run.model))} if run.task == "dpo" else {}
    trainer = _trainer(run, base, folder, **reference)
    torch.manual_seed(0)
    return dict(trainer.evaluate())


@torch.no_grad()
def _answer_loss(run: CoordinatorArguments, model: Any) -> float:
    """With plain transformers, since TRL's evaluation is several times slower on a CPU."""
    assert run.eval_data
    tokenizer, total, count = AutoTokenizer.from_pretrained(str(run.model)), 0.0, 0
    for record in map(json.loads, Path(run.eval_data[0]).read_text().splitlines()):
        prompt: Any = tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True)
        whole: Any = tokenizer.apply_chat_template(record["prompt"] + record["completion"], return_tensors="pt")
        answer = whole["input_ids"][0, len(prompt["input_ids"]) :]
        logits = model(**whole, logits_to_keep=len(answer) + 1).logits[0, :-1].float()
        total += float(torch.nn.functional.cross_entropy(logits, answer, reduction="sum"))
        count += len(answer)
    return total / count


def main() -> None:
    asked = json.loads(sys.argv[1])
    run = parse_arguments(CoordinatorArguments, asked["flags"])
    with tempfile.TemporaryDirectory() as folder:
        if asked.get("trains"):
            report = train(run, folder, asked["adapter"])
        else:
            report = score(run, folder, asked.get("adapter"), asked.get("model"))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
