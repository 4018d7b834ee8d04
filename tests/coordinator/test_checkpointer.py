import contextlib
from types import SimpleNamespace

import pytest

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.checkpointer import Checkpointer
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.saved_model import TaskModel
from hivetrain.errors import CheckpointError, ConfigError, MismatchError
from hivetrain.protocol.commit import Commit, Entry, Share
from hivetrain.storage.commit_log import CommitLog
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.schedules import Ends
from hivetrain.transport.libp2p.key_file import KeyFile
from tests.support.checkpoints import full_disk, names_in
from tests.support.jobs import SMALL_LLAMA


class Run(contextlib.ExitStack):
    """A coordinator's replica, log and checkpoints, with steps that are made up."""

    def __init__(self, root):
        super().__init__()
        self.root, self.folder = root, root / "checkpoints"
        self.identity = self.enter_context(contextlib.closing(KeyFile(root / "key"))).identity
        self.log, self.is_behind = None, False

    def start(self, **settings):
        run = {"run_id": "run", "target_batch_size": 8, "model": SMALL_LLAMA, "sequence_length": 16}
        arguments = CoordinatorArguments.parse(run | {"save_checkpoint_step_interval": 2} | settings)
        self.publisher = Publisher(arguments, self.folder)
        task = load_task(*prepare_job(arguments.job_settings(), self.root / "files"))
        saved = TaskModel(task, Ends, initial_weights=True)
        if newest := self.publisher.store.newest():
            saved.load(newest)
        self.replica = saved.replica
        self.log = self.log or self.enter_context(contextlib.closing(CommitLog(self.replica.head, {})))
        manifest = SimpleNamespace(genesis="ab" * 32, settings=arguments)
        self.checkpointer = Checkpointer(
            saved, self.publisher, arguments, self.log, manifest, set, lambda: self.is_behind
        )
        self.checkpointer.realign()
        self.publisher.start_publishing(rollbacks=0)

    def commit(self, loss, samples=8):
        head, peer = self.log.head, self.identity.peer_id
        share = Share(peer=peer, samples=samples, weight=1, loss=loss, positions=(), base_step=head.step)
        empty = {"parts": (), "statement_hashes": (), "touched": b"", "groups": (), "max_grad_norm": None}
        place = {"parent": head.hash, "step": head.step + 1, "round": 0, "part_values": 4096, "alive_peers": 1}
        commit = Commit(contributors=(peer,), shares=(share,), **place, **empty)
        self.log.append(Entry(commit, self.identity.sign(commit)))

    def step(self, loss=1.0, samples=8, disk=None):
        self.commit(loss, samples)
        for parameter in self.replica.trained:
            parameter.master.grad = parameter.master.detach().clone()
        self.replica.optimizer.step()
        self.replica.head = self.log.head
        with disk or contextlib.nullcontext():
            self.checkpointer.save_if_due()


@pytest.fixture
def run(tmp_path):
    with Run(tmp_path) as made:
        yield made


def test_training_outlasts_a_full_disk_and_the_next_checkpoint_covers_the_gap(run, caplog):
    run.start()
    run.step(9.0)
    run.step(9.0)
    for _ in range(3):
        run.step(4.0, disk=full_disk(2000))
    assert caplog.text.count("Training goes on") == 1

    run.step(2.0, samples=24)
    assert names_in(run.folder) == ["step-2", "step-6"]
    progress = run.publisher.store.newest().progress
    assert (progress.loss, progress.contributors) == (3.0, {run.identity.peer_id: 64})


def test_a_coordinator_that_stays_behind_still_saves_now_and_then(run, monkeypatch):
    now, save = [0], Publisher.save
    monkeypatch.setattr("hivetrain.coordinator.checkpointer.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Publisher, "save", lambda *call: (save(*call), now.append(now.pop() + 1)))
    run.start()
    run.is_behind = True
    for _ in range(7):
        run.step()
        now[0] += 4
    assert names_in(run.folder) == ["step-2", "step-7"]


def test_non_finite_weights_reach_no_destination(run, tmp_path):
    run.start(repo_path=tmp_path / "newest")
    run.replica.trained[0].master.data[0] = float("nan")
    run.step()
    run.step()
    with pytest.raises(CheckpointError, match="non-finite"):
        run.checkpointer.save()
    assert names_in(run.folder) == names_in(tmp_path / "newest") == []


def test_a_restart_mends_a_repo_path_that_is_behind(run, tmp_path):
    run.start()
    run.step()
    run.checkpointer.save()
    run.start(repo_path=tmp_path / "newest")
    assert names_in(tmp_path / "newest") == names_in(run.folder / "step-1")


def test_checkpoints_can_be_turned_off(run):
    run.start(store_checkpoints=False)
    run.step()
    run.step()
    run.checkpointer.save()
    assert not run.folder.exists()


def test_a_restart_with_another_optimizer_is_refused(run):
    run.start(optimizer="sgd")
    run.step()
    run.checkpointer.save()
    with pytest.raises(MismatchError, match="another optimizer"):
        run.start(optimizer="adamw")


def test_a_repo_path_among_the_checkpoints_is_refused(run):
    with pytest.raises(ConfigError, match="gets pruned"):
        run.start(repo_path=run.folder / "step-2")


def test_a_checkpoint_of_a_history_that_lost_is_set_aside_and_not_deleted(run):
    run.start()
    for _ in range(4):
        run.step()
    run.log.cut(3)
    run.commit(loss=2.0)
    run.checkpointer.realign()
    assert names_in(run.folder) == ["replaced-step-4", "step-2"]


@pytest.mark.parametrize("step", [0, 2])
def test_going_back_restores_the_weights_and_the_optimizer(run, step):
    def state():
        return run.replica.head, run.replica.fingerprint(bytes(32))

    run.start()
    states = [state()]
    for _ in range(5):
        run.step()
        states.append(state())
    with pytest.raises(ConfigError, match="no checkpoint of step 3; choose one of 0, 2, 4"):
        run.checkpointer.require_step(3)
    run.checkpointer.restore(step)
    assert state() == states[step]
    assert [each.progress.step for each in run.publisher.store.whole()] == ([2] if step else [])
