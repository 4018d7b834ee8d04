"""python -m tests.gpu_check [REPORT]: the cuda tests, a mixed run and the CUDA benchmark, with one report."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.simulated_cuda import is_simulated

ROOT = Path(__file__).parents[1]
NEEDED = ["torch", "transformers", "hivemind", "pydantic", "pytest", "pytest_timeout", "xdist"]
# The benchmark at a billion parameters needs this much of the card.
LARGE_BENCHMARK_BYTES = 30e9
REPORTED_LINES = 150


class Stage(NamedTuple):
    name: str
    # Together they stay under eight minutes.
    seconds: int
    words: list


def stages(free_bytes):
    sizes = ["1"] if is_simulated() else ["100", "1000"] if free_bytes > LARGE_BENCHMARK_BYTES else ["25"]
    workers = min(4, len(os.sched_getaffinity(0)))
    return [
        Stage("The cuda tests", 240, ["-m", "pytest", "--only_cuda", "-q", "--tb=short", f"--numprocesses={workers}"]),
        # So short a run differs by a few percent with the samples that it happens to draw.
        Stage("A mixed run", 140, ["-m", "benchmarks.mixed_run", "--max_steps=60", "--tolerance=0.05"]),
        Stage("The CUDA benchmark", 80, ["-m", "benchmarks.cuda", "--millions", *sizes]),
    ]


def run_stage(stage):
    """Returns its outcome, and its part of the report."""
    started, environment = time.monotonic(), {**os.environ, "PYTHONUNBUFFERED": "1", "HIVETRAIN_PORT_MAPPING": "false"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *stage.words]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
        try:
            outcome = "failed" if process.wait(stage.seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        lines = "".join(f"    {line}" for line in output.readlines()[-REPORTED_LINES:])
    heading = f"{stage.name}: {outcome}, after {time.monotonic() - started:.0f} s"
    print(heading, flush=True)
    return outcome, f"## {heading}\n\n    $ python {' '.join(stage.words)}\n{lines}\n"


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("gpu-report.md"))
    report = parser.parse_args().report
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f'error: {sys.executable} lacks {", ".join(missing)}; run pip install ".[gpu-check]"')
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: torch sees no CUDA device; see docs/volunteer.md for the build that your card needs")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in NEEDED[:3])
    card = "A simulated device, whose speed means nothing" if is_simulated() else torch.cuda.get_device_name()
    text = f"# GPU check\n\n{card}. Python {platform.python_version()}, {versions}, {os.cpu_count()} cores.\n\n"
    outcomes = []
    for stage in stages(torch.cuda.mem_get_info()[0]):
        outcome, section = run_stage(stage)
        outcomes.append(outcome)
        report.write_text(text := text + section)
    print(f"The report is in {report}")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
