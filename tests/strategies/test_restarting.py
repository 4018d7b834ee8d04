"""A trainer that comes back keeps its inner optimizer and unsent progress, where those are still valid."""

import copy
import signal
from pathlib import Path

import pytest
import torch

from hivetrain.errors import ConfigError, NetworkError
from hivetrain.protocol.sync import Cause
from hivetrain.replica.stored_tensors import in_memory
from hivetrain.swarm import local_state
from hivetrain.trainer.local_state_file import LocalStateFile, read_local_state
from tests.strategies.test_stopping import assert_same, coordinate, join, on_one_machine, take_steps, weights_of
from tests.support.organiser import next_step
from tests.support.swarm import wait_until, warnings_in

PLAIN_MEAN = {"outer_learning_rate": 1, "outer_momentum": 0}


def moments_of(trainer):
    return copy.deepcopy(trainer.opt.state_dict()["state"])


def error_of(trainer):
    return trainer.opt._replica.strategy.work.error.clone()


def file_of(trainer, tmp_path):
    return LocalStateFile(tmp_path / "local_state.safetensors", trainer.manager)


@pytest.mark.parametrize("strategy", ["diloco", "slices"])
def test_a_lone_trainer_that_stops_and_returns_takes_one_machines_steps(swarm, tmp_path, strategy):
    with coordinate(tmp_path / "run", strategy=strategy, **PLAIN_MEAN)[0] as coordinator:
        take_steps(first := join(swarm, coordinator, identity_path=tmp_path / "key"), 8)
        first.opt.close()
        second = join(swarm, coordinator, identity_path=tmp_path / "key")
        second.opt.load_state_dict(first.opt.state_dict())
        take_steps(second, 3)
        assert_same(weights_of(second.model), on_one_machine(first.opt.peer_id, 11))


def test_a_joiner_that_loads_its_old_weights_too_is_refused(swarm, tmp_path):
    with coordinate(tmp_path, strategy="slices")[0] as coordinator:
        take_steps(first := join(swarm, coordinator), 2)
        weights, state = weights_of(first.model), copy.deepcopy(first.opt.state_dict())
        take_steps(first, 4)
        first.opt.close()
        (second := join(swarm, coordinator)).model.load_state_dict(weights)
        with pytest.raises(ConfigError, match="was edited outside"):
            second.opt.load_state_dict(state)


def test_after_a_crash_of_everything_slices_goes_on_from_the_trainers_saved_weights(swarm, tmp_path):
    settings = {"strategy": "slices", **PLAIN_MEAN}
    with coordinate(tmp_path / "run", **settings)[0] as coordinator:
        take_steps(first := join(swarm, coordinator, identity_path=tmp_path / "key"), 12)
        file_of(first, tmp_path).save()
        first.crash()
        with pytest.raises(NetworkError, match="daemon"):
            first.train()
        first.opt.close()
    with coordinate(tmp_path / "run", **settings)[0] as coordinator:
        second = join(swarm, coordinator, identity_path=tmp_path / "key")
        file_of(second, tmp_path).restore()
        take_steps(second, 3)
        assert_same(weights_of(second.model), on_one_machine(first.opt.peer_id, 15))


@pytest.mark.parametrize("has_sent_since", [False, True])
def test_an_error_buffer_comes_back_faded_unless_some_of_it_has_been_sent(swarm, tmp_path, has_sent_since):
    with coordinate(tmp_path / "run", strategy="sparse", error_decay=0.5)[0] as coordinator:
        first, other = join(swarm, coordinator, identity_path=tmp_path / "key"), join(swarm, coordinator)
        take_steps(first, 4)
        file_of(first, tmp_path).save()
        error, moments = error_of(first), moments_of(first)
        other.catch_up(1)
        (first if has_sent_since else other).train(until=lambda trainer: trainer.opt.global_step == 2)
        first.opt.close()
        second = join(swarm, coordinator, identity_path=tmp_path / "key")
        file_of(second, tmp_path).restore()
        assert error.any() and torch.equal(error_of(second), error * (0 if has_sent_since else 0.5))
        torch.testing.assert_close(moments_of(second), moments)


def test_a_download_keeps_the_inner_optimizer_until_it_is_too_old(swarm, tmp_path, monkeypatch):
    with coordinate(tmp_path, strategy="diloco")[0] as coordinator:
        trainer, other = join(swarm, coordinator), join(swarm, coordinator)
        take_steps(trainer, 4)
        moments = moments_of(trainer)
        monkeypatch.setattr(local_state, "MAX_AGE_STEPS", 1)
        for step, is_kept in ((2, True), (4, False)):
            trainer.manager.inbox.update_sync(Cause.MOVED_ON)
            other.train(until=lambda _, step=step: other.opt.global_step == step)
            wait_until(lambda step=step: coordinator.global_step == step)
            trainer.manager.resync_if_stale()
            assert torch.equal(moments_of(trainer)[0]["exp_avg_sq"], moments[0]["exp_avg_sq"] * is_kept)


def test_another_runs_file_and_a_damaged_one_are_not_used(swarm, tmp_path, caplog):
    with coordinate(tmp_path / "one", strategy="diloco")[0] as coordinator:
        take_steps(first := join(swarm, coordinator), 2)
        file_of(first, tmp_path).save()
    with coordinate(tmp_path / "other", strategy="diloco")[0] as coordinator:
        file_of(second := join(swarm, coordinator), tmp_path).restore()
        path = tmp_path / "local_state.safetensors"
        path.write_bytes(path.read_bytes()[:-100])
        file_of(second, tmp_path).restore()
        assert moments_of(second) == {}
    assert sum("the inner optimizer starts afresh" in text for text in warnings_in(caplog)) == 1


def test_a_stored_file_of_version_1_opens():
    state = in_memory(read_local_state(Path(__file__).with_name("local_state_v1.safetensors")))
    assert (state["step"], state["committed_samples"], float(state["optimizer"][0]["step"])) == (1, 2, 2.0)
    assert state["unsent"]["error"].shape == (6,)


def test_the_command_goes_on_with_its_state_and_deletes_it_at_the_end(organiser):
    coordinator = organiser.coordinator("--strategy=sparse", "--max_steps=100000")
    first = organiser.trainer("volunteer")
    next_step(coordinator)
    first.process.send_signal(signal.SIGTERM)
    first.wait()
    second = organiser.trainer("volunteer")
    assert "Going on with the inner optimizer and error buffer" in second.output
    organiser.command("set", f"--output_dir={organiser.folder}", "--pause").wait()
    end = len(organiser.metrics()) + 5
    assert organiser.command("set", f"--output_dir={organiser.folder}", "--resume", f"--max_steps={end}").wait() == 0
    assert second.wait() == 0
    assert not list((organiser.root / "volunteer").glob("local_state*"))
