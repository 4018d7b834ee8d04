"""The rows about tasks and data, which run the commands that users do."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.rows import Bench, Line
from benchmarks.trial import ROOT

# Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CORPUS_BYTES = (10**7, 10**9)
FINE_TUNING = ["--max_steps=12", "--target_batch_size=8", "--batch_size_per_step=2", "--eval_samples=32"]

LOOPBACK = "--host_maddrs=/ip4/127.0.0.1/tcp/0"
_READ_EVERY_SAMPLE = """
import pathlib, sys
from hivetrain.config.job import JobSettings
from hivetrain.tasks import load_task, prepare_job
settings = JobSettings(model={"model_type": "gpt2"}, data=sys.argv[1], sequence_length=1024)
task = load_task(*prepare_job(settings, pathlib.Path(sys.argv[2])))
for position in range(0, task.dataset.samples, 16):
    task.batch(range(position, position + 16))
"""


def config_flag(name: str) -> str:
    return f"--config={ROOT / 'configs' / name}.yaml"


def start_python(*words: object, **variables: str) -> subprocess.Popen[str]:
    environment = {**os.environ, "HIVETRAIN_LOG_LEVEL": "error", "PYTHONPATH": str(ROOT), **variables}
    return subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, env=environment)


def peak_bytes(process: subprocess.Popen[str]) -> int:
    """Waits for it."""
    with process:
        assert process.stdout is not None
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{process.args!r} failed")
    return usage.ru_maxrss * 1024


def run_demo(*flags: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        peak_bytes(start_python("-m", "hivetrain", "demo", f"--output_dir={folder}", *flags))
        (metrics,) = Path(folder).rglob("metrics.jsonl")
        return [json.loads(line) for line in metrics.read_text().splitlines()]


def images(bench: Bench) -> Iterator[Line]:
    if not FASHION_MNIST.is_dir():
        yield "Fashion-MNIST", f"skipped: there is no {FASHION_MNIST}", "", ""
        return
    for seed in range(2):
        flags = [config_flag("mnist"), f"--data={FASHION_MNIST}", f"--seed={seed}"]
        ours, alone = (run_demo(*flags, way)[-1]["eval_accuracy"] for way in ("--peers=3", "--baseline"))
        yield f"Fashion-MNIST, 3 peers, seed {seed}", f"{ours:.2%}", f"--baseline {alone:.2%}", ""


def fine_tuning(bench: Bench) -> Iterator[Line]:
    flags = [f"--data={bench.data}", "--peers=2", *FINE_TUNING]
    untrained = ["--baseline", "--max_steps=1", "--learning_rate=1e-30"]
    before = run_demo(config_flag("distilgpt2-lora"), *flags, *untrained)[-1]["eval_loss"]
    for name in ("distilgpt2", "distilgpt2-lora"):
        *_, usual, last = run_demo(config_flag(name), *flags)
        ours = f"held-out loss {last['eval_loss']:.3f}, {usual['bytes_sent'] / 1e6:.1f} MB a step"
        yield f"Fine-tuning: {name}", ours, f"before {before:.3f}", ""


def write_corpus(path: Path, text: str, size: int) -> None:
    """JSON Lines. The records are numbered, so that no two shards are the same."""
    paragraphs, number = text.split("\n\n"), 0
    with path.open("w") as file:
        while number % 1000 or file.tell() < size:
            file.write(json.dumps({"text": f"{number} {paragraphs[number % len(paragraphs)]}"}) + "\n")
            number += 1


def _corpus_peaks(bench: Bench, size: int, folder: Path) -> tuple[dict[str, int], float]:
    write_corpus(corpus := folder / "corpus.jsonl", Path(bench.data).read_text(), size)
    shards, started = folder / "shards", time.monotonic()
    peaks = {
        "prepare": peak_bytes(start_python("-m", "hivetrain", "prepare", "--data", corpus, "--output_dir", shards))
    }
    speed = size / (time.monotonic() - started)
    corpus.unlink()
    flags = [config_flag("tiny"), f"--data={shards}", "--max_steps=50", f"--output_dir={folder / 'run'}", LOOPBACK]
    coordinator = start_python("-m", "hivetrain", "coordinator", *flags)
    assert coordinator.stdout is not None
    joining = re.findall(r"--initial_peers \S+", coordinator.stdout.readline())[0].split()
    peaks["a trainer"] = peak_bytes(
        start_python("-m", "hivetrain", "trainer", *joining, "--output_dir", folder, LOOPBACK)
    )
    peaks["the coordinator"] = peak_bytes(coordinator)
    peaks["reading every sample"] = peak_bytes(start_python("-c", _READ_EVERY_SAMPLE, shards, folder / "reader"))
    return peaks, speed


def corpus_memory(bench: Bench) -> Iterator[Line]:
    measured = []
    for size in CORPUS_BYTES:
        with tempfile.TemporaryDirectory() as folder:
            measured.append(_corpus_peaks(bench, size, Path(folder)))
    (small, _), (large, speed) = measured
    for name in small:
        ours, against = f"{large[name] / 1e6:.0f} MB at 1 GB", f"{small[name] / 1e6:.0f} MB at 10 MB"
        yield f"Peak memory: {name}", ours, against, f"{large[name] / small[name]:.2f}x"
    yield "Preparing 1 GB as bytes", f"{speed / 1e6:.0f} MB/s", "", ""


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {row.__name__: row for row in (images, fine_tuning, corpus_memory)}
