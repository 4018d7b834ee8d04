import sys
from pathlib import Path

import pytest
import torch

from hivetrain.errors import ConfigError, MismatchError
from hivetrain.tasks import load_task, prepare_job
from tests.support.jobs import small_settings, small_task

CODE = """
import torch, hivetrain

class Lookup(hivetrain.Task):
    def build_model(self):
        return torch.nn.Linear(1, self.options["width"])

    def batch(self, seeds):
        numbers = self.data.read_text().split()
        return {"x": torch.tensor([[float(numbers[seed % len(numbers)])] for seed in seeds])}

    def loss(self, model, batch):
        return model(batch["x"]).square().mean(), 7

class Listed(Lookup):
    num_samples = 5

class Unfinished(hivetrain.Task):
    pass
"""


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(CODE)
    (tmp_path / "numbers.csv").write_text("1 2 3 4 5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield {"task_options": {"width": 3}, "data": "numbers.csv", "model": None}
    sys.modules.pop("theirs", None)


def test_it_gets_its_options_its_data_and_seeds_that_follow_the_samples(tmp_path, theirs):
    task = small_task(tmp_path / "run", task="theirs:Lookup", **theirs)
    model = task.build_model(True)
    assert model.out_features == 3 and task._task.data.suffix == ".csv"
    assert torch.equal(task.batch(range(9))[0]["x"][4:], task.batch(range(4, 9))[0]["x"])
    assert (task.loss(model, task.batch(range(2)))[1], task.evaluate(model, None)) == (7, {})


def test_a_run_cannot_make_a_volunteer_import_anything(tmp_path, theirs):
    job, files = prepare_job(small_settings(task="theirs:Lookup", **theirs), tmp_path / "run")
    del sys.modules["theirs"]
    with pytest.raises(MismatchError, match="trust it, pass --task theirs:Lookup"):
        load_task(job, files)
    with pytest.raises(ConfigError, match="no task 'theirs' is installed"):
        load_task(job | {"task": "theirs"}, files)
    assert "theirs" not in sys.modules


def test_an_installed_task_needs_no_flag(tmp_path, theirs, monkeypatch):
    (record := tmp_path / "theirs-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[hivetrain.tasks]\nlookup = theirs:Lookup\n")
    monkeypatch.syspath_prepend(tmp_path)
    task = load_task(*prepare_job(small_settings(task="lookup", **theirs), tmp_path / "run"))
    assert task.build_model(True).out_features == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nobodys:Task", "No module named 'nobodys'"),
        ("theirs:Nothing", "no attribute 'Nothing'"),
        ("theirs:torch", "not a subclass of hivetrain.Task"),
        ("theirs.py:Unfinished", "has no batch method"),
        ("causal", "did you mean causal_lm"),
    ],
)
def test_a_task_that_cannot_be_used_is_named(tmp_path, theirs, name, message):
    with pytest.raises(ConfigError, match=message):
        small_task(tmp_path / "run", task=name, **theirs)


def test_a_task_with_a_fixed_list_gets_each_number_once_an_epoch(tmp_path, theirs):
    task = small_task(tmp_path / "run", task="theirs:Listed", **theirs)
    assert task.dataset.samples == 5
    assert sorted(task.batch(range(10))[0]["x"].flatten().tolist()) == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


@pytest.mark.parametrize("options", ['{"old": 1, "new": 1}', "{}"])
def test_a_restart_with_an_option_added_or_removed_is_refused(organiser, options):
    flags, cwd = ["--task=own_task:Sums"], Path(__file__).parents[2] / "examples"
    (first := organiser.coordinator(*flags, '--task_options={"old": 1}', cwd=cwd)).process.terminate()
    first.wait()
    second = organiser.coordinator(*flags, f"--task_options={options}", cwd=cwd, wait=False)
    assert second.wait() == 2 and "task_options is" in second.output
