"""Joining, the split of the work, and the end of a run."""

import shutil

import pytest
import torch
import torch_optimizer
from torch import nn

from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, MismatchError, NetworkError
from hivetrain.protocol.messages import Description
from hivetrain.protocol.run import Run
from hivetrain.replica.replica import Replica
from hivetrain.swarm.bootstrap import found_run
from hivetrain.swarm.peer.dht_metrics import PeerMetrics
from hivetrain.swarm.peer.peer import Peer
from tests.support.swarm import (
    LOOPBACK,
    WIDTH,
    adamw,
    assert_identical,
    build_model,
    deals_seen_by,
    state_hash,
    wait_until,
)


def open_peer(swarm, **settings):
    return swarm.enter_context(Peer(PeerSettings.parse({"host_maddrs": LOOPBACK, **settings})))


@pytest.mark.usefixtures("every_strategy")
def test_a_late_joiner_catches_up_while_the_run_goes_on(swarm):
    founder, member = swarm.add(max_steps=10_000), swarm.add()
    joined = []
    running = swarm.start(swarm.train, [founder, member], lambda _: joined and joined[0].opt.committed_samples > 100)
    wait_until(lambda: founder.opt.global_step > 5)
    joined.append(swarm.add(initial_peers=member.opt.addresses))
    assert joined[0].opt.global_step > 5
    joined[0].train(until=lambda trainer: trainer.opt.committed_samples > 100)
    running.result()
    shared = joined[0].states.keys() & founder.states.keys()
    assert shared
    assert all(joined[0].states[step] == founder.states[step] for step in shared)
    assert joined[0].manager.resyncs == 0


def test_buffers_travel_with_the_state(swarm):
    def build():
        return nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))

    founder = swarm.add(build(), target_batch_size=8)
    founder.micro_batch()
    assert torch.equal(swarm.add(build()).model[0].running_mean, founder.model[0].running_mean)
    assert founder.model[0].running_mean.any()


def frozen_bias(model):
    model[0].bias.requires_grad_(False)
    return adamw(model)


def lamb(clamp_value):
    return lambda model: torch_optimizer.Lamb(model.parameters(), clamp_value=clamp_value)


@pytest.mark.parametrize(
    ("founder", "joiner", "message"),
    [
        ({}, {"model": build_model(0, 64)}, r"parameter 0.weight has shape \[64, 256\] here and \[768, 256\]"),
        ({}, {"optimizer": lamb(10)}, "the optimizer is Lamb here and AdamW in the run"),
        ({"optimizer": lamb(10_000)}, {"optimizer": lamb(10)}, "clamp_value is 10 here and 10000"),
        ({}, {"optimizer": frozen_bias}, "0.bias is frozen here and trained in the run"),
        ({}, {"run_id": "other"}, "is 'test', not 'other'"),
    ],
)
def test_a_different_peer_is_refused_before_training(swarm, founder, joiner, message):
    swarm.add(**founder)
    with pytest.raises(MismatchError, match=message):
        swarm.add(**joiner)


def test_another_protocol_version_is_named(swarm, monkeypatch):
    swarm.add()
    monkeypatch.setattr(Run, "description", lambda self, *_: Description(version=1))
    with pytest.raises(MismatchError, match="the run speaks protocol 1 and this peer 3"):
        swarm.add()


def test_each_bad_address_has_its_own_message(swarm, unused_port):
    founder, other = swarm.add(), open_peer(swarm)
    dead = f"/ip4/127.0.0.1/tcp/{unused_port}/p2p/{other.peer_id}"
    with pytest.raises(NetworkError, match="nobody listens there"):
        swarm.add(initial_peers=[dead], join_timeout=1)
    with pytest.raises(NetworkError, match="another peer answers there"):
        swarm.add(initial_peers=[founder.opt.addresses[0].replace(founder.opt.peer_id, other.peer_id)])
    with pytest.raises(NetworkError, match="not in a run yet"):
        swarm.add(initial_peers=other.addresses, join_timeout=1)
    swarm.add(initial_peers=[dead, *founder.opt.addresses])
    assert_identical(swarm.trainers)


def test_a_joiner_follows_the_runs_settings_and_says_so(swarm, caplog):
    swarm.add(target_batch_size=8)
    joiner = swarm.add(target_batch_size=800, compression="none")
    joiner.micro_batch()
    assert joiner.opt.global_step == 1
    assert "The run's compression is 'int8', not 'none'" in caplog.text


