"""Unlike hardware stays in a run, and a replica that is wrong does not."""

import functools
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch_optimizer
from torch import nn

import hivetrain
from hivetrain.audit.run import run_audit
from hivetrain.config.admin import AuditArguments
from hivetrain.protocol.sync import Cause
from hivetrain.replica import drift
from hivetrain.replica.replica import Replica
from hivetrain.replica.state_tree import copy_to_cpu
from hivetrain.strategies.norms import AccurateNorms, total_norm
from hivetrain.swarm.resync import MAX_RESYNCS, RESYNC_WINDOW_STEPS
from hivetrain.swarm.state_transfer.catch_up import CatchUp
from tests.support import cuda_adamw, unlike
from tests.support.swarm import LOOPBACK, assert_identical, build_model, one_round, wait_until, warnings_in
from tests.support.unlike import Pair

ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
plain, foreach, fused = (
    functools.partial(torch.optim.AdamW, **ADAMW, **kernel)
    for kernel in ({"foreach": False}, {"foreach": True}, {"fused": True})
)
on_cuda = functools.partial(cuda_adamw.AdamW, **ADAMW)
biased = functools.partial(unlike.AdamW, **ADAMW)
lamb, other_lamb = (functools.partial(kind, weight_decay=0.01) for kind in (torch_optimizer.Lamb, unlike.Lamb))


def shrinking(shrinkage):
    return lambda parameters: biased(parameters).biased(shrinkage)


def of_model(optimizer):
    return lambda model: optimizer(model.parameters())


def small_model():
    return build_model(0, hidden=8)


@pytest.mark.parametrize("leaders", [plain, foreach, fused])
def test_cudas_kernel_stays_within_rounding_of_each_cpu_kernel(leaders):
    pair = Pair(leaders, on_cuda)
    pair.train(400)
    assert 0 < pair.distance() < 5e-7


def test_without_rounding_it_would_not():
    pair = Pair(fused, on_cuda, portable=False)
    pair.train(400)
    assert pair.distance() > 5e-6


@pytest.mark.parametrize("scale", [None, 0.37])
@pytest.mark.parametrize("rate", [0, 1e-9, 4e-7, 1e-3, torch.tensor(1e-3)])
def test_the_decay_is_one_cpus_and_the_groups_keep_their_options(rate, scale):
    weights, expected = (nn.Parameter(torch.linspace(-1, 1, 1000)) for _ in range(2))
    replica = Replica(on_cuda([weights], lr=rate))
    replica.schedule.rate_scale = scale
    reference, options = plain([expected], lr=float(rate) * (scale or 1)), replica.schedule.options()
    for _ in range(20):
        expected.grad = torch.zeros(1000)
        reference.step()
        replica.descend([torch.zeros(1000)])
    # A product that falls halfway between two numbers may go either way.
    assert (weights != expected).sum() < 10
    torch.testing.assert_close(weights, expected, rtol=2e-7, atol=0)
    assert replica.schedule.options() == options and not replica.schedule.state_keys


def test_a_beta_that_would_round_to_one_is_left_alone():
    replica = Replica(plain([weights := nn.Parameter(torch.zeros(3))], betas=(0.9, 1 - 1e-9)))
    replica.descend([torch.ones(3)])
    assert weights.tolist() == pytest.approx([-1e-3] * 3)


def test_lamb_on_a_large_tensor_agrees_with_exact_arithmetic():
    distances = []
    for portable in (True, False):
        pair = Pair(lamb, other_lamb, values=2**21, portable=portable)
        for replica in (pair.leader, pair.member):
            replica.optimizer.clamp_value = 1e4
        pair.set_rate(0.1)
        pair.train(1)
        distances.append(pair.distance())
    assert distances[0] < 1e-7 < distances[1] / 10


def test_norms_are_accurate_and_other_kinds_are_left_alone():
    values = torch.full((2001, 1000), 0.1).t()
    exact, matrix = values.double().norm().item(), torch.randn(30, 30)
    others = [
        lambda: matrix.norm(1),
        lambda: matrix.norm(2, dim=0),
        lambda: torch.norm(matrix, 2, 1),
        lambda: torch.linalg.norm(matrix, 2),
        lambda: torch.linalg.vector_norm(matrix, ord=0),
        lambda: torch.linalg.vector_norm(matrix, keepdim=True),
        lambda: torch._foreach_norm([matrix], math.inf)[0],
    ]
    with AccurateNorms():
        norms = [torch.norm(values), values.norm(2.0), torch.linalg.norm(values), *torch._foreach_norm([values])]
        norms += [values.norm(p=2), torch.linalg.vector_norm(values)]
        found = [other() for other in others]
    norms.append(total_norm([values, values, torch.zeros(2)]) / 2**0.5)
    assert [norm.item() for norm in norms] == pytest.approx([exact] * 7, rel=5e-7)
    assert all(map(torch.equal, found, (other() for other in others)))


