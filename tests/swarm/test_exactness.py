"""A step is the step that one machine would take on the committed samples."""

import copy
import threading

import pytest
import torch
import torch_optimizer
from torch import nn
from torch.optim import lr_scheduler

from hivetrain.coordinator.step_metrics import StepMetrics
from tests.support.swarm import (
    WIDTH,
    assert_identical,
    build_model,
    loss_of,
    one_round,
    samples_of,
    wait_until,
    warnings_in,
)

OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, eps=1e-6),
    "lamb": lambda model: torch_optimizer.Lamb(model.parameters(), lr=1e-2, weight_decay=0.01, debias=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9),
}


def one_cycle(optimizer):
    # Moves the momentum as well as the rate.
    return lr_scheduler.OneCycleLR(optimizer, max_lr=optimizer.param_groups[0]["lr"], total_steps=12)


def committed_batch(commit):
    return torch.cat([samples_of(share.peer, *span) for share in commit.shares for span in share.positions])


def assert_same_weights(model, reference):
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_uncompressed_steps_match_one_process(swarm, name):
    settings = {"compression": "none", "max_grad_norm": 0.05, "min_peers": 3, "max_steps": 8}
    founder = swarm.add(optimizer=OPTIMIZERS[name], scheduler=one_cycle, target_batch_size=96, **settings)
    reference = copy.deepcopy(founder.model)
    swarm.add(optimizer=OPTIMIZERS[name], scheduler=one_cycle, batch_size=5)
    swarm.add(optimizer=OPTIMIZERS[name], batch_size=13, client_mode=True)
    swarm.train()

    optimizer = OPTIMIZERS[name](reference)
    scheduler = one_cycle(optimizer)
    for commit in founder.commits():
        loss = loss_of(reference, committed_batch(commit))
        loss.backward()
        assert nn.utils.clip_grad_norm_(reference.parameters(), 0.05) > 0.05
        assert commit.loss == pytest.approx(loss.item(), rel=1e-5)
        assert commit.learning_rate == optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert len(founder.commits()) == 8
    assert all(trainer.opt.committed_samples for trainer in swarm.trainers)
    assert_same_weights(founder.model, reference)
    assert_identical(swarm.trainers)


def test_weight_is_the_losses_denominator(swarm):
    trainer = swarm.add(optimizer=OPTIMIZERS["sgd"], compression="none", target_batch_size=2)
    reference = copy.deepcopy(trainer.model)
    rows = samples_of("tokens", 0, 10)
    for piece in (rows[:1], rows[1:]):
        loss_of(trainer.model, piece).backward()
        trainer.opt.step(batch_size=1, weight=torch.tensor(len(piece)))
    loss_of(reference, rows).backward()
    OPTIMIZERS["sgd"](reference).step()
    assert trainer.opt.global_step == 1
    assert_same_weights(trainer.model, reference)


@pytest.mark.parametrize("peers", [2, 3])
def test_one_large_contributor_beside_small_ones_counts_by_its_samples(swarm, caplog, peers):
    settings = {"compression": "none", "target_batch_size": 1100 + 4 * (peers - 1)}
    large = swarm.add(optimizer=OPTIMIZERS["sgd"], batch_size=1100, **settings)
    reference = copy.deepcopy(large.model)
    small = [swarm.add(optimizer=OPTIMIZERS["sgd"], batch_size=4) for _ in range(peers - 1)]
    commit = one_round([large, *small])

    loss_of(reference, committed_batch(commit)).backward()
    OPTIMIZERS["sgd"](reference).step()
    assert sorted(share.samples for share in commit.shares) == [4] * (peers - 1) + [1100]
    assert_same_weights(large.model, reference)
    metrics = StepMetrics.of(commit, large.manager.manifest)
    assert (metrics.clipped_peers, metrics.capped_peers, warnings_in(caplog)) == (0, 0, [])


def test_a_run_that_is_declared_open_caps_weights_and_says_so(swarm, caplog):
    large = swarm.add(batch_size=1000, target_batch_size=1008, admission="open")
    commit = one_round([large, swarm.add(batch_size=4), swarm.add(batch_size=4)])
    assert StepMetrics.of(commit, large.manager.manifest).describe().endswith("1 capped")
    assert f"max_peer_weight lowered the weight of {large.opt.peer_id}" in caplog.text


@pytest.mark.parametrize(("scale", "clipped"), [(300, 0), (1e9, 1)])
def test_by_default_only_broken_work_is_clipped_and_the_log_and_metrics_say_so(swarm, caplog, scale, clipped):
    founder = swarm.add(optimizer=OPTIMIZERS["sgd"], target_batch_size=24)
    reference = copy.deepcopy(founder.model)
    plain = swarm.add(optimizer=OPTIMIZERS["sgd"])
    odd = swarm.add(optimizer=OPTIMIZERS["sgd"], loss=lambda model, inputs: scale * loss_of(model, inputs))
    commit = one_round([founder, plain, odd])
    assert StepMetrics.of(commit, founder.manager.manifest).clipped_peers == clipped
    assert (f"reducers clipped the work of {odd.opt.peer_id}" in caplog.text) == bool(clipped)
    assert (founder.model[0].weight - reference[0].weight).abs().max() < 1


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, inputs):
        return self.always(inputs) + (self.sometimes(inputs) if len(inputs) == 3 else 0)


