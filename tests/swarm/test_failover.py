"""The run outlives its leader."""

import contextlib

import pytest
import torch

from hivetrain.errors import NetworkError, SyncError
from hivetrain.protocol.messages import Committed
from hivetrain.transport.libp2p.key_file import KeyFile
from tests.support.durable_leader import Leader
from tests.support.faults import as_if_by_a_step
from tests.support.swarm import assert_identical, one_round, state_hash, wait_until

pytestmark = pytest.mark.usefixtures("every_strategy")


def at_step(step):
    return lambda trainer: trainer.opt.global_step >= step


def wait_for_standby_list(trainers, standbys):
    wait_until(lambda: all(len(trainer.standbys) == standbys for trainer in trainers))


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def test_each_leader_that_closes_hands_over_and_the_schedule_goes_on(swarm):
    trainers = [swarm.add(target_batch_size=8, scheduler=halving) for _ in range(3)]
    wait_for_standby_list(trainers, 2)
    last = trainers[-1]
    for turn, leader in enumerate(trainers):
        wait_until(lambda leader=leader: leader.leads)
        for _ in range(2):
            one_round([last], trainers[turn:])
        assert_identical(trainers[turn:])
        if leader is not last:
            leader.opt.close()
            # Under local steps it may have flushed.
            last.catch_up(leader.opt.global_step)
    commits = last.commits()
    assert [commit.term.number for commit in commits if not commit.flush] == [1, 1, 2, 2, 3, 3]
    assert [commit.learning_rate for commit in commits] == pytest.approx([1e-3 * 0.5**n for n in range(len(commits))])
    assert last.manager.resyncs == 0


def test_a_leader_killed_among_busy_members(swarm):
    founder, *others = swarm.add(max_steps=40), swarm.add(), swarm.add(), swarm.add(client_mode=True)
    wait_for_standby_list(swarm.trainers, 2)
    running = swarm.start(swarm.train, others)
    founder.train(until=at_step(5))
    founder.crash()
    running.result()
    assert_identical(others)
    assert others[0].commits()[-1].term.number == 2
    assert [trainer.manager.resyncs for trainer in others] == [0, 0, 0]
    # A peer that comes later needs only a survivor's address.
    assert_identical([others[0], swarm.add(initial_peers=others[1].opt.addresses)])


@pytest.mark.parametrize("client_mode", [False, True])
def test_a_step_that_only_one_survivor_applied_is_kept(swarm, client_mode):
    founder, standby, witness = swarm.add(target_batch_size=8), swarm.add(), swarm.add(client_mode=client_mode)
    wait_for_standby_list(swarm.trainers, 1 if client_mode else 2)
    following = standby.manager.member.control_stream
    handle = following.handle
    following.handle = lambda message: None if isinstance(message, Committed) else handle(message)
    first = one_round([founder], [witness])
    founder.crash()
    wait_until(lambda: standby.leads)
    standby.catch_up(1)
    assert standby.opt.last_commit == first
    assert one_round([witness], [standby]).step == 2
    assert_identical([standby, witness])
    assert witness.manager.resyncs == 0


def test_named_standbys_take_over_in_their_order_and_nobody_else_does(swarm, tmp_path):
    keys = [tmp_path / "first", tmp_path / "second"]
    named = []
    for key in keys:
        with contextlib.closing(KeyFile(key)) as file:
            named.append(file.identity.peer_id)
    founder, stranger = swarm.add(target_batch_size=8, standbys=named), swarm.add(leader_timeout=4)
    second, first = (swarm.add(identity_path=key) for key in reversed(keys))
    wait_for_standby_list(swarm.trainers, 2)
    for lost, heir in ((founder, first), (first, second)):
        lost.crash()
        one_round([stranger], [heir, second])
        assert [trainer.leads for trainer in (heir, stranger)] == [True, False]
    second.crash()
    with pytest.raises(NetworkError, match="no standby has taken over"):
        stranger.train()


def test_when_every_other_peer_is_in_client_mode_the_cause_is_named(swarm):
    founder, client = swarm.add(), swarm.add(client_mode=True)
    founder.opt.close()
    with pytest.raises(NetworkError, match="no other peer can be reached, as in client mode"):
        client.train()


