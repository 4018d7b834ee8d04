"""The founder's orders, among real peers."""

import time

import pytest
import torch

from hivetrain.coordinator.admin_client import ask_leader, visitor
from hivetrain.errors import ConfigError, NetworkError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.orders import Order, OrderAccepted, SubmitOrder
from tests.support.swarm import assert_identical, one_round, wait_until


def order(founder, leader=None, signer=None, **changes):
    """As `hivetrain set` does. Gives the first step under it."""
    manager = founder.manager
    election_status = (leader or founder).manager.run.order or Order(genesis=manager.manifest.genesis, serial=0)
    signed = (signer or founder).manager.peer.node.identity.sign(election_status.followed_by(changes, time.time()))
    with visitor((leader or founder).opt.addresses) as peer:
        peer.find_run(enters=False)
        return ask_leader(peer, SubmitOrder(order=signed), OrderAccepted).first_step


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def test_every_peer_takes_an_order_at_one_step_and_a_joiner_follows_it(swarm, every_strategy):
    founder, member = swarm.add(max_steps=6, target_batch_size=16, max_staleness=0), swarm.add()
    one_round([founder, member])
    first = order(founder, learning_rate=0.004, target_batch_size=48, max_steps=9)
    swarm.train(until=lambda trainer: trainer.opt.global_step >= 7)
    for trainer in swarm.trainers:
        trainer.catch_up(founder.manager.log.head.step)
    joiner = swarm.add()
    swarm.train()

    assert_identical(swarm.trainers)
    commits = founder.commits()
    assert (first, joiner.opt.global_step) == (2, 9)
    assert [commit.step for commit in commits if commit.orders] == [2]
    assert commits[0].samples == 16 and all(commit.samples >= 48 for commit in commits[1:])
    # Local steps come before the commit that averages them.
    earlier = 1 if every_strategy == "gradients" else 2
    assert [commit.learning_rate for commit in commits] == pytest.approx([0.001] * earlier + [0.004] * (9 - earlier))


def test_the_ordered_rate_is_the_one_stepped_with_and_is_not_scaled_again_by_the_next_leader(swarm):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    founder = swarm.add(optimizer=sgd, scheduler=halving, target_batch_size=8, compression="none")
    member = swarm.add(optimizer=sgd, scheduler=halving)
    one_round([founder], [member])
    order(founder, learning_rate=0.4)
    weights = next(member.model.parameters())
    before = weights.detach().clone()
    member.backward()
    gradient = weights.grad.clone()
    member.opt.step()
    member.catch_up(2)
    torch.testing.assert_close(before - weights, 0.2 * gradient, atol=1e-8, rtol=1e-3)

    wait_until(lambda: founder.standbys)
    founder.opt.close()
    wait_until(lambda: member.leads)
    assert one_round([member]).learning_rate == pytest.approx(0.1)


@pytest.mark.parametrize("ending", [{}, {"target_batch_size": None, "window_seconds": 0.1}], ids=["target", "window"])
def test_a_pause_stops_the_computing_and_outlasts_the_leader(swarm, ending):
    founder, member = swarm.add(**ending), swarm.add()
    training = swarm.start(member.train)
    wait_until(lambda: member.opt.global_step >= 2 and founder.standbys)
    resting_step = order(founder, paused=True) - 1
    wait_until(lambda: member.opt.global_step == resting_step and member.manager.overview().phase == "paused")
    founder.catch_up(resting_step)
    founder.opt.close()
    wait_until(lambda: member.leads)
    position = member.opt.position

    assert order(founder, leader=member, max_steps=resting_step + 2) == resting_step + 1
    assert (member.opt.position, member.manager.overview().phase) == (position, "paused")
    assert "paused" in member.opt._repr_html_()
    order(founder, leader=member, paused=False)
    training.result()
    after = member.commits()[-2]
    assert (after.step, len(after.orders)) == (resting_step + 1, 3) and after.times.idle > 0


def test_a_window_can_be_given_to_a_run_that_cannot_fill_its_target(swarm):
    founder = swarm.add(target_batch_size=10**9, max_steps=2)
    training = swarm.start(founder.train)
    order(founder, window_seconds=0.05)
    training.result()
    assert founder.opt.global_step == 2


def test_only_the_founders_key_steers_and_not_into_the_past(swarm):
    founder, member = swarm.add(target_batch_size=8), swarm.add()
    one_round([founder], [member])
    with pytest.raises(NetworkError):
        order(founder, signer=member, paused=True)
    with pytest.raises(ConfigError, match="give a later --max_steps"):
        order(founder, max_steps=1)
    assert founder.manager.run.order is None and not one_round([member], [founder]).orders


def test_an_order_that_comes_late_changes_only_what_it_names_and_ends_everyone_at_one_step(swarm):
    founder = swarm.add(strategy="slices", target_batch_size=8)
    member, manager = swarm.add(), founder.manager
    unaware = Order(genesis=manager.manifest.genesis, serial=0).followed_by({"max_steps": 1}, time.time() + 60)
    order(founder, learning_rate=0.004)
    for _ in range(3):
        one_round([founder])
    late = AccessEntries(orders=(manager.peer.node.identity.sign(unaware),))
    manager.peer.runtime.loop.call_soon_threadsafe(manager.peer.access.update_access_list, late)
    wait_until(lambda: member.manager.run.last_step == 4)
    swarm.train()

    assert_identical(swarm.trainers)
    last = member.opt.last_commit
    assert (last.step, last.dense, last.order_count, last.learning_rate) == (4, True, 2, pytest.approx(0.004))


def test_the_end_cannot_be_moved_past_a_callers_own_schedule(swarm):
    founder = swarm.add(scheduler=lambda inner: torch.optim.lr_scheduler.OneCycleLR(inner, 0.01, 5), max_steps=3)
    with pytest.raises(ConfigError, match="scheduler is spent before step 6"):
        order(founder, max_steps=6)
    assert order(founder, max_steps=5) == 1
