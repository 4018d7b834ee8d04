import subprocess
import sys
from pathlib import Path

import pytest

from hivetrain import __version__

ROOT = Path(__file__).parents[2]
TINY = str(ROOT / "configs/tiny.yaml")


def run(*words):
    """The status, output and error lines of `python WORDS`, which must not import torch."""
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *words], cwd=ROOT, capture_output=True, text=True, timeout=60
    )
    lines = result.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    assert "pydantic" in imported and "torch" not in imported
    return result.returncode, result.stdout, [line for line in lines if not line.startswith("import time:")]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["trainer.py", "--help"], "--initial_peers"),
        (["coordinator.py", "--help"], "--experiment_prefix"),
        (["coordinator.py", "--help_all"], "--adam_beta2"),
        (["-m", "hivetrain", "demo", "-h"], "--peers"),
        (["-m", "hivetrain", "--help"], "coordinator"),
        (["-m", "hivetrain", "--version"], __version__),
    ],
)
def test_help_needs_no_torch(words, expected):
    status, output, errors = run(*words)
    assert (status, errors) == (0, [])
    assert expected in output


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-m", "hivetrain"], "no command"),
        (["-m", "hivetrain", "train"], "did you mean trainer?"),
        (["-m", "hivetrain", "demo", "--peers", "0"], "greater than 0"),
        (["-m", "hivetrain", "demo", "--min_peers", "4"], "raise --peers"),
        (["trainer.py"], "--initial_peers is missing"),
        (["trainer.py", "--initial_peer", "x"], "did you mean --initial_peers?"),
        (["trainer.py", "--initial_peers", "127.0.0.1:1\x1b[2J"], "\\x1b"),
        (["coordinator.py"], "--config tiny"),
        (["coordinator.py", "--config", TINY, "--data", "missing.txt"], "missing.txt' does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_needs_no_torch(words, expected):
    status, output, (error,) = run(*words)
    assert (status, output) == (2, "")
    assert expected in error
