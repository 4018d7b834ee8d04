"""A clean stop loses nothing. A lone trainer's local steps are one machine's, so plain PyTorch is the oracle."""

import json

import pytest
import torch
from safetensors.torch import load_file

import hivetrain
from hivetrain.audit.run import run_audit
from hivetrain.config.admin import AuditArguments, SetArguments
from hivetrain.coordinator.set_command import run_set
from tests.support.swarm import LOOPBACK, Trainer, adamw, build_model, loss_of, samples_of, wait_until

HIDDEN, BATCH = 16, 8
LOCAL = {
    "diloco": {"strategy": "diloco", "outer_learning_rate": 0.7, "outer_momentum": 0.9},
    "streaming": {"strategy": "diloco", "fragments": 3},
    "sparse": {"strategy": "sparse"},
    "slices": {"strategy": "slices"},
}
every_local = pytest.mark.parametrize("settings", LOCAL.values(), ids=LOCAL)


def small_model(seed=0):
    return build_model(seed, HIDDEN)


def coordinate(folder, **settings):
    model = small_model()
    run = {"run_id": "test", "target_batch_size": 4 * BATCH, "host_maddrs": LOOPBACK, "dashboard": False}
    return hivetrain.Coordinator(adamw(model), model=model, output_dir=folder, **run | settings), model


def join(swarm, coordinator, **settings):
    model = small_model(seed=9)
    joining = {"run_id": "test", "initial_peers": coordinator.addresses, "host_maddrs": LOOPBACK, **settings}
    peer = hivetrain.CollaborativeOptimizer(adamw(model), model=model, batch_size_per_step=BATCH, **joining)
    return Trainer(model, swarm.enter_context(peer), BATCH)


def take_steps(trainer, count):
    """With every commit applied before the next, which `fragments` would not wait for."""
    for _ in range(count):
        trainer.micro_batch()
        if trainer.opt.position % trainer.manager.settings.target_batch_size == 0:
            trainer.catch_up(trainer.opt.position // trainer.manager.settings.target_batch_size)


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def on_one_machine(peer_id, steps):
    model = small_model()
    optimizer = adamw(model)
    for step in range(steps):
        loss_of(model, samples_of(peer_id, step * BATCH, (step + 1) * BATCH)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def assert_same(actual, expected):
    """To int8's rounding. One local step moves a weight by about 1e-3."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def checkpoint_at(folder, step):
    return load_file(folder / "checkpoints" / f"step-{step}" / "model.safetensors")


@every_local
@pytest.mark.parametrize("first_to_stop", ["coordinator", "trainer"])
def test_the_checkpoint_of_a_stopped_run_is_the_trainers_model(swarm, tmp_path, settings, first_to_stop):
    with coordinate(tmp_path, **settings)[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), 10)
        live = weights_of(trainer.model)
        if first_to_stop == "trainer":
            trainer.opt.close()
            wait_until(lambda: checkpoints(tmp_path))
    assert_same(checkpoint_at(tmp_path, 3), live)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [line["samples"] for line in lines] == [32, 32, 16]
    run_audit(AuditArguments(output_dir=tmp_path))


@pytest.mark.parametrize("name", ["streaming", "slices"])
def test_values_whose_turn_has_not_come_are_saved_with_no_new_samples(swarm, tmp_path, name):
    with coordinate(tmp_path, outer_momentum=0, **LOCAL[name])[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), 8)
        trainer.opt.close()
    assert_same(checkpoint_at(tmp_path, 3), on_one_machine(trainer.opt.peer_id, 8))
    assert (trainer.opt.last_commit.samples, trainer.opt.committed_samples) == (0, 64)
    run_audit(AuditArguments(output_dir=tmp_path))


@pytest.mark.parametrize(("strategy", "steps"), [("gradients", 6), ("diloco", 4)])
def test_a_stop_makes_no_step_that_is_not_needed(swarm, tmp_path, strategy, steps):
    with coordinate(tmp_path, strategy=strategy)[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), steps)
        trainer.opt.close()
    assert (checkpoints(tmp_path), trainer.opt.committed_samples) == ([1], 32)


def test_a_founder_that_closes_has_the_mean_of_everyones_progress(swarm):
    founder = swarm.add(small_model(), target_batch_size=10**6, **LOCAL["slices"])
    member, idle = swarm.add(small_model()), swarm.add(small_model())
    take_steps(founder, 3)
    take_steps(member, 1)
    own, others = on_one_machine(founder.opt.peer_id, 3), on_one_machine(member.opt.peer_id, 1)
    founder.opt.close()
    idle.catch_up(1)
    for trainer in (founder, idle):
        assert_same(weights_of(trainer.model), {name: 0.75 * own[name] + 0.25 * others[name] for name in own})


def test_a_trainer_that_leaves_others_behind_costs_them_no_round(swarm):
    founder, member = swarm.add(small_model(), **LOCAL["slices"]), swarm.add(small_model())
    take_steps(founder, 1)
    take_steps(member, 1)
    member.opt.close()
    founder.train(until=lambda trainer: trainer.opt.global_step)
    assert [(commit.samples, commit.dense) for commit in founder.commits()] == [(48, False)]


def test_a_pause_saves_the_trainers_model(swarm, tmp_path):
    with coordinate(tmp_path, **LOCAL["slices"])[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), 6)
        run_set(SetArguments(output_dir=tmp_path, pause=True))
        wait_until(lambda: checkpoints(tmp_path))
        assert_same(checkpoint_at(tmp_path, 2), on_one_machine(trainer.opt.peer_id, 6))


def test_a_stale_mixture_is_not_saved_and_the_run_still_resumes(swarm, tmp_path):
    with coordinate(tmp_path, save_checkpoint_step_interval=2, **LOCAL["slices"])[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), 12)
        wait_until(lambda: coordinator.global_step == 3)
        trainer.crash()
    assert checkpoints(tmp_path) == [2]
    with coordinate(tmp_path, save_checkpoint_step_interval=2, **LOCAL["slices"])[0] as coordinator:
        assert coordinator.global_step == 3


def test_weights_that_a_loop_loads_before_it_closes_stay_its_own(swarm, tmp_path):
    with coordinate(tmp_path, strategy="diloco")[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), 6)
        trainer.model.load_state_dict(best := weights_of(small_model(seed=5)))
        trainer.opt.close()
    assert checkpoints(tmp_path) == [1]
    assert_same(weights_of(trainer.model), best)


def test_a_trainer_that_is_never_closed_flushes_too(swarm, tmp_path):
    with coordinate(tmp_path, **LOCAL["slices"])[0] as coordinator:
        take_steps(trainer := join(swarm, coordinator), 6)
        # As the interpreter does at exit.
        trainer.opt._finalizer()
    assert_same(checkpoint_at(tmp_path, 2), on_one_machine(trainer.opt.peer_id, 6))
