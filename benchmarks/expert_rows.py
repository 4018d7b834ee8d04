"""What a peer with few labels gains from an expert. It runs the commands that users do."""

import contextlib
import gzip
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import hivetrain
from benchmarks.rows import Bench, Line
from benchmarks.task_rows import FASHION_MNIST, LOOPBACK, peak_bytes, start_python
from benchmarks.trial import ROOT
from hivetrain.data.images import read_idx

LABELS, STEPS, SEEDS = 100, 600, (0, 1, 2)
_EXPERT = ["-m", "hivetrain", "expert", f"--config={ROOT / 'configs/experts/images.yaml'}", LOOPBACK, "--device=cpu"]


def _read(split: str) -> list[np.ndarray]:
    return [read_idx(FASHION_MNIST / f"{split}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]


def _only_the_labelled(folder: Path) -> Path:
    """The images that `labelled_samples` picks, as a data set with no others to distil on."""
    folder.mkdir()
    for split in ("train", "t10k"):
        for kind, array in zip(("images", "labels"), _read(split), strict=True):
            array = array[:: len(array) // LABELS]
            content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
            (folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(content))
    return folder


def _train(folder: Path, steps: int, *flags: str) -> float:
    """The test accuracy of its last checkpoint, opened here with no peer."""
    own = [f"--output_dir={folder}", f"--max_steps={steps}", f"--save_checkpoint_step_interval={steps}"]
    peak_bytes(start_python(*_EXPERT, *own, f"--data={FASHION_MNIST}", *flags))
    model = hivetrain.ImageClassifier.from_pretrained(folder / "checkpoints" / f"step-{steps}")
    images, labels = map(torch.tensor, _read("t10k"))
    return float((model(images).argmax(1) == labels).float().mean())


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[list[str]]:
    """Frozen, so that no learner changes it for the next. Gives the flags by which to learn from it."""
    flags = [f"--output_dir={folder}", "--serve_only", "--learn_from_callers=false", "--image_shape=28x28"]
    with start_python(*_EXPERT, *flags, "--max_steps=none", "--seed=99") as server:
        try:
            assert server.stdout is not None
            yield [f"--initial_peers={server.stdout.readline().split()[-1]}", "--min_experts=1"]
        finally:
            server.terminate()


def experts(bench: Bench) -> Iterator[Line]:
    if not FASHION_MNIST.is_dir():
        yield "Experts", f"skipped: there is no {FASHION_MNIST}", "", ""
        return
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)

        def learn(label: str, *flags: str) -> str:
            runs = (_train(root / f"{label}-{seed}", STEPS, f"--seed={seed}", *flags) for seed in SEEDS)
            return ", ".join(f"{accuracy:.1%}" for accuracy in runs)

        few, nothing_else = f"--labelled_samples={LABELS}", f"--data={_only_the_labelled(root / 'few')}"
        yield "The expert, with all labels", f"{_train(root / 'good', 2000, '--seed=99'):.1%}", "", ""
        alone = f"alone {learn('alone', few)}"
        with _serving(root / "good") as flags:
            yield f"{LABELS} labels, the expert", learn("taught", few, *flags), alone, ""
            yield "The same, with no unlabelled images", learn("bare", nothing_else, *flags), alone, ""
        with _serving(root / "untrained") as flags:
            yield f"{LABELS} labels, an untrained expert", learn("misled", few, *flags), alone, ""


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {"experts": experts}
