"""A leader that keeps a folder comes back at the step that the run had reached."""

import copy
import shutil

import pytest

from hivetrain.errors import CheckpointError, MismatchError, NetworkError
from hivetrain.protocol.messages import GetParts, GetSnapshot
from hivetrain.swarm.election import catch_up_to_lead
from tests.support.durable_leader import Leader

pytestmark = pytest.mark.usefixtures("every_strategy")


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
    assert trainer.manager.resyncs == 0


def test_it_takes_a_snapshot_when_the_members_have_dropped_the_updates(stopped_at_5):
    leader, trainer = stopped_at_5
    shutil.rmtree(leader.folder / "updates")
    trainer.manager.inbox.updates.history.clear()
    leader.start()
    assert leader.replica.step == 5
    leader.train_to(6, trainer)


def test_with_nobody_left_it_goes_back_to_its_checkpoint_and_a_returning_member_follows(stopped_at_5, monkeypatch):
    leader, trainer = stopped_at_5
    shutil.rmtree(leader.folder / "updates")
    monkeypatch.setattr(catch_up_to_lead, "MEMBER_WAIT_SECONDS", 0)
    for request in (GetParts, GetSnapshot):
        del trainer.manager.peer.requests[request]
    leader.start()
    assert leader.replica.step == 2
    assert len(list(leader.folder.glob("commits.log.*.dropped"))) == 1
    leader.train_to(3, trainer)
    assert trainer.manager.resyncs == 1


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
