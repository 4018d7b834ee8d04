"""No member can hold up, split or poison the rest."""

import os
import signal

import psutil
import pytest
import torch

from hivetrain.errors import NetworkError
from hivetrain.protocol.messages import Contribution
from hivetrain.swarm.allreduce.data_stream import DataStream
from hivetrain.swarm.buckets.bucket_io import OutgoingPart
from tests.support.swarm import assert_identical, build_model, loss_of, one_round, state_hash, wait_until

pytestmark = pytest.mark.usefixtures("every_strategy")


def assert_healthy(trainers, steps):
    assert_identical(trainers)
    assert trainers[0].opt.global_step == steps
    assert all(parameter.isfinite().all() for parameter in trainers[0].model.parameters())
    assert [trainer.manager.resyncs for trainer in trainers] == [0] * len(trainers)


def spawn(swarm, warm, fault, step):
    remote = swarm.enter_context(warm("remote_peer", swarm.trainers[0].opt.addresses[0], fault, step))
    remote.peer_id = remote.expect(r"(?m)^(Qm\w+)\n")[1]
    return remote


@pytest.mark.parametrize("fault", ["kill_contributor", "kill_reducer"])
def test_a_peer_killed_in_round_3_after_its_first_part(swarm, warm, fault, monkeypatch):
    # So that even a small update has several parts for each reducer.
    monkeypatch.setattr("hivetrain.protocol.partition._WORTH_SPLITTING", 8192)
    founder, _ = swarm.add(min_peers=3, target_batch_size=256, max_steps=10), swarm.add()
    remote = spawn(swarm, warm, fault, 3)
    its_processes = remote.process.children(recursive=True)
    swarm.train()

    assert remote.wait() == -signal.SIGKILL
    assert_healthy(swarm.trainers, 10)
    commits = founder.commits()
    struck = commits[int(remote.expect(r'"step": (\d+)')[1]) - 1]
    # It is in the parts that it had delivered, and the round was not started again.
    present = [struck.contributors.index(remote.peer_id) not in part.absent for part in struck.parts]
    assert any(present)
    assert not all(present)
    assert [commit.round - commits[0].round for commit in commits] == list(range(10))
    assert commits[-1].alive_peers == 2
    assert its_processes
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in its_processes))


def test_a_suspended_peer_is_passed_over_and_comes_back(swarm, warm):
    founder, _ = swarm.add(min_peers=3, target_batch_size=128, max_steps=25), swarm.add()
    remote = spawn(swarm, warm, "suspend", 2)
    swarm.train(until=lambda trainer: trainer.opt.last_commit and trainer.opt.last_commit.alive_peers == 2)
    dropped_at = founder.opt.global_step
    remote.process.send_signal(signal.SIGCONT)
    wait_until(lambda: remote.peer_id in founder.manager.members)
    swarm.train()

    assert remote.expect(r'"state": "(\w+)"')[1] == state_hash(founder.model, founder.opt)
    assert any(share.peer == remote.peer_id for commit in founder.commits()[dropped_at:] for share in commit.shares)
    assert_healthy(swarm.trainers, 25)


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e30])
def test_a_peer_that_yields_nan_contributes_nothing(swarm, poison, caplog):
    founder, _ = swarm.add(min_peers=3, max_steps=8), swarm.add()
    sick = swarm.add(loss=lambda model, inputs: loss_of(model, inputs) * poison)
    swarm.train()
    assert_healthy(swarm.trainers, 8)
    assert sick.opt.committed_samples == 0
    assert founder.commits()[-1].loss < 2
    assert "not finite" in caplog.text


def test_a_nan_loss_does_not_reach_the_metrics(swarm):
    trainer = swarm.add(target_batch_size=16)
    for loss in (float("nan"), 1.5):
        trainer.backward()
        trainer.opt.step(loss=loss)
    assert trainer.opt.last_commit.loss == 1.5


def garbage(payload):
    return memoryview(bytearray(b"\xff" * payload.nbytes))


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_nan_bytes_from_a_contributor_are_left_out(swarm, compression):
    swarm.add(target_batch_size=24, compression=compression)
    swarm.add()
    liar = swarm.add(client_mode=True)
    rounds = liar.manager.allreduce
    honest = rounds._encoded
    rounds._encoded = lambda number, part, payload, weight: honest(number, part, garbage(payload), weight)
    commit = one_round(swarm.trainers)
    assert liar.opt.peer_id in commit.contributors
    assert {share.peer for share in commit.shares} == {trainer.opt.peer_id for trainer in swarm.trainers[:2]}
    assert_healthy(swarm.trainers, 1)


def tamper_with_means(monkeypatch, reducer, change):
    """`change(receiver, payload)` gives what is sent instead, or None for nothing."""
    honest = DataStream.send

    def send(channel, message, outgoing=None):
        if channel._bucket_io is not reducer.manager._bucket_io or outgoing is None or not outgoing.is_mean:
            honest(channel, message, outgoing)
        elif (payload := change(channel.stream.peer, outgoing.payload)) is not None:
            honest(channel, message, OutgoingPart(payload))

    monkeypatch.setattr(DataStream, "send", send)


