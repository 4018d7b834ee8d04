"""What a plain loop does around `step()` gives one machine's weights, or an error that names it."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import hivetrain
from hivetrain.errors import ConfigError
from hivetrain.loop_checks.checksums import checksum, has_changed
from hivetrain.loop_checks.clipping import ClippingCheck
from tests.support.swarm import LOOPBACK, assert_identical, build_model, loss_of, one_round, samples_of


def small(dtype=torch.float32):
    return build_model(0, hidden=8).to(dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5, weight_decay=0.1)


def alone_in_a_run(inner, model, **settings):
    run = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none", "target_batch_size": 8}
    return hivetrain.CollaborativeOptimizer(inner, model=model, batch_size_per_step=8, **run | settings)


def backward(model, index, size=8):
    loss_of(model, samples_of("data", index * size, (index + 1) * size)).backward()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_layer_that_is_frozen_and_unfrozen_again_trains_as_on_one_machine(set_to_none):
    def train(model, optimizer):
        for step in range(6):
            model[0].requires_grad_(step in (1, 2, 5))
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    reference, model = small(), small()
    train(reference, sgd(reference))
    with alone_in_a_run(sgd(model), model) as opt:
        train(model, opt)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_parameters_that_the_run_does_not_train_are_refused():
    model = small()
    model[0].requires_grad_(False)
    with alone_in_a_run(inner := sgd(model), model) as opt:
        model[0].requires_grad_(True)
        backward(model, 0)
        with pytest.raises(ConfigError, match=r"0\.weight was unfrozen"):
            opt.step()
        inner.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
        with pytest.raises(ConfigError, match="parameters have changed"):
            opt.step()


EDITS = {
    "one value": lambda weight: weight.data[3, 5].mul_(1.01),
    "clamp": lambda weight: weight.detach().clamp_(-0.01, 0.01),
    "signs": lambda weight: weight.data.neg_(),
    "doubled": lambda weight: weight.data.mul_(2),
    "new data": lambda weight: setattr(weight, "data", weight.data.roll(1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("edit", EDITS)
def test_a_checksum_shows_any_edit(edit, dtype):
    weight = small(dtype)[0].weight
    before = checksum(weight)
    assert not has_changed(weight, before)
    EDITS[edit](weight)
    assert has_changed(weight, before)


@pytest.mark.parametrize(
    ("dtype", "strategy"), [(torch.float32, "gradients"), (torch.bfloat16, "gradients"), (torch.float32, "diloco")]
)
def test_an_edit_within_a_round_is_refused_before_the_step_and_one_that_is_undone_is_not(dtype, strategy):
    model = small(dtype)
    with alone_in_a_run(sgd(model), model, target_batch_size=16, strategy=strategy) as opt:
        for index in range(3):
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            backward(model, index)
            opt.step()
        model[2].bias.data[7] += 0.5
        backward(model, 3)
        with pytest.raises(ConfigError, match=r"2\.bias was edited"):
            opt.step()
        assert opt.global_step == 1


def test_a_joiner_that_edits_its_weights_is_refused_until_it_loads_the_runs(swarm):
    founder, joiner = swarm.add(small(), target_batch_size=8), swarm.add(small())
    joiner.model.load_state_dict(build_model(1, hidden=8).state_dict())
    with pytest.raises(ConfigError, match="was edited"):
        joiner.micro_batch()
    joiner.opt.load_state_from_peers()
    founder.catch_up(1)
    joiner.catch_up(1)
    one_round([joiner], [founder])
    assert_identical(swarm.trainers)


def with_hooks(model):
    def clip(*_):
        nn.utils.clip_grad_value_(model.parameters(), 0.002)

    def constrain(*_):
        model[0].weight.data.clamp_(-0.03, 0.03)
        model[2].weight.data = nn.functional.normalize(model[2].weight.data)

    optimizer = sgd(model)
    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(constrain)
    return optimizer


def test_step_hooks_edit_the_mean_gradient_and_the_weights_of_every_replica_in_any_precision(swarm):
    founder = swarm.add(small(), with_hooks, target_batch_size=16, compression="none")
    half = swarm.add(small(torch.bfloat16), with_hooks)
    optimizer = with_hooks(reference := small())
    for step in range(3):
        founder.micro_batch()
        one_round([founder], [half])
        loss_of(reference, samples_of(founder.opt.peer_id, 16 * step, 16 * step + 16)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(founder.model.state_dict(), reference.state_dict())
    torch.testing.assert_close(half.model.state_dict(), founder.model.bfloat16().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "offload"), [(torch.bfloat16, False), (torch.float32, True)])
def test_a_grad_scaler_unscales_and_skips_where_the_optimizer_holds_masters(dtype, offload):
    reference, model, scaler = small(), small(dtype), torch.amp.GradScaler("cpu")
    optimizer = sgd(reference)
    with alone_in_a_run(sgd(model), model, offload_optimizer=offload) as opt:
        for step, overflow in enumerate([1, torch.inf, 1]):
            scaler.scale(loss_of(model, samples_of("data", 8 * step, 8 * step + 8)) * overflow).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
            if overflow == 1:
                backward(reference, step)
                optimizer.step()
                optimizer.zero_grad()
        assert (opt.global_step, scaler.get_scale()) == (2, 2**15)
        assert all("momentum_buffer" in opt.state[parameter] for parameter in opt.param_groups[0]["params"])
        torch.save(opt.state_dict(), io.BytesIO())
    tolerance = {} if offload else {"atol": 3e-3, "rtol": 0}
    torch.testing.assert_close(model.float().state_dict(), reference.state_dict(), **tolerance)


def test_clipping_a_part_of_a_step_is_refused_and_clipping_a_whole_one_is_not():
    def train(target):
        model = small()
        with alone_in_a_run(sgd(model), model, target_batch_size=target) as opt:
            for index in range(4):
                backward(model, index)
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                opt.step()

    train(target=8)
    with pytest.raises(ConfigError, match=r"norm of 0\.05.*max_grad_norm"):
        train(target=16)


def divide(parameters, count):
    for parameter in parameters:
        parameter.grad /= count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        (lambda parameters, index: nn.utils.clip_grad_norm_(parameters, 0.05), "clip_grad_norm_"),
        (lambda parameters, index: nn.utils.clip_grad_value_(parameters, 0.001), "clip_grad_value_"),
        (lambda parameters, index: nn.utils.clip_grad_norm_(parameters, torch.inf), None),
        (lambda parameters, index: divide(parameters, 3), None),
        (lambda parameters, index: divide(parameters, 100 + index * 7 % 50), None),
    ],
    ids=["norm", "value", "measuring", "a constant", "a count"],
)
def test_clipping_is_told_from_scaling(edit, refusal, dtype):
    model, refusals = small(dtype), []
    check = ClippingCheck(parameters := list(model.parameters()))
    for index in range(40):
        model.zero_grad()
        backward(model, index, size=2)
        edit(parameters, index)
        try:
            check.require_no_clipping()
        except ConfigError as error:
            refusals.append(str(error))
    assert refusal in refusals[0] if refusal else not refusals


def test_gradients_that_are_divided_by_a_count_may_often_come_near_their_largest_norm():
    check = ClippingCheck([weight := nn.Parameter(torch.ones(4, dtype=torch.bfloat16))])
    for count in range(10, 60):
        weight.grad = None
        (weight.sum() * count * (1 if count % 3 else 0.9)).backward()
        divide([weight], count)
        check.require_no_clipping()
    with pytest.raises(ConfigError, match="clip_grad_norm_"):
        for count in range(10, 20):
            (weight.sum() * count).backward()
            nn.utils.clip_grad_norm_([weight], 2)
            check.require_no_clipping()


@pytest.mark.parametrize(("is_passed", "message"), [(True, "remove scheduler.step"), (False, "each micro-batch")])
def test_a_scheduler_that_the_loop_steps_with_each_micro_batch_is_refused(is_passed, message):
    model = small()
    scheduler = StepLR(inner := sgd(model), 1)
    with alone_in_a_run(inner, model, target_batch_size=32, scheduler=scheduler if is_passed else None) as opt:
        inner._opt_called = True
        with pytest.raises(ConfigError, match=message):
            for index in range(3):
                backward(model, index)
                opt.step()
                scheduler.step()


def test_a_rate_that_only_a_joiner_sets_is_refused_and_one_that_the_leader_sets_later_is_not(swarm):
    founder, joiner = swarm.add(small(), target_batch_size=8), swarm.add(small())

    def take_turns():
        for trainer, other in [(joiner, founder), (founder, joiner)] * 2:
            one_round([trainer], [other])

    joiner.opt.param_groups[0]["lr"] = 0.25
    for _ in range(3):
        one_round([joiner], [founder])
    founder.opt.param_groups[0]["lr"] = 0.25
    one_round([founder], [joiner])
    take_turns()
    joiner.opt.param_groups[0]["lr"] = 0.125
    with pytest.raises(ConfigError, match="changed lr at step 8"):
        take_turns()


def test_under_local_steps_too_a_rate_that_only_a_joiner_sets_is_refused(swarm):
    founder, joiner = swarm.add(small(), target_batch_size=16, strategy="diloco"), swarm.add(small())
    joiner.opt.param_groups[0]["lr"] = 0.25
    with pytest.raises(ConfigError, match="changed lr at step 0"):
        for _ in range(3):
            one_round([joiner, founder])
