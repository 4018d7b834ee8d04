"""The benchmarks still run, at toy sizes. No speed is asserted."""

import subprocess
import sys

import pytest

from benchmarks import links
from benchmarks.crew import run_trial
from benchmarks.rows import Training
from tests.support.swarm import ROOT


def test_a_trials_figures_follow_from_its_peers_reports():
    reports = [
        {"steps": 4, "seconds": 10, "samples": 192, "computing": 9},
        {"steps": 4, "seconds": None, "samples": 64, "computing": 3},
    ]
    assert Training.of(reports) == Training(0.6, 0.4, 25.6, 64, 0.25)


@pytest.mark.skipif(bool(links.why_unavailable()), reason=str(links.why_unavailable()))
def test_peers_train_across_shaped_links():
    job = {"data": str(ROOT / "LICENSE"), "steps": 4, "batch_size": 2}
    reports = run_trial("benchmarks.ours:train", 2, [50, 50], job=job, warm_up=1, target_batch_size=4, lockstep=True)
    assert [(report["steps"], report["samples"]) for report in reports] == [(3, 6), (3, 6)]


def test_a_fault_trial_kills_a_leader_and_watches_the_survivors():
    (report,) = run_trial("benchmarks.faults:strike", 1, fault="kill", leader=True, times=1)
    assert [(record["identical"], record["resyncs"]) for record in report["records"]] == [(True, 0)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_gpu_benchmark_runs(device):
    command = [sys.executable, "-m", "benchmarks.cuda", "--millions=1", f"--device={device}"]
    assert "step() that ends one" in subprocess.check_output(command, cwd=ROOT, text=True)
