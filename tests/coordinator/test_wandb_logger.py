import pytest

from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.coordinator.wandb_logger import WandbLogger
from tests.support.wandb_files import offline_runs

FIRST = StepMetrics(1, 2.5, 64, 3, 1000, 0.001, None)
SECOND = StepMetrics(2, None, 48, 2, 900, 0.002, 123.5)


@pytest.fixture(autouse=True)
def private_wandb(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    yield
    wandb.teardown()


def test_logs_each_step_and_resumes_under_the_same_id(tmp_path):
    for folder, metrics in [("before", FIRST), ("after", SECOND)]:
        (tmp_path / folder).mkdir()
        logger = WandbLogger("project", "my-run", "QmCoordinator", tmp_path / folder)
        logger.log(metrics)
        logger.close()

    (before,), (after,) = offline_runs(tmp_path / "before"), offline_runs(tmp_path / "after")
    assert (before.project, before.name, before.id) == ("project", "my-run", after.id)
    assert before.rows + after.rows == [
        {"step": 1, "loss": 2.5, "samples": 64, "alive peers": 3, "bytes sent": 1000, "learning rate": 0.001},
        {"step": 2, "samples": 48, "alive peers": 2, "bytes sent": 900, "learning rate": 0.002, "performance": 123.5},
    ]


def test_a_failure_is_one_warning(tmp_path, caplog):
    logger = WandbLogger("a/name/that/wandb/refuses", "my-run", "QmCoordinator", tmp_path)
    logger.log(FIRST)
    logger.close()
    logger.log_scores(2, {})
    assert caplog.text.count("W&B logging stopped") == 1
