"""Free-running loops under the leader's quotas, interrupts, and slow seals."""

import copy
import signal
import threading
import time

import pytest
import torch

from hivetrain.protocol import timing
from tests.support.swarm import STRATEGIES, adamw, build_model, loss_of, samples_of, wait_until, warnings_in
from tests.swarm.test_exactness import assert_same_weights, committed_batch

STEPS = 12


def sized_loop(trainer, seconds_a_sample):
    opt = trainer.opt
    while not opt.finished:
        size = opt.next_batch_size(16)
        loss_of(trainer.model, samples_of(opt.peer_id, opt.position, opt.position + size)).backward()
        # It stands for a machine's speed.
        time.sleep(size * seconds_a_sample)
        opt.step(batch_size=size)


@pytest.fixture
def patient(monkeypatch):
    """So that a stall of the test machine does not pass for a trainer that has stopped."""
    monkeypatch.setattr(timing, "QUOTA_GRACE_SECONDS", 60)


def test_unequal_loops_take_one_machines_steps_with_default_settings(swarm, patient, caplog):
    founder = swarm.add(build_model(0, 8), compression="none", target_batch_size=64, max_steps=STEPS, min_peers=3)
    reference = copy.deepcopy(founder.model)
    for seed in (1, 2):
        swarm.add(build_model(seed, 8))
    for trainer in swarm.trainers:
        trainer.manager.training.keep_to_quotas(16)
    speeds = zip(swarm.trainers, (0.002, 0.004, 0.02), strict=True)
    for loop in [swarm.start(sized_loop, trainer, seconds) for trainer, seconds in speeds]:
        loop.result()

    optimizer = adamw(reference)
    for commit in founder.commits():
        loss_of(reference, committed_batch(commit)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(founder.model, reference)
    assert [commit.samples for commit in founder.commits()[1:]] == [64] * (STEPS - 1)
    fast, medium, slow = (trainer.opt for trainer in swarm.trainers)
    assert fast.committed_samples > medium.committed_samples > slow.committed_samples > 16
    assert all(opt.committed_samples == opt.position for opt in (fast, medium, slow))
    assert warnings_in(caplog) == []


def test_a_loop_that_pauses_does_not_stop_the_run_and_is_given_work_when_it_returns(swarm):
    founder, joiner = swarm.add(build_model(0, 8), target_batch_size=32), swarm.add(build_model(1, 8))
    joiner.manager.training.keep_to_quotas(8)
    founder.train(until=lambda trainer: trainer.opt.global_step >= 3)
    assert joiner.opt.committed_samples == 0
    swarm.train(until=lambda _: joiner.opt.committed_samples >= 24)


@pytest.mark.parametrize("strategy", ["diloco", "sparse", "slices"])
def test_an_interrupt_inside_a_local_step_neither_tears_it_nor_drops_work(swarm, strategy):
    class Interrupted(torch.optim.SGD):
        """Is interrupted between two tensors of its third step."""

        steps = 0

        def step(self):
            self.steps += 1
            for index, parameter in enumerate(self.param_groups[0]["params"]):
                if (self.steps, index) == (3, 2):
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                parameter.data.sub_(parameter.grad, alpha=0.1)

    trainer = swarm.add(optimizer=lambda model: Interrupted(model.parameters()), **STRATEGIES[strategy])
    reference = copy.deepcopy(trainer.model)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for start in (0, 8, 16):
        loss_of(reference, samples_of(trainer.opt.peer_id, start, start + 8)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(trainer.model, reference)
    trainer.train(until=lambda _: trainer.opt.global_step)
    assert trainer.commits()[0].shares[0].positions == ((0, 48),)


@pytest.mark.parametrize("is_within_the_limit", [True, False])
def test_a_slow_seal_is_waited_for_within_the_runs_limit(swarm, monkeypatch, caplog, is_within_the_limit):
    # Every deadline for an upload now passes long before the seal ends.
    monkeypatch.setattr(timing, "GRACE_SECONDS", 1.0)
    monkeypatch.setattr(timing, "HEARTBEAT_SECONDS", 0.2)
    founder = swarm.add(build_model(0, 8), target_batch_size=16, averaging_timeout=60 if is_within_the_limit else 2)
    slow = swarm.add(build_model(1, 8))
    work, may_encode = slow.opt._replica.strategy.work, threading.Event()
    encode = work.encode
    work.encode = lambda *arguments: (may_encode.wait(5 if is_within_the_limit else 60), encode(*arguments))[1]
    swarm.callback(may_encode.set)

    founder.micro_batch()
    stepping = swarm.start(slow.micro_batch)
    founder.catch_up(1)
    may_encode.set()
    stepping.result()
    assert len(founder.opt.last_commit.shares) == 1 + is_within_the_limit
    if not is_within_the_limit:
        wait_until(lambda: "this peer was still encoding its work after 2 s" in caplog.text)
