"""Under local steps the shared weights and the outer optimizer agree, are checked, and are saved."""

import copy

import pytest
import torch
from torch import nn

from hivetrain.config.run import RunSettings
from hivetrain.protocol.member import Seal
from hivetrain.protocol.messages import Plan
from tests.support.faults import as_if_by_a_step
from tests.support.swarm import STRATEGIES, WIDTH, adamw, assert_identical, build_model, one_round, state_hash

LOCAL = {
    "diloco": {"strategy": "diloco", "compression": "int4", "outer_momentum": 0.5},
    "streaming": {"strategy": "diloco", "fragments": 3, "outer_momentum": 0.5},
    "sparse": STRATEGIES["sparse"],
    "slices": STRATEGIES["slices"],
}
every_local = pytest.mark.parametrize("settings", LOCAL.values(), ids=LOCAL)


class Awkward(nn.Module):
    """Tied, frozen, unused, empty, scalar and channels-last parameters."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.second.weight = self.first.weight
        self.conv = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.empty, self.gain = nn.Parameter(torch.zeros(0, 64)), nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        mixed = self.conv(self.frozen(inputs).view(-1, 4, 8, 8)).flatten(1)
        return self.second(self.first(mixed).tanh()) * self.gain


@every_local
@pytest.mark.usefixtures("fingerprint_every_step")
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.bfloat16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.cuda)],
)
def test_free_running_peers_and_a_late_joiner_learn_and_end_with_one_model(swarm, settings, device, dtype):
    def build():
        return Awkward().to(device, dtype)

    founder = swarm.add(build(), max_steps=16, max_grad_norm=1, **settings)
    unused = founder.model.unused.weight.clone()
    founder.train(until=lambda trainer: trainer.opt.global_step >= 2)
    swarm.add(build())
    swarm.add(build(), client_mode=True)
    swarm.train()
    assert_identical(swarm.trainers)
    assert [trainer.manager.resyncs for trainer in swarm.trainers] == [0, 0, 0]
    assert torch.equal(founder.model.unused.weight, unused)
    assert founder.commits()[-1].loss < founder.commits()[0].loss


@pytest.mark.usefixtures("fingerprint_every_step")
@pytest.mark.parametrize("what", ["weights", "outer momentum"])
def test_a_peer_whose_shared_state_drifts_is_caught(swarm, what, caplog):
    founder, victim = swarm.add(target_batch_size=8, **LOCAL["diloco"]), swarm.add()
    one_round([founder], [victim])
    replica = victim.opt._replica
    (replica.strategy.shared if what == "weights" else replica.outer_state["momentum"])[0][3, 5] += 0.01
    victim.train(until=lambda trainer: founder.catch_up(trainer.opt.global_step) or trainer.manager.resyncs)
    victim.states.clear()
    one_round([founder], [victim])
    assert "did not match the leader's" in caplog.text
    assert_identical(swarm.trainers)


@every_local
def test_local_steps_that_blow_up_never_reach_the_run(swarm, settings, caplog):
    founder, member = swarm.add(target_batch_size=16, **settings), swarm.add()
    founder.micro_batch()
    founder.model[0].weight.data[0, 0] = float("nan")
    as_if_by_a_step(founder)
    founder.opt.state[founder.model[0].weight]["exp_avg"].fill_(float("nan"))
    commit = one_round([member], [founder])
    assert [share.peer for share in commit.shares] == [member.opt.peer_id]
    assert "Left out this peer's local steps" in caplog.text
    swarm.train(until=lambda trainer: founder.opt.committed_samples > 16)
    assert all(parameter.isfinite().all() for trainer in swarm.trainers for parameter in trainer.model.parameters())


@every_local
@pytest.mark.parametrize("ruin", [float("nan"), 1e14])
def test_a_lone_founder_whose_local_steps_blow_up_goes_back_to_the_shared_weights(swarm, settings, ruin):
    founder = swarm.add(target_batch_size=16, max_steps=3, **settings)
    founder.micro_batch()
    founder.model[0].bias.data[0] = ruin
    as_if_by_a_step(founder)
    founder.opt.state[founder.model[0].bias]["exp_avg"].fill_(1e30)
    founder.train()
    assert founder.manager.resyncs == 0 and founder.model[0].bias.abs().max() < 1


def test_shared_weights_too_large_for_any_peer_to_send_from_count_as_diverged(swarm):
    replica = swarm.add(strategy="diloco").opt._replica
    assert replica.has_finite_weights()
    replica.strategy.shared[0][0, 0] = 1e14
    assert not replica.has_finite_weights()


class Rebinding(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


def test_an_optimizer_may_replace_its_parameters_data(swarm, every_strategy):
    def optimizer(model):
        return Rebinding(model.parameters())

    founder = swarm.add(optimizer=optimizer, target_batch_size=8, max_steps=2)
    one_round([founder])
    joiner = swarm.add(optimizer=optimizer)
    one_round([joiner], [founder])
    assert_identical(swarm.trainers)
    assert not torch.equal(founder.model[0].weight, build_model(0)[0].weight)


def test_a_dense_round_that_is_dropped_and_held_again_loses_no_progress(swarm):
    trainer = swarm.add(target_batch_size=10**6, **LOCAL["slices"])
    trainer.micro_batch()
    manager, work = trainer.manager, trainer.opt._replica.strategy.work
    cut = {"parent": manager.replica.head, "part_values": 2**20, "dense": True}

    def seal(number):
        plan = Plan(round=number, revision=0, contributors=(), dropped=(), reducers=(), deal=(), **cut)
        parts, mean = manager.format.partition.parts_of(plan), torch.empty(manager.format.partition.whole.values)
        (payload,) = work.encode(Seal(plan, 0), parts, None, manager.settings)
        manager.format.codec.decode(payload, mean)
        return mean

    first = seal(1)
    assert first.abs().max() > 5e-4
    torch.testing.assert_close(seal(2), first, atol=2e-5, rtol=0)


def test_a_joiner_with_no_scheduler_takes_its_local_steps_at_the_runs_rate(swarm):
    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    founder = swarm.add(scheduler=halving, target_batch_size=8, strategy="sparse")
    one_round([founder])
    joiner = swarm.add(optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=7))
    for step in (2, 3):
        rate = joiner.opt.param_groups[0]["lr"]
        assert rate == one_round([joiner], [founder]).learning_rate == pytest.approx(1e-3 * 0.5 ** (step - 1))


def test_a_joiner_under_slices_starts_from_its_donors_own_weights(swarm):
    founder = swarm.add(target_batch_size=8, **LOCAL["slices"])
    one_round([founder])
    joiner = swarm.add()
    assert torch.equal(joiner.model[0].weight, founder.model[0].weight)
    assert not torch.equal(joiner.model[0].weight, joiner.opt._replica.strategy.shared[0])


@every_local
def test_a_saved_state_founds_the_run_again(swarm, settings):
    first = swarm.add(target_batch_size=16, **settings)
    for _ in range(2):
        one_round([first, first])
    first.micro_batch()
    weights, state = copy.deepcopy((first.model.state_dict(), first.opt.state_dict()))
    again = swarm.add(build_model(7), adamw, initial_peers=None, target_batch_size=16, **settings)
    again.model.load_state_dict(weights)
    again.opt.load_state_dict(state)
    assert state_hash(again.model, again.opt) == state_hash(first.model, first.opt)
    assert one_round([again, again]).step == 3


def test_dilocos_defaults_grow_to_the_published_ones_with_the_runs_length():
    def outer_step(max_steps, **settings):
        return RunSettings(run_id="test", strategy="diloco", **settings).outer_step(max_steps)

    assert [outer_step(steps) for steps in (10, 120, 10**5)] == [(1, 0), (1, 0.3), (0.7, 0.9)]
    assert outer_step(480, fragments=4) == outer_step(120) == outer_step(None)
    assert outer_step(10**5, outer_momentum=0) == (0.7, 0)
    for strategy, expected in (("diloco", [0.6, 0.9]), ("sparse", [0, 0])):
        settings = RunSettings(run_id="test", strategy=strategy)
        assert [settings.outer_step(steps, "Muon")[1] for steps in (10, 10**5)] == expected


def test_sparses_defaults_follow_the_peers_and_the_optimizer():
    settings = RunSettings(run_id="test", strategy="sparse")
    rounds = ([], [0, 0], [9], [9] * 8, [9] * 8 + [0], [9] * 24, [9] * 500)
    assert [settings.outer_step(100, "AdamW", each)[0] for each in rounds] == [1, 1, 1, 0.5, 0.5, 0.347, 0.347]
    assert [settings.flush_rate([9] * 8, dense) for dense in (False, True)] == [0.5, 1]
    assert (settings.lookahead("AdamW"), settings.lookahead("Muon")) == (0.4, 0.7)
    given = RunSettings(run_id="test", strategy="sparse", outer_learning_rate=1, error_lookahead=0)
    assert (given.outer_step(100, "Muon", [9] * 8), given.lookahead("Muon")) == ((1, 0), 0)


def test_a_setting_that_the_strategy_does_not_read_is_named(swarm, caplog):
    swarm.add(strategy="sparse", fragments=4, top_k=64)
    assert "The sparse strategy has no use for fragments\n" in caplog.text
