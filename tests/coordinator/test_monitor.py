"""`--monitor_only` against a real stock hivemind trainer."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import LOOPBACK, Command


class StockTrainer:
    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).parents[1] / "support" / "stock_trainer.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # it forks, and its children would outlive it
        )
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def read(self, label):
        return next(line.removeprefix(label).strip() for line in self._process.stdout if line.startswith(label))

    def step(self):
        print(file=self._process.stdin, flush=True)
        return json.loads(self.read("published"))


def test_reports_each_step_of_a_stock_run(tmp_path, warm):
    with StockTrainer() as trainer:
        flags = [f"--initial_peers={trainer.read('address')}", f"--output_dir={tmp_path}", LOOPBACK]
        flags += ["--experiment_prefix=stock", "--refresh_period=0.1", "--max_steps=3"]
        with Command("coordinator", "--monitor_only", *flags) as monitor:
            monitor.expect("No peer publishes metrics")
            published = []
            for step in (1, 2, 3):
                published.append(trainer.step())
                monitor.expect(f"step {step}, loss")
            assert monitor.wait() == 0
            assert not monitor.survivors()
        with warm("status", flags[0], "--run_id=stock") as status:
            assert status.wait() == 0 and "stock, a stock hivemind run: step 3, loss" in status.output

    assert [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [
        {
            "step": record["step"],
            "loss": pytest.approx(record["loss"] / record["mini_steps"]),
            "samples": record["samples_accumulated"],
            "alive_peers": 1,
            "bytes_sent": None,
            **dict.fromkeys(
                ["tokens", "epoch", "time", "update_bytes", "bytes_saved", "clipped_peers", "capped_peers"]
            ),
            **dict.fromkeys(f"{phase}_seconds" for phase in ("idle", "computing", "encoding", "exchanging")),
            "learning_rate": None,
            "samples_per_second": record["samples_per_second"],
        }
        for record in published
    ]
