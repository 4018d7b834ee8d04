"""A leader that keeps a folder comes back at the step that the run had reached."""

import copy
import shutil

import pytest
import torch

from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.errors import CheckpointError, MismatchError, NetworkError
from hivetrain.swarm import recovery
from hivetrain.swarm.participant import found_run
from hivetrain.swarm.peer import Peer
from hivetrain.swarm.replica import Replica
from tests.support.swarm import LOOPBACK, adamw, build_model, state_hash


class Leader:
    """A leader that does not train, with a checkpoint in memory."""

    def __init__(self, swarm, folder):
        self.swarm, self.folder, self.maddrs, self.saved = swarm, folder, LOOPBACK, None

    def start(self, **settings):
        peer_settings = PeerSettings(host_maddrs=self.maddrs, identity_path=self.folder / "key")
        self.peer = self.swarm.enter_context(Peer(peer_settings))
        self.maddrs, self.model = self.peer.listen_maddrs, build_model(99)
        optimizer = adamw(self.model)
        self.replica = Replica(optimizer, self.model, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        if self.saved:
            self.model.load_state_dict(self.saved[0])
            self.replica.load_training_state(copy.deepcopy(self.saved[1]))
        run = RunSettings(**{"run_id": "test", "target_batch_size": 8, **settings})
        self.run = found_run(self.peer, self.replica, run, state_dir=self.folder, trains=False)
        self.swarm.callback(self.run.close)

    def train_to(self, step, trainer):
        trainer.train(until=lambda trainer: trainer.opt.global_step == step)
        while self.replica.step < step:
            self.run.apply_next(1)
        assert state_hash(self.model, self.replica.optimizer) == state_hash(trainer.model, trainer.opt)
        assert self.run.commit_at(step).learning_rate == pytest.approx(1e-3 * 0.5 ** (step - 1))

    def stop(self):
        self.run.close()
        self.peer.close()


@pytest.fixture
def stopped_at_5(swarm, tmp_path):
    """With a checkpoint of step 2, and a trainer that is still waiting."""
    leader = Leader(swarm, tmp_path)
    leader.start()
    trainer = swarm.add(initial_peers=leader.peer.addresses, target_batch_size=None)
    leader.train_to(2, trainer)
    leader.saved = copy.deepcopy((leader.model.state_dict(), leader.replica.training_state()))
    leader.train_to(5, trainer)
    leader.stop()
    return leader, trainer


def tear(path):
    path.write_bytes(path.read_bytes()[:-20])


LOSSES = {
    "nothing": lambda folder: None,
    "the end of the last update": lambda folder: tear(folder / "updates" / "5.bin"),
    "all updates": lambda folder: shutil.rmtree(folder / "updates"),
    "the end of the log": lambda folder: tear(folder / "commits.log"),
    "the log": lambda folder: (folder / "commits.log").unlink(),
}


@pytest.mark.parametrize("lost", LOSSES)
def test_it_catches_up_whatever_it_lost(stopped_at_5, lost):
    leader, trainer = stopped_at_5
    LOSSES[lost](leader.folder)
    leader.start(max_steps=7)
    assert leader.replica.step == 5
    leader.train_to(7, trainer)
    assert trainer.opt.finished
    assert trainer.participant.resyncs == 0


def test_it_takes_a_snapshot_when_the_members_have_dropped_the_updates(stopped_at_5):
    leader, trainer = stopped_at_5
    shutil.rmtree(leader.folder / "updates")
    trainer.participant.context.inbox.history.clear()
    leader.start()
    assert leader.replica.step == 5
    leader.train_to(6, trainer)


def test_with_nobody_left_it_goes_back_to_its_checkpoint_and_a_returning_member_follows(stopped_at_5, monkeypatch):
    leader, trainer = stopped_at_5
    shutil.rmtree(leader.folder / "updates")
    monkeypatch.setattr(recovery, "MEMBER_WAIT_SECONDS", 0)
    trainer.participant.context.peer.answer_request = None
    leader.start()
    assert leader.replica.step == 2
    assert len(list(leader.folder.glob("commits.log.*.dropped"))) == 1
    leader.train_to(3, trainer)
    assert trainer.participant.resyncs == 1


def test_a_changed_run_or_a_newer_format_is_refused_and_nothing_is_lost(stopped_at_5):
    leader, _ = stopped_at_5
    stored = (leader.folder / "run.json").read_text()
    with pytest.raises(MismatchError, match="compression is 'none' here and 'int8' in the run"):
        leader.start(compression="none")
    leader.peer.close()
    assert (leader.folder / "run.json").read_text() == stored
    (leader.folder / "run.json").write_text(stored.replace('"version": 1', '"version": 2', 1))
    with pytest.raises(CheckpointError, match="format 2"):
        leader.start()


def test_a_member_waits_for_a_lost_leader_only_so_long(swarm, tmp_path):
    leader = Leader(swarm, tmp_path)
    leader.start()
    trainer = swarm.add(initial_peers=leader.peer.addresses, target_batch_size=None, leader_timeout=1)
    leader.stop()
    with pytest.raises(NetworkError, match="leader has not answered"):
        trainer.train()
