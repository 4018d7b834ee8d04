"""What each rank of a `Trainer` runs in the tests of a peer of several devices, and the one process to compare with."""

import datasets
import peft
import torch
import transformers
import trl

import hivetrain
import hivetrain.integrations.trl
from tests.support.jobs import SMALL_LLAMA
from tests.support.swarm import LOOPBACK

RUN = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none", "max_staleness": 0}
TOKENS = torch.randint(1, 31, (24, 12), generator=torch.Generator().manual_seed(0))
# Every third sample has nothing to predict, and the others have unequal numbers of labels.
ROWS = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < (12 if n % 3 == 0 else n % 7), -100)}
    for n, row in enumerate(TOKENS)
]
PAIRS = [{"prompt": "abc"[: 1 + n % 3], "chosen": "defgh"[n % 5 :], "rejected": "ijkl"[: 1 + n % 4]} for n in range(16)]


def zero(stage, **options):
    buckets = {"reduce_bucket_size": 512, "allgather_bucket_size": 512, "stage3_param_persistence_threshold": 20}
    optimization = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, **buckets, **options}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"deepspeed": {"zero_optimization": optimization, **dict.fromkeys(automatic, "auto")}}


def fsdp(version):
    return {
        "fsdp": True,
        "fsdp_config": {"version": version, "sync_module_states": False, "state_dict_type": "FULL_STATE_DICT"},
    }


LAUNCHES = {
    "alone": lambda: {"use_cpu": True, "per_device_train_batch_size": 4},
    "ddp": lambda: {"use_cpu": True},
    "fsdp": lambda: fsdp(1),
    "fsdp2": lambda: fsdp(2),
    "zero2": lambda: zero(2),
    "zero3": lambda: zero(3),
}


def build_model(seed=0, vocab_size=31):
    torch.manual_seed(seed)
    sizes = SMALL_LLAMA | {"vocab_size": vocab_size, "tie_word_embeddings": True, "initializer_range": 0.2}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**sizes))


def trainer_of(method, kind, folder, run=RUN, seed=0, callbacks=None, **changes):
    """Under "alone" it is the library's own trainer, with the batch of both ranks."""
    values = {"max_steps": 5, "learning_rate": 0.05, "adam_epsilon": 0.1, "max_grad_norm": 0.5, "warmup_steps": 1}
    values |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1, "bf16": False}
    values |= {"include_num_input_tokens_seen": "all", "save_steps": 2, "disable_tqdm": True, "weight_decay": 0.1}
    values |= {"dataloader_pin_memory": False} | LAUNCHES[kind]() | changes
    if method == "Trainer":
        parts = {"model": build_model(seed), "train_dataset": ROWS}
        parts["args"] = transformers.TrainingArguments(folder, **values)
    else:
        tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
        parts = {"model": build_model(seed, len(tokenizer)), "processing_class": tokenizer}
        records = PAIRS
        if method == "SFTTrainer":
            records = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in PAIRS]
            parts["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear")
        else:
            parts["ref_model"] = build_model(7, len(tokenizer))
        parts["train_dataset"] = datasets.Dataset.from_list(records)
        parts["args"] = getattr(trl, method.replace("Trainer", "Config"))(str(folder), pad_to_multiple_of=16, **values)
    if kind == "alone":
        return getattr(transformers if method == "Trainer" else trl, method)(callbacks=callbacks, **parts)
    return getattr(hivetrain, f"Collaborative{method}")(callbacks=callbacks, collaboration=run, **parts)


def train(pause, method, kind, folder, resumes, **changes):
    """Returns the logs. If it `resumes`, a second trainer with other weights goes on from the first's checkpoint."""
    (trainer := trainer_of(method, kind, folder, **changes)).train()
    if resumes:
        (trainer := trainer_of(method, kind, folder, seed=1, **changes)).train(str(folder / "checkpoint-2"))
    trainer.save_model(folder / "final")
    # Accelerate would quietly ignore a kind of parallelism that it thinks the hardware lacks.
    assert (trainer.is_fsdp_enabled, trainer.is_deepspeed_enabled) == ("fsdp" in kind, "zero" in kind)
    return trainer.state.log_history


def join(pause, kind, folder, addresses):
    """Returns the rows that this rank has computed."""
    trainer, seen = trainer_of("Trainer", kind, folder, RUN | {"initial_peers": addresses}, seed=1), []
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist()))
    trainer.train()
    trainer.save_model(folder / "final")
    return seen