def test_a_returning_founder_adopts_the_history_and_leads_again(swarm, tmp_path):
    founder = Leader(swarm, tmp_path)
    founder.start(standbys="all")
    trainer = swarm.add(initial_peers=founder.peer.addresses, target_batch_size=None, scheduler=halving)
    wait_for_standby_list([trainer], 1)
    founder.train_to(2, trainer)
    founder.stop()
    trainer.train(until=at_step(4))
    assert trainer.leads

    founder.start(standbys="all")
    while not founder.run.leads:
        founder.run.apply_next(0.1)
    founder.train_to(5, trainer)
    assert [commit.term.number for commit in trainer.commits()] == [1, 1, 2, 2, 3]
    assert trainer.manager.resyncs == 0


def test_a_leader_whose_own_weights_break_gets_the_runs_back(swarm, every_strategy):
    """With local steps it has a copy of the shared weights, and so need not step down and download them."""
    founder, member = swarm.add(target_batch_size=8), swarm.add()
    wait_for_standby_list(swarm.trainers, 1)
    one_round([founder], [member])
    founder.model[0].weight.data.fill_(float("nan"))
    as_if_by_a_step(founder)
    founder.micro_batch()
    downloads = int(every_strategy == "gradients")
    assert (founder.manager.resyncs, state_hash(founder.model, founder.opt)) == (downloads, member.states[1])
    assert one_round([founder], [member]).step == 2
    assert_identical(swarm.trainers)


def test_a_run_with_no_coordinator_that_diverges_says_so(swarm):
    def reckless(model):
        return torch.optim.SGD(model.parameters(), lr=1e30)

    swarm.add(optimizer=reckless, target_batch_size=8)
    swarm.add(optimizer=reckless)
    for running in [swarm.start(trainer.train) for trainer in swarm.trainers]:
        with pytest.raises((SyncError, NetworkError), match="not finite"):
            running.result()


def test_after_a_partition_the_history_with_more_samples_wins(internet, swarm, caplog):
    hosts = [internet.public_host() for _ in range(4)]
    trainers = [swarm.add_on(host, target_batch_size=8) for host in hosts]
    founders_side, far_side = trainers[:2], trainers[2:]
    wait_for_standby_list(trainers, 3)
    one_round(trainers[:1], trainers)

    internet.partition(hosts[:2], hosts[2:])
    lost = one_round(founders_side[:1], founders_side)
    kept = [one_round(far_side[:1], far_side) for _ in range(3)]
    assert lost.step == kept[0].step == 2

    internet.heal()
    wait_until(lambda: not any(trainer.manager.in_sync for trainer in founders_side), 60)
    for trainer in founders_side:
        trainer.opt.step()
        trainer.states.clear()
    assert_identical(trainers)
    assert one_round(founders_side[1:], trainers).step == 5
    assert [commit for commit in far_side[1].commits() if 2 <= commit.step <= 4] == kept
    assert [trainer.manager.resyncs for trainer in trainers] == [1, 1, 0, 0]
    assert caplog.text.count("not in the history that the run kept") == 2
    assert sum(trainer.leads for trainer in trainers) == 1


def test_a_member_whose_packets_are_dropped_is_passed_over_and_comes_back(internet, swarm):
    hosts = [internet.public_host() for _ in range(3)]
    founder, member, lost = (swarm.add_on(host, target_batch_size=8, standbys="none") for host in hosts)
    one_round([founder], swarm.trainers)
    internet.drop(hosts[2])
    one_round([founder], [member])
    wait_until(lambda: founder.manager.members == [member.opt.peer_id])
    assert one_round([member], [founder]).alive_peers == 2
    internet.heal()
    lost.catch_up(3)
    assert one_round([lost], swarm.trainers).alive_peers == 3
    assert_identical(swarm.trainers)


def test_a_leader_that_stops_calling_step_hands_over(swarm, backlog_of_two):
    idle, member = swarm.add(target_batch_size=8, max_steps=8), swarm.add()
    wait_for_standby_list(swarm.trainers, 1)
    backlog_of_two(idle)
    member.train()
    assert member.leads
    assert [commit.step for commit in member.commits()] == list(range(1, 9))
