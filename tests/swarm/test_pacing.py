"""Overlap, and peers on slow links."""

import copy
import threading

import pytest
import torch

from hivetrain.protocol.messages import Contribution
from tests.support.swarm import assert_identical, loss_of, samples_of, wait_until


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def assert_steps_follow_from_the_commits(reference, trainer):
    """Each share is one range of samples, computed on the weights of its base step."""
    past, optimizer = [copy.deepcopy(reference)], sgd(reference)
    for commit in trainer.commits():
        for share in commit.shares:
            (span,) = share.positions
            loss = loss_of(past[share.base_step], samples_of(share.peer, *span)) * share.samples / commit.samples
            gradients = torch.autograd.grad(loss, list(past[share.base_step].parameters()))
            for parameter, gradient in zip(reference.parameters(), gradients, strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        optimizer.step()
        optimizer.zero_grad()
        past.append(copy.deepcopy(reference))
    torch.testing.assert_close(list(trainer.model.parameters()), list(reference.parameters()), rtol=0, atol=2e-6)


def test_with_overlap_a_member_computes_during_the_exchange_until_the_next_round_is_full(swarm):
    founder = swarm.add(optimizer=sgd, overlap=True, compression="none", target_batch_size=16, max_steps=2)
    reference, joiner = copy.deepcopy(founder.model), swarm.add(optimizer=sgd)
    exchange_may_end = threading.Event()
    swarm.callback(exchange_may_end.set)
    joiner.manager.peer.runtime.reducer.submit(exchange_may_end.wait)
    inboxes = [trainer.manager.inbox for trainer in swarm.trainers]

    for trainer in swarm.trainers:
        trainer.micro_batch()
    wait_until(lambda: all(inbox.awaited_step == 1 for inbox in inboxes))
    founder.micro_batch()
    assert founder.opt.global_step == 0
    last = swarm.start(joiner.micro_batch)
    wait_until(lambda: all(inbox.held_for == 1 for inbox in inboxes))
    exchange_may_end.set()
    last.result()

    for trainer in swarm.trainers:
        trainer.catch_up(2)
    assert [[share.base_step for share in commit.shares] for commit in founder.commits()] == [[0, 0], [0, 0]]
    assert_identical(swarm.trainers)
    assert_steps_follow_from_the_commits(reference, founder)


def test_a_free_run_with_overlap_keeps_replicas_identical_and_staleness_bounded(swarm):
    founder, _, _ = swarm.add(overlap=True, min_peers=3, max_steps=25), swarm.add(), swarm.add(client_mode=True)
    swarm.train()
    assert_identical(swarm.trainers)
    lateness = {commit.step - 1 - share.base_step for commit in founder.commits() for share in commit.shares}
    assert 1 <= max(lateness) <= 2


@pytest.mark.parametrize("strategy", ["gradients", "diloco", "sparse"])
def test_a_peer_on_a_slow_link_is_found_and_its_async_uploads_are_committed(swarm, caplog, strategy):
    founder = swarm.add(optimizer=sgd, compression="none", target_batch_size=32, strategy=strategy)
    reference = copy.deepcopy(founder.model)
    fast = [founder, swarm.add(optimizer=sgd), swarm.add(optimizer=sgd)]
    slow = swarm.add(optimizer=sgd)
    reducer_streams, loop = slow.manager.allreduce._reducer_streams, slow.manager.peer.runtime.loop
    send, leader = reducer_streams.send, founder.manager._roles.leader_service._leader
    reducer_streams.send = lambda action: loop.call_later(
        1.0 if isinstance(action.message, Contribution) else 0, send, action
    )

    def one_round(working):
        step = founder.opt.global_step + 1
        for trainer in working:
            trainer.micro_batch()
        for trainer in swarm.trainers:
            trainer.catch_up(step)
        return founder.opt.last_commit

    while not leader.member_table.members[slow.opt.peer_id].as_contributor.failures:
        one_round(swarm.trainers)
    leader.member_table.members[slow.opt.peer_id].as_contributor.until += 1000
    leader.member_table.members[slow.opt.peer_id].as_reducer.until += 1000
    # This round invites it, and goes on without it.
    assert slow.opt.peer_id not in one_round([slow, founder, *fast]).contributors
    wait_until(lambda: leader._async_uploads.usable(0))
    commit = one_round(fast)
    assert [(share.peer, share.base_step) for share in commit.shares][-1] == (slow.opt.peer_id, commit.step - 2)
    assert not any(part.absent for part in commit.parts)
    assert "it sends its work ahead" in caplog.text
    assert_identical(swarm.trainers)
    if strategy == "sparse":
        assert not slow.opt._replica.strategy.work._unsettled
    elif strategy == "gradients":
        assert_steps_follow_from_the_commits(reference, founder)