@pytest.mark.parametrize("fault", ["skips the step", "loses the gradient"])
@pytest.mark.parametrize(("leaders", "members"), [(fused, biased), (lamb, other_lamb)])
def test_a_missed_update_is_caught_at_a_tiny_rate_late_in_a_run(leaders, members, fault):
    pair = Pair(leaders, members)
    pair.train(50)
    for replica in (pair.leader, pair.member):
        replica.optimizer.state[replica.masters[0]]["step"] += 1_000_000
    pair.set_rate(1e-9)
    assert pair.fault() is None
    pair.train(1, [pair.leader])
    if fault == "loses the gradient":
        pair.member.descend([0 * pair.gradient()])
    pair.train(20)
    assert pair.distance() < 5e-6
    assert pair.fault() == ("optimizer's state" if fault == "skips the step" else "optimizer's exp_avg")


def test_a_distance_that_is_drift_when_it_grows_slowly_is_a_fault_when_it_comes_at_once():
    slow, sudden = Pair(fused, shrinking(6e-8)), Pair(fused, on_cuda)
    while not slow.drift.needs_refresh:
        assert slow.fault() is None
        slow.train(10)
    assert drift.STEPS_BETWEEN_REFRESHES <= slow.step < 2000
    sudden.train(1)
    assert sudden.fault() is None
    sudden.train(1)
    sudden.member.masters[0].data.mul_(1 - slow.distance())
    assert sudden.fault() == "weights"


@pytest.mark.usefixtures("fingerprint_every_step")
@pytest.mark.parametrize("kinds", [(fused, on_cuda, foreach), (on_cuda, plain, biased), (lamb, other_lamb)])
def test_unlike_peers_join_and_stay_with_a_fingerprint_at_every_step(swarm, caplog, kinds):
    founder = swarm.add(small_model(), of_model(kinds[0]), target_batch_size=8, max_steps=40)
    one_round([founder])
    members = [swarm.add(small_model(), of_model(kind)) for kind in kinds[1:]]
    while not founder.opt.finished:
        one_round([members[founder.opt.global_step % len(members)]], swarm.trainers)
    assert all(commit.fingerprint_seed for commit in founder.commits()[2:])
    assert not torch.equal(members[0].model[0].weight, founder.model[0].weight)
    assert all(trainer.manager.in_sync and not trainer.manager.resyncs for trainer in swarm.trainers)
    assert not warnings_in(caplog)


def test_a_joiner_with_an_unknown_bias_downloads_once_though_it_replays_the_first_steps(swarm, monkeypatch, caplog):
    founder = swarm.add(small_model(), of_model(fused), target_batch_size=8)

    def after_more_steps(joining, min_step, ask=CatchUp._leaders_fingerprint):
        founder.train(until=lambda trainer: trainer.opt.global_step == 5)
        return ask(joining, min_step)

    monkeypatch.setattr(CatchUp, "_leaders_fingerprint", after_more_steps)
    joiner = swarm.add(small_model(), of_model(biased))
    mine, theirs = (each.opt.state[each.model[0].weight]["exp_avg_sq"] for each in (joiner, founder))
    assert (mine / theirs).mean().item() - 1 == pytest.approx(1.3e-5, rel=0.1)
    assert not warnings_in(caplog)


def forget_the_small_moments(snapshot):
    """This would make the steps of those weights many times too long, and changes the norm by under a millionth."""
    moments = snapshot["state"][0]["exp_avg_sq"]
    lost = moments * (moments < 1e-7 * moments.max())
    assert 0 < lost.norm() < 1e-6 * moments.norm()
    moments -= lost


def shift_the_weights(snapshot):
    for weights in snapshot["weights"]:
        weights *= 1.001


def miscount(snapshot):
    snapshot["state"][0]["step"] += 1


