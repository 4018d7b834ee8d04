"""A real coordinator, and a real trainer that is timed until it starts its first micro-batch."""

import re
import subprocess
import sys
import tempfile
import time
from typing import Any

import benchmarks.job  # noqa: F401  (for its imports, which are not timed)
from benchmarks.trial import ROOT, Report, TrialPeer
from hivetrain.config.arguments import TrainerArguments
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.run import run_trainer


def measure(trial: TrialPeer, data: str) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        if trial.rank == 0:
            flags = [f"--config={ROOT / 'configs' / 'tiny.yaml'}", f"--data={data}", f"--output_dir={folder}"]
            flags += ["--max_steps=1", f"--host_maddrs={trial.host_maddrs[0]}", "--log_level=error"]
            command = [sys.executable, "-m", "hivetrain", "coordinator", *flags]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as coordinator:
                assert coordinator.stdout is not None
                trial.from_first(re.findall(r"--initial_peers (\S+)", coordinator.stdout.readline()))
            return {}
        settings = {"initial_peers": trial.from_first(), "host_maddrs": trial.host_maddrs, "output_dir": folder}
        run, times = Engine.run, []

        def timed_run(*arguments: Any) -> Any:
            times.append(time.monotonic())
            return run(*arguments)

        Engine.run = timed_run  # type: ignore[method-assign, assignment]
        started = time.monotonic()
        run_trainer(TrainerArguments.parse(settings))
        return {"seconds": times[0] - started}
