"""Rounds that end by time."""

import contextlib
import time

import pytest

from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.pacing import Pacer
from hivetrain.transport.runtime import ThreadRuntime
from tests.support.swarm import assert_identical, build_model, loss_of


def taking(seconds):
    def loss(model, inputs):
        # It stands for a machine's speed.
        time.sleep(seconds)
        return loss_of(model, inputs)

    return loss


@pytest.mark.parametrize("strategy", ["gradients", "sparse"])
def test_a_slow_peer_contributes_less_and_is_not_late(swarm, strategy):
    settings = {"window_seconds": 1.5, "target_batch_size": None, "min_peers": 2, "max_steps": 4, "strategy": strategy}
    fast = swarm.add(build_model(0, 8), loss=taking(0.05), **settings)
    slow = swarm.add(build_model(1, 8), loss=taking(0.6))
    swarm.train()
    assert_identical(swarm.trainers)
    # The first window began while they were joining.
    for commit in fast.commits()[2:]:
        shares = {share.peer: share for share in commit.shares}
        assert shares[slow.opt.peer_id].base_step == commit.step - 1
        assert shares[slow.opt.peer_id].samples < shares[fast.opt.peer_id].samples


def test_one_long_pause_does_not_make_a_peer_sit_out_whole_windows(monkeypatch, swarm):
    pacer = Pacer(inbox := Inbox(swarm.enter_context(contextlib.closing(ThreadRuntime())), 0, 0))
    inbox.set_window(30)
    for seconds, sits_out in ((0.2, False), (0.2, False), (40, False), (40, True)):
        monkeypatch.setattr(Pacer, "batch_seconds", seconds)
        pacer.finish_batch(8, pacer.batch_seconds)
        assert (pacer.seconds_to_sit_out() > 0) == sits_out


def test_samples_end_a_round_before_its_window_does(swarm):
    trainer = swarm.add(window_seconds=3600, target_batch_size=16, max_steps=2)
    trainer.train()
    assert [commit.samples for commit in trainer.commits()] == [16, 16]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_lone_peer_whose_micro_batch_outlasts_the_window_still_steps(swarm, overlap):
    settings = {"window_seconds": 0.05, "target_batch_size": 10**6, "max_steps": 3, "overlap": overlap}
    trainer = swarm.add(build_model(0, 8), loss=taking(0.2), **settings)
    trainer.train()
    assert len(trainer.commits()) == 3