def test_a_parameter_without_a_gradient_is_not_touched(swarm):
    founder = swarm.add(Branches(), OPTIMIZERS["adamw"], batch_size=3, compression="none", target_batch_size=13)
    joiner = swarm.add(Branches(), OPTIMIZERS["adamw"], batch_size=5)
    reference = copy.deepcopy(founder.model)
    for trainer in (joiner, founder, joiner):
        trainer.micro_batch()
    founder.catch_up(1)

    for share in founder.commits()[0].shares:
        (loss_of(reference, samples_of(share.peer, *share.positions[0])) * share.samples / 13).backward()
    OPTIMIZERS["adamw"](reference).step()
    assert_same_weights(founder.model, reference)
    assert founder.model.never.weight not in founder.opt.state


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_micro_batch_in_flight_joins_the_next_round_or_is_dropped(swarm, max_staleness):
    fast = swarm.add(target_batch_size=16, batch_size=16, max_staleness=max_staleness)
    slow = swarm.add(batch_size=8)
    slow.backward()
    fast.micro_batch()
    wait_until(lambda: slow.manager.inbox.updates.pending)
    slow.opt.step()
    slow.train(until=lambda trainer: trainer.opt.global_step == 2)
    fast.catch_up(2)
    (share,) = fast.commits()[1].shares
    assert (share.base_step, share.positions) == ((0, ((0, 16),)) if max_staleness else (1, ((8, 24),)))


class Uncopyable:
    def __init__(self):
        self.lock = threading.Lock()

    def rate(self, step):
        return 0.9**step


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "method": lambda optimizer: lr_scheduler.LambdaLR(optimizer, Uncopyable().rate),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [3]
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, threshold=0.5, patience=1),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_schedule_goes_on_while_the_founder_never_steps(swarm, name):
    founder = swarm.add(scheduler=SCHEDULERS[name], target_batch_size=8, max_steps=7)
    swarm.add().train()
    assert founder.opt.global_step == 0

    optimizer = torch.optim.AdamW(build_model(0).parameters(), lr=1e-3)
    scheduler = SCHEDULERS[name](optimizer)
    for commit in founder.commits():
        assert commit.learning_rate == optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step(*([commit.loss] if name == "plateau" else []))
    assert len({commit.learning_rate for commit in founder.commits()}) > 2
    late = swarm.add()
    founder.catch_up(7)
    late.catch_up(7)
    assert_identical(swarm.trainers)


def test_a_rate_that_the_founder_sets_reaches_everyone(swarm):
    founder = swarm.add(target_batch_size=8)
    joiner = swarm.add(optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0.3))
    founder.micro_batch()
    founder.opt.param_groups[0]["lr"] = 0.002
    founder.micro_batch()
    joiner.catch_up(2)
    assert [commit.learning_rate for commit in founder.commits()] == [0.001, 0.002]
    assert_identical(swarm.trainers)


class CountsInItsGroup(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1.0, "k": 0})

    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                parameter.data.sub_(parameter.grad, alpha=group["lr"] / group["k"])


@pytest.mark.parametrize("optimizer", [CountsInItsGroup, lambda model: torch_optimizer.MADGRAD(model.parameters())])
def test_an_optimizer_may_keep_state_outside_its_parameters(swarm, optimizer):
    founder = swarm.add(optimizer=optimizer, compression="none", target_batch_size=8, max_steps=5)
    reference = copy.deepcopy(founder.model)
    founder.train(until=lambda trainer: trainer.opt.global_step == 2)
    swarm.add(optimizer=optimizer).train()
    founder.catch_up(5)
    plain = optimizer(reference)
    for commit in founder.commits():
        loss_of(reference, committed_batch(commit)).backward()
        plain.step()
        plain.zero_grad()
    assert_same_weights(founder.model, reference)
    assert_identical(swarm.trainers)


def test_gradients_that_share_storage_are_only_read(swarm):
    model = nn.ParameterList([torch.zeros(4), torch.zeros(4)])
    trainer = swarm.add(model, OPTIMIZERS["sgd"], compression="none", target_batch_size=8, max_grad_norm=1)
    model[0].grad = model[1].grad = shared = torch.ones(4)
    trainer.opt.step()
    assert shared.tolist() == [1] * 4
    assert model[0].tolist() == model[1].tolist() == pytest.approx([-0.5 / 8**0.5] * 4)