@pytest.mark.parametrize("falsify", [forget_the_small_moments, shift_the_weights, miscount])
def test_a_donor_cannot_pass_off_a_false_state_as_drift(swarm, caplog, falsify):
    def loss(model, inputs):
        return model(inputs * torch.logspace(-3, 2, inputs.shape[1])).square().mean()

    founder, donor = (swarm.add(small_model(), loss=loss, target_batch_size=8) for _ in range(2))
    one_round([founder], [donor])
    wait_until(lambda: founder.manager.members)
    falsify(snapshot := copy_to_cpu(donor.opt._replica.snapshot()))
    donor.opt._replica.snapshot = lambda: snapshot
    joiner = swarm.add(small_model())
    assert f"from {donor.opt.peer_id} (its " in caplog.text
    assert_identical([founder, joiner])


@pytest.fixture
def quick_refreshes(monkeypatch, fingerprint_every_step):
    monkeypatch.setattr(drift, "STEPS_BETWEEN_REFRESHES", 8)
    monkeypatch.setattr(drift, "REFRESH_DISTANCE", 1e-6)


@pytest.mark.usefixtures("quick_refreshes")
def test_a_drifting_member_contributes_throughout_and_is_never_expelled(swarm, caplog):
    founder = swarm.add(small_model(), of_model(fused), target_batch_size=8)
    member = swarm.add(small_model(), of_model(shrinking(2e-7)))
    member.train(until=lambda _: founder.catch_up(member.opt.global_step) or member.manager.resyncs > MAX_RESYNCS + 1)
    assert 8 * member.manager.resyncs <= member.opt.global_step < RESYNC_WINDOW_STEPS
    assert not warnings_in(caplog)
    assert member.opt.committed_samples == 8 * member.opt.global_step
    torch.testing.assert_close(member.model[0].weight, founder.model[0].weight, rtol=0, atol=1e-7)


@pytest.mark.usefixtures("quick_refreshes")
@pytest.mark.parametrize("whose", ["leader", "member"])
def test_a_drifting_member_trains_on_if_a_disk_has_no_room_for_its_refresh(swarm, monkeypatch, tmp_path, whose, caplog):
    founder = swarm.add(small_model(), of_model(fused), target_batch_size=8)
    member = swarm.add(small_model(), of_model(shrinking(2e-7)))
    (founder if whose == "leader" else member).manager.peer.folder, usage = tmp_path, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=0) if folder == tmp_path else usage)
    training = swarm.start(member.train, lambda _: member.manager.resyncs >= 2)
    while not training.done():
        founder.manager.apply_next(0.1)
    training.result()
    assert caplog.text.count("going on with this peer's own") == 2
    assert member.manager.in_sync
    assert member.opt.committed_samples == 8 * member.opt.global_step


def test_a_drifted_member_trains_on_if_the_leader_has_no_room_and_is_behind_it(swarm, monkeypatch, tmp_path, caplog):
    founder, member = swarm.add(small_model(), target_batch_size=8), swarm.add(small_model())
    one_round([member])
    founder.manager.peer.folder, usage = tmp_path, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=0) if folder == tmp_path else usage)
    member.manager.inbox.update_sync(Cause.DRIFTED)
    member.manager.resync_if_stale()
    assert "going on with this peer's own" in caplog.text and founder.opt.global_step == 0
    one_round([member], [founder])
    assert_identical([founder, member])


@pytest.mark.usefixtures("quick_refreshes")
def test_a_drifting_coordinator_is_refreshed_and_its_folder_passes_the_audit(swarm, tmp_path, caplog, capsys):
    founder = swarm.add(small_model(), of_model(fused), target_batch_size=8, standbys="all")
    model, joining = small_model(), {"initial_peers": founder.opt.addresses, "host_maddrs": LOOPBACK}
    optimizer = shrinking(2e-7)(model.parameters())
    with hivetrain.Coordinator(
        optimizer, model=model, run_id="test", output_dir=tmp_path, standby=True, dashboard=False, **joining
    ) as standby:
        while standby._manager.resyncs < 2:
            step = one_round([founder]).step
            wait_until(lambda step=step: standby.global_step == step and standby._manager.in_sync)
    assert not warnings_in(caplog)
    run_audit(AuditArguments(output_dir=tmp_path))
    assert "passed" in capsys.readouterr().out


def test_a_log_from_before_the_rounding_is_replayed_without_it(tmp_path, monkeypatch, capsys):
    """The folder holds three steps of AdamW. Rounding its beta would move the second moments past this limit."""
    monkeypatch.setattr(drift, "DRIFT_LIMIT", 1e-6)
    folder = shutil.copytree(Path(__file__).with_name("unrounded_run"), tmp_path / "run")
    run_audit(AuditArguments(output_dir=folder))
    assert "Checkpoint 3 is what the updates since step 0 lead to" in capsys.readouterr().out
