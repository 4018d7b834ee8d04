"""Replicas agree bit for bit, and one that does not is caught."""

import json
import os

import pytest
import torch
from torch import nn

from hivetrain.errors import SyncError
from tests.support.faults import as_if_by_a_step
from tests.support.swarm import WIDTH, assert_identical, build_model, state_hash, wait_until


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8"])
def test_three_peers_from_different_weights_are_identical_after_each_step(swarm, compression):
    swarm.add(compression=compression, target_batch_size=24, max_grad_norm=0.1, max_steps=6)
    swarm.add()
    swarm.add()
    for step in range(1, 7):
        for trainer in swarm.trainers:
            trainer.micro_batch()
        for trainer in swarm.trainers:
            trainer.catch_up(step)
        assert_identical(swarm.trainers)
    assert [len(commit.shares) for commit in swarm.trainers[0].commits()] == [3] * 6
    assert len(set(swarm.trainers[0].states.values())) == 7


@pytest.mark.usefixtures("fingerprint_every_step")
def test_a_peer_with_other_kernels_stays_in(swarm):
    founder = swarm.add(min_peers=2, max_steps=40, max_grad_norm=0.05)
    remote = swarm.spawn(env={**os.environ, "ATEN_CPU_CAPABILITY": "default"})
    founder.train()
    report = json.loads(remote.stdout.readline())
    assert (report["resyncs"], report["kernels"]) == (0, "DEFAULT")
    assert all(commit.fingerprint_seed for commit in founder.commits())
    assert any(share.peer == remote.peer_id for commit in founder.commits()[-20:] for share in commit.shares)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert report["state"] != state_hash(founder.model, founder.opt), "the kernels did not differ"


def nudge_a_weight(trainer):
    trainer.model[0].weight.data[3, 5] += 0.01


def scale_a_moment(trainer):
    trainer.opt.state[trainer.model[2].weight]["exp_avg_sq"].mul_(1.5)


def poison_the_weights(trainer):
    trainer.model[0].weight.data[0, 0] = float("nan")


@pytest.mark.usefixtures("fingerprint_every_step")
@pytest.mark.parametrize("tamper", [nudge_a_weight, scale_a_moment, poison_the_weights])
def test_a_tampered_peer_is_caught_and_recovers(swarm, tamper, caplog):
    founder, honest, victim = swarm.add(min_peers=3), swarm.add(), swarm.add()
    swarm.train(until=lambda trainer: trainer.opt.global_step >= 3)
    tamper(victim)
    as_if_by_a_step(victim)
    victim.states.clear()
    swarm.train(until=lambda _: victim.manager.resyncs)
    victim.states.clear()
    before = victim.opt.committed_samples
    swarm.train(until=lambda _: victim.opt.committed_samples > before + 48)
    settle(swarm)
    # Weights that are not finite show in the next gradients, unless a fingerprint comes first.
    reasons = ["did not match the leader's", *(["weights are not finite"] if tamper is poison_the_weights else [])]
    assert any(reason in caplog.text for reason in reasons)
    assert [trainer.manager.resyncs for trainer in (founder, honest, victim)] == [0, 0, 1]
    assert_identical(swarm.trainers)


def settle(swarm):
    """Stop the rounds, and bring everyone to the last commit."""
    founder = swarm.trainers[0]
    leader_service, manager = founder.manager._roles.leader_service, founder.manager
    leader_service._settling = leader_service._leader.paused = True
    wait_until(lambda: not leader_service._leader.has_open_round and manager.log.head == leader_service._leader.head)
    for trainer in swarm.trainers:
        trainer.catch_up(manager.log.head.step)


@pytest.mark.usefixtures("fingerprint_every_step")
def test_a_peer_that_keeps_drifting_gives_up(swarm):
    founder, victim = swarm.add(min_peers=2), swarm.add()

    def drift(trainer):
        nudge_a_weight(trainer)
        as_if_by_a_step(trainer)

    drifting = swarm.start(victim.train, drift)
    founder.train(until=lambda _: drifting.done())
    with pytest.raises(SyncError, match="lost the run's state 6 times"):
        drifting.result()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def forward(self, inputs):
        return self.second(self.first(self.frozen(inputs)).tanh())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("holds_frozen", [True, False])
def test_tied_frozen_and_bf16_parameters(swarm, dtype, holds_frozen):
    def optimizer(model):
        return torch.optim.AdamW([p for p in model.parameters() if holds_frozen or p.requires_grad], lr=1e-2)

    founder = swarm.add(Tied().to(dtype), optimizer, min_peers=2, max_steps=15)
    frozen = founder.model.frozen.weight.clone()
    joiner = swarm.add(Tied().to(dtype), optimizer)
    swarm.train()
    assert_identical(swarm.trainers)
    assert torch.equal(joiner.model.frozen.weight, frozen)
    assert joiner.model.first.weight is joiner.model.second.weight
    assert joiner.model.first.weight.dtype == dtype
    assert {state["exp_avg"].dtype for state in joiner.opt.state.values()} == {torch.float32}
    assert founder.commits()[-1].loss < founder.commits()[0].loss


def test_masters_keep_steps_that_bf16_would_round_away(swarm):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    trainer = swarm.add(model, lambda model: torch.optim.SGD(model.parameters(), lr=1e-3), target_batch_size=8)
    for _ in range(20):
        model.weight.sum().backward()
        trainer.opt.step()
    assert model.weight.item() == pytest.approx(0.98, abs=0.003)


@pytest.mark.parametrize(
    "kind", ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
@pytest.mark.usefixtures("fingerprint_every_step")
def test_any_torch_optimizer_survives_a_late_join(swarm, kind):
    def optimizer(model):
        return getattr(torch.optim, kind)([model[0].weight, model[2].weight])

    founder = swarm.add(build_model(0, 16), optimizer, target_batch_size=8, max_steps=4)
    founder.train(until=lambda trainer: trainer.opt.global_step == 2)
    joiner = swarm.add(build_model(1, 16), optimizer)
    joiner.train()
    founder.catch_up(4)
    assert_identical(swarm.trainers)
    assert joiner.manager.resyncs == 0


def test_sparse_gradients_and_channels_last(swarm):
    def build():
        table = nn.Embedding(50, 48, sparse=True)
        return nn.Sequential(
            table, nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        )

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)

    def loss(model, inputs):
        return model(inputs.argmax(dim=1) % 50).square().mean()

    founder = swarm.add(build(), optimizer, loss=loss, target_batch_size=16, max_steps=20)
    founder.train(until=lambda trainer: trainer.opt.global_step == 3)
    swarm.add(build(), optimizer, loss=loss)
    swarm.train()
    assert_identical(swarm.trainers)
    assert founder.commits()[-1].loss < founder.commits()[0].loss / 2


@pytest.mark.cuda
@pytest.mark.usefixtures("fingerprint_every_step")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8"])
def test_gpu_peers_are_identical_and_a_cpu_peer_stays_in(swarm, compression, dtype):
    settings = {"compression": compression, "min_peers": 3, "max_steps": 20, "max_grad_norm": 0.05}
    on_gpu = [swarm.add(build_model(0).to("cuda", dtype), **settings), swarm.add(build_model(1).to("cuda", dtype))]
    swarm.add()
    swarm.train()
    assert_identical(on_gpu)
    assert [trainer.manager.resyncs for trainer in swarm.trainers] == [0, 0, 0]
    assert on_gpu[0].manager.training.accumulator._work.accumulator.flat.is_cuda
