import sys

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
    assert torch.equal(task.batch("a", 0, 9)[0]["x"][4:], task.batch("a", 4, 5)[0]["x"])
    assert (task.loss(model, task.batch("a", 0, 2))[1], task.evaluate(model, None)) == (7, {})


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
