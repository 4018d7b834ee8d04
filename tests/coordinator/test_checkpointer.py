from types import SimpleNamespace

import pytest

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.checkpointer import Checkpointer
from hivetrain.coordinator.publisher import Publisher
from hivetrain.errors import CheckpointError, ConfigError, MismatchError
from hivetrain.protocol.commit import Head
from hivetrain.tasks import load_task, prepare_job
from tests.support.checkpoints import full_disk, names_in
from tests.support.jobs import SMALL_LLAMA


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


def start(folder, **settings):
    run = {"run_id": "run", "target_batch_size": 8, "model": SMALL_LLAMA, "sequence_length": 16}
    arguments = CoordinatorArguments.parse(run | {"save_checkpoint_step_interval": 2} | settings)
    task = load_task(*prepare_job(arguments.job_settings(), folder.with_name("files")))
    publisher = Publisher(arguments, folder)
    return Checkpointer(task, publisher, arguments), publisher.store


def step(checkpointer, loss, samples=8):
    replica = checkpointer.replica
    for parameter in replica.trained:
        parameter.master.grad = parameter.master.detach().clone()
    replica.optimizer.step()
    replica.head = Head(step=replica.step + 1, hash=bytes(32))
    shares = [SimpleNamespace(peer="QmPeer", samples=samples)]
    checkpointer.after_step(SimpleNamespace(loss=loss, samples=samples, shares=shares))


def test_training_outlasts_a_full_disk_and_the_next_checkpoint_covers_the_gap(folder, caplog):
    checkpointer, store = start(folder)
    step(checkpointer, 9.0)
    step(checkpointer, 9.0)
    with full_disk(2000):
        for _ in range(3):
            step(checkpointer, 4.0)
    assert caplog.text.count("Training goes on") == 1

    step(checkpointer, 2.0, samples=24)
    assert names_in(folder) == ["step-2", "step-6"]
    assert (store.newest().progress.loss, store.newest().progress.contributors) == (3.0, {"QmPeer": 64})


def test_non_finite_weights_reach_no_destination(folder, tmp_path):
    checkpointer, _ = start(folder, repo_path=tmp_path / "newest")
    checkpointer.replica.trained[0].master.data[0] = float("nan")
    step(checkpointer, 1.0)
    step(checkpointer, 1.0)
    with pytest.raises(CheckpointError, match="non-finite"):
        checkpointer.save()
    assert names_in(folder) == names_in(tmp_path / "newest") == []


def test_a_restart_mends_a_repo_path_that_is_behind(folder, tmp_path):
    checkpointer, store = start(folder)
    step(checkpointer, 1.0)
    checkpointer.save()
    restarted, _ = start(folder, repo_path=tmp_path / "newest")
    restarted.resume(participant=None)
    assert names_in(tmp_path / "newest") == names_in(store.newest().folder)


def test_checkpoints_can_be_turned_off(folder):
    checkpointer, _ = start(folder, store_checkpoints=False)
    step(checkpointer, 1.0)
    step(checkpointer, 1.0)
    checkpointer.save()
    assert not folder.exists()


def test_a_restart_with_another_optimizer_is_refused(folder):
    checkpointer, _ = start(folder, optimizer="sgd")
    step(checkpointer, 1.0)
    checkpointer.save()
    with pytest.raises(MismatchError, match="another optimizer"):
        start(folder, optimizer="adamw")


def test_a_repo_path_among_the_checkpoints_is_refused(folder):
    with pytest.raises(ConfigError, match="gets pruned"):
        start(folder, repo_path=folder / "step-2")