def test_nan_bytes_from_a_reducer_have_its_parts_dealt_again(swarm, monkeypatch):
    swarm.add(target_batch_size=24)
    swarm.add()
    tamper_with_means(monkeypatch, swarm.add(), lambda receiver, payload: garbage(payload))
    assert one_round(swarm.trainers).samples == 24
    assert_healthy(swarm.trainers, 1)


@pytest.mark.parametrize("treatment", ["other bytes", "nothing"])
def test_a_member_that_a_reducer_cheats_fetches_the_committed_bytes(swarm, monkeypatch, treatment):
    _, victim = swarm.add(target_batch_size=24), swarm.add()

    def cheat(receiver, payload):
        if receiver != victim.opt.peer_id:
            return payload
        return garbage(payload) if treatment == "other bytes" else None

    tamper_with_means(monkeypatch, swarm.add(), cheat)
    one_round(swarm.trainers)
    assert_healthy(swarm.trainers, 1)


def test_a_contributor_that_never_sends_is_cut_off_and_backed_off(swarm, caplog):
    honest = [swarm.add(target_batch_size=24, averaging_timeout=1), swarm.add()]
    idler = swarm.add(client_mode=True)
    reducer_streams = idler.manager.allreduce._reducer_streams
    send = reducer_streams.send
    reducer_streams.send = lambda action: None if isinstance(action.message, Contribution) else send(action)
    assert one_round(swarm.trainers).samples == 16
    idler.micro_batch()
    assert idler.opt.peer_id not in one_round([*honest, honest[0]], [idler]).contributors
    assert "did not reach every reducer in time" in caplog.text
    assert_healthy(swarm.trainers, 2)


def test_a_reducer_that_never_answers_has_its_parts_dealt_again(swarm):
    swarm.add(target_batch_size=24, averaging_timeout=1)
    swarm.add()
    swarm.add().manager.allreduce.reducer_service._start = lambda jobs: None
    assert one_round(swarm.trainers).samples == 24
    assert_healthy(swarm.trainers, 1)


def test_a_reducer_at_an_address_that_nobody_can_dial(swarm, unused_port, caplog):
    swarm.add(target_batch_size=24)
    swarm.add(announce_maddrs=[f"/ip4/127.0.0.1/tcp/{unused_port}"])
    swarm.add(client_mode=True)
    assert one_round(swarm.trainers).samples == 24
    assert_healthy(swarm.trainers, 1)


def test_a_round_that_nobody_delivers_to_is_no_step(swarm):
    founder, leaver = swarm.add(target_batch_size=16), swarm.add(client_mode=True)
    rounds = leaver.manager.allreduce
    rounds._encoded = lambda *part: None
    before = state_hash(founder.model, founder.opt)
    blocked = swarm.start(leaver.train)
    wait_until(lambda: founder.manager.inbox.awaited_step == 1)
    leaver.opt.close()
    wait_until(lambda: founder.manager.inbox.awaited_step == 0)
    assert "has left the run" in str(blocked.exception())
    assert (founder.commits(), state_hash(founder.model, founder.opt)) == ([], before)
    assert one_round([founder, founder]).samples == 16


def test_a_member_whose_control_stream_breaks_carries_on_without_a_download(swarm):
    founder, member = swarm.add(target_batch_size=16), swarm.add()
    one_round(swarm.trainers)
    link = member.manager.link
    broken = link.stream
    member.manager.peer.runtime.loop.call_soon_threadsafe(broken.close)
    one_round([founder, founder], [member])
    wait_until(lambda: link.stream not in (None, broken) and founder.manager.members)
    assert len(one_round(swarm.trainers).shares) == 2
    assert_healthy(swarm.trainers, 3)


def test_a_member_that_stops_stepping_resyncs_rather_than_hoards(swarm, backlog_of_two):
    founder, idle = swarm.add(target_batch_size=8, max_steps=12), swarm.add()
    inbox = idle.manager.inbox
    backlog_of_two(idle)
    founder.train(until=lambda trainer: trainer.opt.global_step == 8)
    wait_until(lambda: inbox.sync.reason)
    assert not inbox.updates.pending
    idle.train()
    founder.catch_up(12)
    assert idle.manager.resyncs == 1
    assert_identical(swarm.trainers)


def test_a_micro_batch_that_outlasts_rounds_is_explained(swarm, caplog):
    founder, slow = swarm.add(target_batch_size=8), swarm.add()
    # The first few may be a warm-up.
    for step in (3, 6, 9):
        assert "Dropped" not in caplog.text
        slow.backward()
        founder.train(until=lambda trainer, step=step: trainer.opt.global_step == step)
        wait_until(lambda step=step: slow.manager.inbox.awaited_step == step)
        slow.opt.step()
    assert "in which the run made 3 steps" in caplog.text
    assert_identical(swarm.trainers)


def test_a_killed_daemon_is_an_error_and_not_a_hang(swarm):
    before = set(psutil.Process().children(recursive=True))
    trainer = swarm.add(build_model(0, 8), min_peers=2)
    (daemon,) = (p for p in set(psutil.Process().children(recursive=True)) - before if p.name() == "p2pd")
    os.kill(daemon.pid, signal.SIGKILL)
    with pytest.raises(NetworkError, match="p2pd"):
        trainer.train()
    trainer.opt.close()
    assert torch.isfinite(trainer.model[0].weight).all()
