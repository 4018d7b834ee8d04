"""A small chat model, and records for it."""

import json
import re
import shutil

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from hivetrain.config.job import JobSettings
from hivetrain.data.examples import Example
from hivetrain.tasks import load_task, prepare_job

MARKED_TEMPLATE = (
    "{% if tools %}<turn>tools\n{{ tools | tojson }}<over>\n{% endif %}"
    "{% for turn in messages %}<turn>{{ turn.role + '\n' }}"
    "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ '<over>\n' }}{% endgeneration %}"
    "{% else %}{{ turn.content + '<over>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<turn>{{ 'assistant\n' }}{% endif %}"
)
TEMPLATE = re.sub(r"{% (end)?generation %}", "", MARKED_TEMPLATE)
WORDS = "user assistant system what is number say yes no bees dance"


def save_chat_model(folder, template=TEMPLATE, dtype=torch.float32, **config):
    """Its turns end with `<over>`, which is not its end token."""
    trained = ByteLevelBPETokenizer()
    special = ["<end>", "<turn>", "<over>"]
    trained.train_from_iterator([WORDS] * 2, vocab_size=300, special_tokens=special, show_progress=False)
    backend = Tokenizer.from_str(trained.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(initializer_range=0.1, **sizes | tokens | config))
    model.to(dtype).save_pretrained(folder)
    return folder


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def records_for(task, count=24):
    """Their lengths differ, and each prompt begins with its record's number."""
    records = []
    for number in range(count):
        prompt, answer = f"number {number}" + " bees" * (number % 3), "yes" + " dance" * (number % 7)
        question, chosen = turns(prompt, answer)
        records.append(
            {
                "sft": {"messages": turns(prompt, answer, *["say no", "no"] * (number % 2))},
                "dpo": {
                    "prompt": [question],
                    "chosen": [chosen],
                    "rejected": turns("", "no" + " is" * (number % 4))[1:],
                },
                "grpo": {"prompt": [question], "answer": str(number)},
            }[task]
        )
    return records


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat_task(folder, task, records=None, **changes):
    """Every record is trained on, since the held-out ones are in a file of their own."""
    if "model" not in changes:
        changes["model"] = save_chat_model(folder / "model")
    if "data" not in changes:
        changes["data"] = write_records(folder / "records.jsonl", records or records_for(task))
    if "eval_data" not in changes:
        changes["eval_data"] = shutil.copy(changes["data"], folder / f"held-out-{changes['data'].name}")
    own = {"rewards": "number", "max_completion_length": 8, "num_generations": 4} if task == "grpo" else {}
    model = changes["model"] if isinstance(changes["model"], dict) else str(changes["model"])
    settings = JobSettings.parse({"task": task, **own, **changes, "model": model})
    return load_task(*prepare_job(settings, folder / "files"), rewards=settings.rewards)


def example_at(task, index):
    return Example.unpack(task._corpus.sample(index)).cut_to(task.job.sequence_length)


def shown(task):
    """Each sample's text, with what counts in the loss between brackets."""
    texts = []
    for example in (example_at(task, index) for index in range(task.dataset.samples)):
        pieces = zip(example.tokens.tolist(), example.is_answer, strict=True)
        text = "".join(
            f"«{task.tokenizer.decode([t])}»" if counts else task.tokenizer.decode([t]) for t, counts in pieces
        )
        texts.append(text.replace("»«", ""))
    return sorted(texts)
