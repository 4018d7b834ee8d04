"""The benchmarks still run, at toy sizes. No speed is asserted."""

import json
import math
import subprocess
import sys

import pytest

from benchmarks import links, plot, strategy_rows
from benchmarks.rows import Training
from benchmarks.strangers import DEFENDED
from benchmarks.trial import run_trial
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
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


def test_one_machine_on_a_runs_samples_reaches_its_loss():
    job = {"data": str(ROOT / "LICENSE"), "steps": 6, "batch_size": 4, "warmup_steps": 1}
    work = {"warm_up": 0, "evaluate": True, "sized": True, "target_batch_size": 6, "compression": "none"}
    reports = run_trial("benchmarks.ours:train", 2, job=job, **work)
    (alone,) = run_trial("benchmarks.ours:replay", 1, jobs=[job], spans=[[report["spans"] for report in reports]])
    # A micro-batch may be late on a busy machine.
    assert reports[0]["loss"] == pytest.approx(alone["loss"], rel=0.05 if any(r["late"] for r in reports) else 1e-4)


def test_the_time_to_the_goal_lies_between_two_points():
    points = [{"seconds": 10, "loss": 2.6}, {"seconds": 20, "loss": 2.3}, {"seconds": 30, "loss": 2.1}]
    assert strategy_rows.seconds_to_goal(points) == pytest.approx(25)
    assert strategy_rows.seconds_to_goal(points[:2]) == math.inf


def test_the_figure_draws_every_stored_curve(tmp_path):
    curves = json.loads(strategy_rows.CURVES.read_text())
    plot.plot(curves, tmp_path / "figure.svg")
    for text in ((tmp_path / "figure.svg").read_text(), plot.FIGURE.read_text()):
        assert all(f">{name}<" in text for name in curves)


def test_a_fault_trial_kills_a_leader_and_watches_the_survivors():
    (report,) = run_trial("benchmarks.faults:strike", 1, fault="kill", leader=True, times=1)
    assert [(record["identical"], record["resyncs"]) for record in report["records"]] == [(True, 0)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_gpu_benchmark_runs(device):
    command = [sys.executable, "-m", "benchmarks.cuda", "--millions=1", f"--device={device}"]
    assert "step() that ends one" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_the_public_config_turns_on_every_defence_that_the_benchmark_then_uses():
    settings = parse_arguments(CoordinatorArguments, [f"--config={ROOT / 'configs' / 'public.yaml'}"]).run_settings()
    assert {name: getattr(settings, name) for name in DEFENDED} == DEFENDED | {"validators": ["coordinator"]}
    assert (settings.clipping, settings.reducers, settings.standbys) == ("centered", "trusted", ["none"])
