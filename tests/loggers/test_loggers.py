import csv
import json
import threading
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from hivetrain.config.loggers import LoggerSettings
from hivetrain.loggers import Generations, Loggers, Source
from tests.coordinator.generating import HOSTILE, SHOWN
from tests.support.wandb_files import offline_runs


@pytest.fixture
def private_wandb(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    yield
    wandb.teardown()


def log(folder, *items, **settings):
    """One process's worth. A number among the rows is a step to rewind to."""
    folder.mkdir(exist_ok=True)
    with Loggers(LoggerSettings(**settings), Source("my-run", "QmCoordinator", folder)) as loggers:
        for item in items:
            {int: loggers.rewind, dict: loggers.log, Generations: loggers.log_generations}[type(item)](item)


def steps(numbers, loss):
    return [{"step": number, "loss": loss} for number in numbers]


def read_csv(folder, name="metrics.csv"):
    with (folder / name).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_wandb_gets_each_step_and_resumes_under_the_same_id(tmp_path, private_wandb):
    log(tmp_path / "before", {"step": 1, "loss": 2.5, "alive_peers": 3, "tokens": None}, wandb_project="project")
    log(tmp_path / "after", {"step": 2, "samples_per_second": 9.5, "eval_top_5": 0.5}, wandb_project="project")

    (before,), (after,) = offline_runs(tmp_path / "before"), offline_runs(tmp_path / "after")
    assert (before.project, before.name, before.id) == ("project", "my-run", after.id)
    assert before.rows + after.rows == [
        {"step": 1, "loss": 2.5, "alive peers": 3},
        {"step": 2, "performance": 9.5, "eval top_5": 0.5},
    ]


def test_wandb_learns_nothing_of_the_machine_and_the_users_own_run_goes_on(tmp_path, private_wandb):
    import wandb

    (tmp_path / "own").mkdir()
    own = wandb.init(project="own", dir=tmp_path / "own")
    log(tmp_path / "ours", {"step": 1, "loss": 2.5}, wandb_project="project")
    assert wandb.run is own
    own.log({"mine": 1})
    own.finish()
    (ours,), (theirs,) = offline_runs(tmp_path / "ours"), offline_runs(tmp_path / "own")
    assert (ours.host, ours.rows, theirs.rows) == ("hivetrain", [{"step": 1, "loss": 2.5}], [{"mine": 1}])
    assert not list((tmp_path / "ours").rglob("requirements.txt"))


def test_the_csv_gets_back_the_rows_that_a_kill_lost(tmp_path):
    log(tmp_path, *steps([1], 5.0), csv=True)
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "loss": 5.0, "eval_loss": 4.0}\n{"step": 2, "loss": 3.0}\n{"st'
    )
    log(tmp_path, 2, *steps([3], 1.0), csv=True)
    assert read_csv(tmp_path)[1:] == [["1", "5.0", "4.0"], ["2", "3.0", ""], ["3", "1.0", ""]]


def test_one_loggers_failure_is_one_warning_and_spares_the_others(tmp_path, caplog, private_wandb):
    (tmp_path / "tensorboard").write_text("a file where its folder belongs")
    log(tmp_path, *steps([1, 2], 3.0), wandb_project="a/name/that/wandb/refuses", tensorboard=True, csv=True)
    assert caplog.text.count("W&B logging stopped") == caplog.text.count("TensorBoard logging stopped") == 1
    assert read_csv(tmp_path) == [["step", "loss"], ["1", "3.0"], ["2", "3.0"]]


def test_a_logger_that_hangs_holds_up_nothing_but_the_exit(tmp_path, caplog, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("hivetrain.loggers.csv_sink.CsvSink.write", lambda *_: released.wait())
    monkeypatch.setattr("hivetrain.loggers.background.EXIT_SECONDS", 0.1)
    log(tmp_path, *steps(range(1000), 1.0), csv=True)
    released.set()
    assert "CSV did not finish" in caplog.text


def test_tensorboard_reads_the_history_that_the_run_kept(tmp_path):
    log(tmp_path, 0, *steps([1, 2, 3, 4], 5.0), {"step": 2, "eval_loss": 4.0, "nan": float("nan")}, tensorboard=True)
    log(tmp_path, 2, *steps([3], 1.0), tensorboard=True)

    events = EventAccumulator(str(tmp_path / "tensorboard" / "coordinator")).Reload()
    assert sorted(events.Tags()["scalars"]) == ["eval_loss", "loss"]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 5.0), (2, 5.0), (3, 1.0)]


def test_the_csv_has_a_line_a_step_through_late_scores_a_kill_and_a_rollback(tmp_path):
    log(tmp_path, *steps([1, 2, 3], 5.0), csv=True)
    log(tmp_path, {"step": 2, "eval_loss": 4.0, "=1+1": 2}, *steps([4], 5.0), csv=True)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("5,5")
    log(tmp_path, 2, *steps([3], 1.0), csv=True)
    assert read_csv(tmp_path) == [
        ["step", "loss", "eval_loss", "'=1+1"],
        ["1", "5.0", "", ""],
        ["2", "5.0", "4.0", "2"],
        ["3", "1.0", "", ""],
    ]


def generations(step):
    return Generations(step, [(HOSTILE, f"-{step}")])


def test_wandb_gets_generations_as_a_table(tmp_path, private_wandb):
    log(tmp_path, generations(4), wandb_project="project")
    assert [row["step"] for row in offline_runs(tmp_path)[0].rows] == [4]
    (path,) = tmp_path.glob("wandb/offline-run-*/files/media/table/generations*")
    assert json.loads(path.read_text()) == {"columns": ["step", "prompt", "completion"], "data": [[4, SHOWN, "-4"]]}


@pytest.mark.parametrize("enable_markdown", [True, False])
def test_tensorboard_shows_generations_as_text(tmp_path, enable_markdown):
    log(tmp_path, 0, generations(4), generations(8), 4, tensorboard=True)
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard" / "coordinator")).Reload()
    (event,) = events.Tensors("generations")
    assert (event.step, list(events.PluginTagToContent("text"))) == (4, ["generations"])
    markup = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown)
    table = ElementTree.fromstring(markup.replace("<br>", "\n"))
    assert [cell.text for cell in table.iter("td")] == [SHOWN, "-4"]


def test_the_csv_of_generations_has_no_formula_and_follows_a_kill_and_a_rollback(tmp_path):
    log(tmp_path, generations(4), generations(8), 4, generations(6), csv=True)
    with (tmp_path / "generations.csv").open("a") as file:
        file.write('7,"Half')
    log(tmp_path, 7, generations(9), csv=True)
    rows = [[str(step), "'" + SHOWN.replace("\n", " "), f"'-{step}"] for step in (4, 6, 9)]
    assert read_csv(tmp_path, "generations.csv") == [["step", "prompt", "completion"], *rows]


def test_a_csv_that_a_spreadsheet_has_saved_is_kept_aside(tmp_path):
    (tmp_path / "metrics.csv").write_text(saved := "step;loss\n1;5,0\n")
    log(tmp_path, *steps([2], 1.0), csv=True)
    assert (tmp_path / "metrics.csv.old").read_text() == saved
    assert read_csv(tmp_path) == [["step", "loss"], ["2", "1.0"]]
