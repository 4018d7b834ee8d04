"""Sample generations, from the evaluator to the run's folder, the terminal and the dashboard."""

import csv
import functools
import json
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from hivetrain.config.loggers import LoggerSettings
from hivetrain.coordinator.evaluator import Evaluation, Evaluator
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.generations_file import GenerationsFile
from hivetrain.coordinator.reporter import Reporter
from hivetrain.loggers import Generations
from tests.coordinator import generating
from tests.coordinator.generating import HOSTILE, SHOWN
from tests.coordinator.test_metrics_file import logged
from tests.dashboard.test_coordinators import ANY_PORT, client_of, say
from tests.support.checkpoints import full_disk
from tests.support.swarm import wait_until
from tests.test_baseline import baseline

FLAGS = ["--eval_samples=8", "--save_checkpoint_step_interval=4", "--keep_checkpoints=1000", "--csv"]


@pytest.fixture
def organiser(organiser):
    organiser.command = functools.partial(organiser.command, generating.__file__)
    return organiser


def lines_in(folder):
    return [json.loads(line) for line in (folder / "generations.jsonl").read_text().splitlines()]


def steps_in(folder):
    return [line["step"] for line in lines_in(folder)]


def test_they_are_of_their_own_step_through_a_rollback_and_a_kill(organiser):
    flags = [*FLAGS, ANY_PORT, "--max_steps=100000"]
    coordinator = organiser.coordinator(*flags)
    page = client_of(coordinator)
    assert page.get("generations") == {"step": None, "generations": []}
    organiser.trainer("bee")
    wait_until(lambda: (page.get("generations")["step"] or 0) > 4)
    say(organiser, "set", "--pause")
    say(organiser, "rollback", "--step=4")
    wait_until(lambda: page.get("generations")["step"] == 4)
    shown, scores = page.get("generations"), organiser.metrics()[-1]
    assert shown["generations"][0] == {"prompt": SHOWN, "completion": SHOWN}
    assert float(shown["generations"][1]["completion"]) == pytest.approx(scores["eval_loss"])
    coordinator.kill()
    assert coordinator.expect(r'Generated, at step 4: "=1\+1 <img.* -> .*蜂"\n')[0].strip().isprintable()

    with (organiser.folder / "generations.jsonl").open("a") as file:
        file.write('{"step": 8, "gener')
    page = client_of(organiser.coordinator(*flags))
    assert page.get("generations") == shown
    perplexity = page.get("history")["held_out_scores"]["perplexity"]
    assert perplexity == {"step": [4], "value": [pytest.approx(scores["eval_perplexity"], rel=1e-5)]}
    (line,) = lines_in(organiser.folder)
    assert line["generations"][0] == {"prompt": HOSTILE, "completion": HOSTILE}


def test_a_baseline_reports_them_up_to_its_last_step(organiser):
    assert baseline(organiser, *FLAGS, "--max_steps=3").wait() == 0
    assert steps_in(organiser.folder / "baseline") == [3]
    with (organiser.folder / "baseline" / "generations.csv").open(newline="") as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["3", "3"]


def evaluator_of(generate):
    return closing(Evaluator(torch.nn.Linear(1, 1), lambda _: {"loss": -0.5}, generate, torch.device("cpu")))


def test_a_failure_to_generate_keeps_the_scores(caplog):
    with evaluator_of(lambda _: 1 / 0) as evaluator:
        evaluator.start(7)
        assert [evaluator.take(30), evaluator.take(30)] == [Evaluation(7, {"loss": -0.5}), Generations(7, [])]
    assert "Cannot generate at step 7 (ZeroDivisionError" in caplog.text


def test_the_scores_do_not_wait_for_generations_which_can_be_abandoned(caplog):
    def endless(model):
        has_begun.set()
        while True:
            model(torch.ones(1))

    has_begun = threading.Event()
    with evaluator_of(endless) as evaluator:
        evaluator.start(7)
        assert has_begun.wait(30) and evaluator.take() == Evaluation(7, {"loss": -0.5})
        assert evaluator.is_busy
        evaluator.abandon()
        assert not evaluator.is_busy and not caplog.text


def test_too_many_or_too_long_ones_are_cut():
    with evaluator_of(lambda _: [("Begin" + " " * 10**6 + "end?", "Yes")] * 100) as evaluator:
        evaluator.start(7)
        _, (_, pairs) = evaluator.take(30), evaluator.take(30)
    assert len(pairs) == 16 and len(pairs[0][0]) == 10_000 and pairs[0][0].split() == ["Begin", "…", "end?"]


def test_those_of_an_abandoned_history_go_although_the_run_has_passed_their_step(tmp_path):
    with Reporter(RunFolder(tmp_path, "run"), "run", "QmCoordinator", LoggerSettings()) as reporter:
        for step in (1, 2, 2, 3):
            reporter.report(logged(step), awaits_scores=True)
            reporter.report_scores(step, {"reward": 1.0})
            reporter.report_generations(Generations(step, [("a", "b")]))
        reporter.resume_at(4, trusted_step=1, from_log=logged)
        assert steps_in(tmp_path) == [1, 2, 3]
        reporter.resume_at(4, trusted_step=1, from_log=lambda step: replace(logged(step), loss=9.0))
        assert steps_in(tmp_path) == [1]


def test_damage_and_a_full_disk_cost_only_their_own_lines(tmp_path, caplog):
    (path := tmp_path / "generations.jsonl").write_bytes(b'\0\xff\n[]\n{"step": [], "generations": []}\n')
    file = GenerationsFile(path)
    with full_disk(path.stat().st_size + 10):
        file.append(Generations(1, [("a", "b")]))
    assert "Cannot write" in caplog.text
    file.append(kept := Generations(2, [("c", "d")]))
    file.append(Generations(3, [("e", "f")]))
    file.resume({1, 2})
    assert file.newest == kept
