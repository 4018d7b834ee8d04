"""The rows about tokenising, and about what masked models learn."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.rows import Bench, Line
from benchmarks.task_rows import config_flag, run_demo, start_python, write_corpus
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.text import TextTask

_TOKENIZER = "openai-community/gpt2"
_CORPUS_BYTES = 20_000_000
# Each prints its seconds, which leave out the imports. Both read JSON Lines and leave the tokens on the disk.
_OURS = """
import pathlib, sys, time
from hivetrain.config.data import DataSettings
from hivetrain.data.prepared import prepare_folder
from transformers import AutoTokenizer, GPT2Tokenizer
data, name, folder = sys.argv[1:]
AutoTokenizer.from_pretrained(name).save_pretrained(tokenizer := f"{folder}/tokenizer")
started = time.monotonic()
prepare_folder(DataSettings(data=data, tokenizer=tokenizer), pathlib.Path(folder, "shards"))
print(time.monotonic() - started)
"""
_DATASETS = """
import sys, time, datasets
from transformers import AutoTokenizer, GPT2Tokenizer
data, name, folder, processes = sys.argv[1:]
datasets.disable_progress_bars()
AutoTokenizer.from_pretrained(name).save_pretrained(folder + "/tokenizer")
started = time.monotonic()
tokenizer = AutoTokenizer.from_pretrained(folder + "/tokenizer")
datasets.Dataset.from_json(data, cache_dir=folder).map(
    lambda rows: tokenizer(rows["text"], return_attention_mask=False),
    batched=True, remove_columns="text", num_proc=int(processes) or None,
)
print(time.monotonic() - started)
"""
_SCORED_SAMPLES = 2000


def tokenising(bench: Bench) -> Iterator[Line]:
    def seconds(script: str, *more: object) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return float(start_python("-c", script, corpus, _TOKENIZER, folder, *more).communicate()[0])

    with tempfile.TemporaryDirectory() as root:
        write_corpus(corpus := Path(root, "corpus.jsonl"), Path(bench.data).read_text(), _CORPUS_BYTES)
        turns = [
            [seconds(_OURS), seconds(_DATASETS, 0), seconds(_DATASETS, os.cpu_count())] for _ in range(bench.repeats)
        ]
    ours, threads, processes = map(median, zip(*turns, strict=True))
    against = f"datasets.map {threads:.1f} s, or {processes:.1f} s with a process a core"
    yield "Tokenising 20 MB for GPT-2", f"{ours:.1f} s", against, f"{min(threads, processes) / ours:.2f}x as fast"


def _guesses(flags: list[str], folder: Path) -> tuple[float, float]:
    """The held-out accuracy of the best guess that ignores the context, and that of the commoner order."""
    task = load_task(*prepare_job(parse_arguments(CoordinatorArguments, flags).job_settings(), folder))
    assert isinstance(task, TextTask)
    batches = list(task.held_out_batches(_SCORED_SAMPLES))
    labels, shown = (torch.cat([each[key][each["labels"] >= 0] for each in batches]) for key in ("labels", "input_ids"))
    # It repeats a token that is not masked, and otherwise says the commonest.
    guessed = torch.where(shown == task.tokenizer.mask_token_id, labels.mode().values, shown)
    swapped = float(np.mean([order for each in batches for order in each["order"].tolist() if order >= 0]))
    return float((guessed == labels).float().mean()), max(swapped, 1 - swapped)


def albert(bench: Bench) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as root:
        flags = [config_flag("albert"), f"--data={bench.data}", "--seed=1"]
        flags += [f"--eval_samples={_SCORED_SAMPLES}", "--save_checkpoint_step_interval=100000"]
        guesses = _guesses(flags, Path(root, "files"))
        ours, alone = (run_demo(*flags, way)[-1] for way in ("--peers=2", "--baseline"))
    for name, key, guess in zip(
        ("masked tokens", "order"), ("eval_accuracy", "eval_order_accuracy"), guesses, strict=True
    ):
        yield f"ALBERT, 2 peers: {name}", f"{ours[key]:.1%}", f"--baseline {alone[key]:.1%}, guessing {guess:.1%}", ""
    change = f"{ours['eval_loss'] / alone['eval_loss'] - 1:+.1%}"
    yield "ALBERT, 2 peers: held-out loss", f"{ours['eval_loss']:.3f}", f"--baseline {alone['eval_loss']:.3f}", change


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {row.__name__: row for row in (tokenising, albert)}
