"""python -m benchmarks.mixed_run [FLAG ...]: three unequal trainers, one on CUDA, against `--baseline`.

It starts `coordinator.py` and `trainer.py` as users do, and compares the held-out losses of the last checkpoints.
The flags go to the coordinator and to the baseline, after those of configs/tiny.yaml.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.trial import ROOT
from hivetrain.checkpoints.header import open_checkpoint

_LOCAL = ["--host_maddrs=/ip4/127.0.0.1/tcp/0", "--port_mapping=false"]
# Each trainer's niceness, which slows the last on a machine with few cores, and its flags.
_TRAINERS = {
    "cuda": (0, ["--device=cuda"]),
    "cpu": (0, ["--device=cpu"]),
    "slow cpu": (10, ["--device=cpu", "--batch_size_per_step=2"]),
}


class _Commands(contextlib.ExitStack):
    """Each command has an output folder and a log. Leaving the block stops them all."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def start(self, name: str, script: str, *flags: str, niceness: int = 0) -> subprocess.Popen[str]:
        words = ["nice", f"-{niceness}", sys.executable, str(ROOT / script), f"--output_dir={self.folder / name}"]
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        process = subprocess.Popen([*words, *flags], stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        self._processes[name] = self.enter_context(process)
        self.callback(process.kill)
        return process

    def log_of(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def wait(self, name: str) -> None:
        self._processes[name].communicate()
        if self._processes[name].returncode:
            sys.exit(f"error: the {name} command failed:\n{self.log_of(name)}")


def _last_line(folder: Path) -> dict[str, float]:
    return dict(json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixed_run", description=__doc__)
    parser.add_argument("--tolerance", type=float, default=0.01, help="fail if the run's loss is this much higher")
    arguments, flags = parser.parse_known_args()
    flags = [f"--config={ROOT / 'configs' / 'tiny.yaml'}", *flags]
    with tempfile.TemporaryDirectory() as folder, _Commands(Path(folder)) as commands:
        commands.start("baseline", "trainer.py", *flags, "--baseline", "--device=cpu")
        run = commands.start("coordinator", "coordinator.py", *flags, *_LOCAL, "--min_peers=3", "--dashboard=false")
        assert run.stdout is not None
        if (join_line := next((line for line in run.stdout if "--initial_peers" in line), None)) is None:
            sys.exit(f"error: the coordinator did not start:\n{commands.log_of('coordinator')}")
        for name, (niceness, own) in _TRAINERS.items():
            address = f"--initial_peers={join_line.split()[-1]}"
            commands.start(name, "trainer.py", address, *_LOCAL, *own, niceness=niceness)
        for name in (*_TRAINERS, "coordinator", "baseline"):
            commands.wait(name)
        ours, alone = (_last_line(Path(folder) / name) for name in ("coordinator", "baseline/baseline"))
        progress = open_checkpoint(Path(folder) / "coordinator" / "checkpoints" / f"step-{ours['step']}").progress
        downloads = 0
        for name in _TRAINERS:
            log = commands.log_of(name)
            (peer,) = re.findall(r"Joined at step \d+ as (\w+)", log)
            downloads += (own_downloads := log.count("downloading the run's state again"))
            print(f"The {name} trainer: {progress.contributors.get(peer, 0):,} samples, {own_downloads} resyncs")
    excess = ours["eval_loss"] / alone["eval_loss"] - 1
    print(f"Held-out loss at step {ours['step']}: {ours['eval_loss']:.4f}, against {alone['eval_loss']:.4f} alone")
    print(f"The run is {excess:+.2%} from the baseline")
    sys.exit(excess > arguments.tolerance or downloads > 0)


if __name__ == "__main__":
    main()
