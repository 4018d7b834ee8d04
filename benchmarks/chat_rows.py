"""The rows about tuning a chat model, with TRL beside it. They read GSM8K from the folder of --data."""

import itertools
import json
import random
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.rows import Bench, Line
from benchmarks.task_rows import LOOPBACK, config_flag, peak_bytes, start_python
from hivetrain.dashboard.history import PHASES

SFT_STEPS, QLORA_STEPS, SPEED_STEPS, PREFERENCE_STEPS, GRPO_STEPS = 40, 12, 4, 30, 30
HELD_OUT_PROBLEMS, ASKED_PROBLEMS, LONGEST_ANSWER = 100, 16, 400

Record = dict[str, Any]


class Recipe:
    """A shipped config with its data, which either side can train."""

    def __init__(self, folder: Path, config: str, training: list[Record], held_out: list[Record], *flags: str) -> None:
        self._folder, self._numbers = folder, itertools.count()
        for name, records in (("train", training), ("test", held_out)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        self._flags = [config_flag(config), f"--data={folder}/train.jsonl", f"--eval_data={folder}/test.jsonl", *flags]

    def train(self, trainers: int, *flags: str) -> tuple[Path, list[Record], int]:
        """Return the last checkpoint, the metrics, and a trainer's peak memory."""
        run, own = self._new_folder(), ["--eval_interval=0", f"--min_peers={trainers}", LOOPBACK]
        coordinator = start_python("-m", "hivetrain", "coordinator", *self._flags, *flags, *own, "--output_dir", run)
        assert coordinator.stdout is not None
        joining = [
            "-m",
            "hivetrain",
            "trainer",
            *re.findall(r"--initial_peers \S+", coordinator.stdout.readline())[0].split(),
        ]
        threads = {"OMP_NUM_THREADS": "1"} if trainers > 1 else {}
        started = [
            start_python(*joining, LOOPBACK, "--output_dir", self._new_folder(), **threads) for _ in range(trainers)
        ]
        peak, *_ = map(peak_bytes, [*started, coordinator])
        metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        return run / "checkpoints" / f"step-{metrics[-1]['step']}", metrics, peak

    def train_with_trl(self, *flags: str) -> tuple[Path, Record]:
        return (adapter := self._new_folder()), self._ask_trl(flags, trains=True, adapter=adapter)

    def score(self, **what: Path) -> Record:
        return self._ask_trl((), **what)

    def export(self, checkpoint: Path) -> Path:
        peak_bytes(start_python("-m", "hivetrain", "export", checkpoint, "--output_dir", folder := self._new_folder()))
        return folder

    def _ask_trl(self, flags: tuple[str, ...], **asked: Any) -> Record:
        question = json.dumps({"flags": [*self._flags, *flags], **asked}, default=str)
        process = start_python("-m", "benchmarks.trl_side", question, HF_HUB_DISABLE_TELEMETRY="1")
        return dict(json.loads(process.communicate()[0].splitlines()[-1]))

    def _new_folder(self) -> Path:
        return self._folder / str(next(self._numbers))


def _exchange(question: str, **answers: str) -> Record:
    turns = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
    return {"prompt": [{"role": "user", "content": question}], **turns}


def _gsm8k(bench: Bench) -> list[list[Record]]:
    files = [Path(bench.data).with_name(f"gsm8k-{split}.jsonl") for split in ("train", "test")]
    problems = [map(json.loads, file.read_text().splitlines()) for file in files if file.exists()]
    return [[_exchange(each["question"], completion=each["answer"]) for each in split] for split in problems]


def _form(model: Path, problems: list[Record]) -> str:
    from transformers import pipeline

    chat = pipeline("text-generation", str(model))
    chat.tokenizer.padding_side = "left"  # type: ignore[union-attr]
    prompts = [each["prompt"] for each in problems[:ASKED_PROBLEMS]]
    options = {"max_new_tokens": LONGEST_ANSWER, "do_sample": False, "batch_size": ASKED_PROBLEMS}
    answers = [each[0]["generated_text"][-1]["content"] for each in chat(prompts, **options)]
    good = sum(bool(re.search(r"\n#### \S+\Z", each)) and each.count("####") == 1 for each in answers)
    return f"{good} of {len(answers)} answers stop after `#### N`"


def _sft(bench: Bench, precision: str, steps: int) -> Iterator[Line]:
    if len(splits := _gsm8k(bench)) < 2:
        yield "SFT", "skipped: put gsm8k-train.jsonl and gsm8k-test.jsonl beside --data", "", ""
        return
    with tempfile.TemporaryDirectory() as folder:
        # Each side sees every one of these records once, in an order of its own.
        own = f"--max_steps={steps}", f"--base_precision={precision}"
        recipe, name = (
            Recipe(Path(folder), "sft", splits[0][: 16 * steps], splits[1][:HELD_OUT_PROBLEMS], *own),
            f"SFT, {precision}",
        )
        checkpoint = recipe.train(2)[0]
        ours, theirs = (recipe.score(adapter=each)["eval_loss"] for each in (checkpoint, recipe.train_with_trl()[0]))
        against = f"TRL {theirs:.4f}; before {recipe.score()['eval_loss']:.4f}"
        yield f"{name}: held-out loss", f"{ours:.4f}", against, f"{ours / theirs - 1:+.2%}"
        exported = recipe.export(checkpoint)
        loss = recipe.score(model=exported)["eval_loss"]
        yield f"{name}: the export", f"loss {loss:.4f}; {_form(exported, splits[1])}", "", ""


def sft(bench: Bench) -> Iterator[Line]:
    return _sft(bench, "bf16", SFT_STEPS)


def qlora(bench: Bench) -> Iterator[Line]:
    return _sft(bench, "4bit", QLORA_STEPS)


def sft_speed(bench: Bench) -> Iterator[Line]:
    for precision in ("bf16", "4bit") if len(splits := _gsm8k(bench)) == 2 else ():
        with tempfile.TemporaryDirectory() as folder:
            own = f"--max_steps={SPEED_STEPS}", f"--base_precision={precision}"
            recipe = Recipe(Path(folder), "sft", splits[0][: 16 * SPEED_STEPS], splits[1], *own)
            _, (first, *later), peak = recipe.train(1)
            seconds = sum(line[phase] for line in later for phase in PHASES)
            ours = (later[-1]["tokens"] - first["tokens"]) / seconds
            theirs = recipe.train_with_trl()[1]
        figures = f"{ours:.0f} tokens/s, {peak / 1e9:.2f} GB"
        against = f"TRL {theirs['tokens_per_second']:.0f} tokens/s, {theirs['peak_bytes'] / 1e9:.2f} GB"
        yield f"SFT, {precision}: a lone trainer", figures, against, f"{ours / theirs['tokens_per_second']:.2f}x"


def _briefly(record: Record) -> Record:
    """The template's own system prompt would be most of the work."""
    return record | {"prompt": [{"role": "system", "content": "Add."}, *record["prompt"]]}


def _sums() -> list[tuple[str, int]]:
    sums = [(f"What is {a} + {b}?", a + b) for a in range(10, 50) for b in range(10, 50)]
    random.Random(0).shuffle(sums)
    return sums


def _compare(name: str, recipe: Recipe, score: str) -> Iterator[Line]:
    ours, theirs = (recipe.score(adapter=each)[score] for each in (recipe.train(2)[0], recipe.train_with_trl()[0]))
    yield name, f"{ours:.3f}", f"TRL {theirs:.3f}; before {recipe.score()[score]:.3f}", ""


def dpo(bench: Bench) -> Iterator[Line]:
    errors = random.Random(1)
    pairs = [
        _briefly(_exchange(question, chosen=f"{total}", rejected=f"{total + errors.choice((-10, -1, 1, 10))}"))
        for question, total in _sums()
    ]
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe(
            Path(folder), "dpo", pairs[: 16 * PREFERENCE_STEPS], pairs[-256:], f"--max_steps={PREFERENCE_STEPS}"
        )
        yield from _compare("DPO: held-out accuracy", recipe, "eval_rewards/accuracies")


def grpo(bench: Bench) -> Iterator[Line]:
    records = [_briefly(_exchange(question)) | {"answer": total} for question, total in _sums()]
    with tempfile.TemporaryDirectory() as folder:
        own = f"--max_steps={GRPO_STEPS}", "--max_completion_length=12", "--target_batch_size=4"
        recipe = Recipe(Path(folder), "grpo", records[: 4 * GRPO_STEPS], records[-256:], *own)
        yield from _compare("GRPO: held-out reward", recipe, "eval_reward")


def qlora_memory(bench: Bench) -> Iterator[Line]:
    from benchmarks.base_memory import LAYERS

    reports = {}
    for layers in (2, 4):
        output = start_python("-m", "benchmarks.base_memory", layers).communicate()[0]
        reports[layers] = report = {name: size / 1e9 for name, size in json.loads(output.splitlines()[-1]).items()}
        yield (
            f"QLoRA: {layers} layers of a 7B model",
            f"{report['measured']:.2f} GB",
            f"plan {report['planned']:.2f} GB",
            "",
        )
    whole = reports[4]["measured"] + (LAYERS - 4) * (reports[4]["measured"] - reports[2]["measured"]) / 2
    yield f"QLoRA: all {LAYERS}, extrapolated", f"{whole:.2f} GB", f"plan {reports[4]['planned_whole']:.2f} GB", ""


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row for row in (sft, qlora, sft_speed, qlora_memory, dpo, grpo)
}