def test_a_restarted_peer_goes_on_from_its_position(swarm, tmp_path):
    swarm.add(target_batch_size=8)
    first = swarm.add(identity_path=tmp_path / "key")
    first.train(until=lambda trainer: trainer.opt.global_step == 3)
    first.opt.close()
    again = swarm.add(identity_path=tmp_path / "key")
    assert (again.opt.peer_id, again.opt.position, again.opt.committed_samples) == (first.opt.peer_id, 24, 24)


def test_a_copied_key_is_refused(swarm, tmp_path):
    swarm.add()
    swarm.add(identity_path=tmp_path / "key")
    with pytest.raises(ConfigError, match="a running peer has the identity"):
        swarm.add(identity_path=tmp_path / "key")
    with pytest.raises(NetworkError, match="a copy of its identity file"):
        swarm.add(identity_path=shutil.copy(tmp_path / "key", tmp_path / "copy"))


def test_reduce_work_follows_bandwidth_and_skips_clients(swarm):
    trainers = [swarm.add(bandwidth=100, target_batch_size=8), swarm.add(bandwidth=250), swarm.add(bandwidth=90)]
    client = swarm.add(client_mode=True, bandwidth=1000)
    deal = deals_seen_by(client.manager)
    wait_until(lambda: len(trainers[0].manager.members) == 3)
    client.micro_batch()
    medium, fast, slow = (deal()[trainer.opt.peer_id] for trainer in trainers)
    assert fast > 2 * (medium + slow)
    assert fast + medium + slow == 6
    assert client.opt.addresses == []


@pytest.mark.parametrize("client_mode", [True, False])
def test_a_leader_that_does_not_train_reduces_only_if_nobody_else_can(swarm, client_mode):
    peer, model = open_peer(swarm), build_model(9)
    replica = Replica(adamw(model), model)
    leader = found_run(peer, replica, RunSettings(run_id="test", target_batch_size=32, max_steps=3), trains=False)
    swarm.callback(leader.close)
    deal = deals_seen_by(leader)
    for _ in range(2):
        swarm.add(initial_peers=peer.addresses, target_batch_size=None, client_mode=client_mode)
    swarm.train()
    while not leader.finished:
        leader.apply_next(1)
    assert deal()[peer.peer_id] == (deal().total() if client_mode else 0)
    assert state_hash(model, replica.optimizer) == state_hash(swarm.trainers[0].model, swarm.trainers[0].opt)


def test_no_step_commits_before_min_peers_have_joined_once(swarm):
    founder = swarm.add(min_peers=2, target_batch_size=8, max_steps=3)
    training = swarm.start(founder.train)
    wait_until(lambda: founder.manager._roles.leader_service._leader.member_table.waiting_samples(0, 0))
    assert founder.manager.inbox.awaited_step == 0
    second = swarm.add()
    wait_until(lambda: founder.opt.global_step)
    second.opt.close()
    training.result()
    assert founder.opt.finished


@pytest.mark.usefixtures("every_strategy")
def test_a_member_finishes_after_the_leader_has_closed(swarm):
    founder, laggard = swarm.add(target_batch_size=8, max_steps=4), swarm.add()
    founder.train()
    founder.opt.close()
    laggard.train()
    laggard.micro_batch()
    assert laggard.opt.global_step == 4
    assert_identical(swarm.trainers)


def test_members_hear_when_the_founder_closes_early(swarm):
    founder, member = swarm.add(target_batch_size=8, standbys="none"), swarm.add()
    founder.micro_batch()
    founder.opt.close()
    with pytest.raises(NetworkError, match="the leader closed the run at step 1"):
        member.train()
    assert_identical(swarm.trainers)


def test_files_are_served_by_hash_and_checked(swarm, tmp_path):
    founder = swarm.add().manager.peer
    (source := tmp_path / "text").write_bytes(bytes(range(256)) * 10_000)
    ref = founder.files.share(source)
    joiner = open_peer(swarm, initial_peers=founder.addresses)
    joiner.files.fetch(ref, tmp_path / "got" / "text")
    assert (tmp_path / "got" / "text").read_bytes() == source.read_bytes()
    source.write_bytes(bytes(ref.size))
    with pytest.raises(NetworkError, match="other bytes than the run names"):
        joiner.files.fetch(ref, tmp_path / "got" / "changed")
    assert [path.name for path in (tmp_path / "got").iterdir()] == ["text"]


def test_metrics_are_signed_by_the_peers_identity(swarm):
    founder = swarm.add().manager.peer
    dht_metrics = founder.open_metrics("test")
    member = swarm.add(client_mode=True).manager.peer
    metrics = PeerMetrics(step=3, samples_per_second=10, samples_accumulated=16, loss=4.5, mini_steps=2)
    member.open_metrics("test").publish(metrics)
    wait_until(lambda: dht_metrics.read() == {member.peer_id: metrics})
