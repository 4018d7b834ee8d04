"""`hivetrain.Coordinator`, with peers of the library."""

import json
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file

import hivetrain
from hivetrain.errors import ConfigError, MismatchError
from tests.support.fake_hub import REPO, TOKEN, FakeHub, client_constants
from tests.support.swarm import LOOPBACK, Trainer, build_model, loss_of, samples_of, wait_until

HIDDEN = 8


def parts(seed, hidden=HIDDEN):
    model = build_model(seed, hidden)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, {"model": model, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}


def coordinate(folder, seed=0, hidden=HIDDEN, **settings):
    optimizer, others = parts(seed, hidden)
    run = {"run_id": "own", "target_batch_size": 8, "max_steps": 6, "host_maddrs": LOOPBACK} | settings
    return hivetrain.Coordinator(optimizer, output_dir=folder, **others, **run), others["model"]


def take_part(coordinator, until=None):
    optimizer, others = parts(seed=9)
    joining = {"run_id": "own", "initial_peers": coordinator.addresses, "host_maddrs": LOOPBACK}
    with hivetrain.CollaborativeOptimizer(optimizer, batch_size_per_step=8, **others, **joining) as peer:
        Trainer(others["model"], peer, 8).train(until and (lambda _: peer.global_step >= until))
    return others["model"]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def held_out_loss(model):
    return loss_of(model, samples_of("held out", 0, 8))


def test_an_own_model_gets_metrics_checkpoints_and_pushes(tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    with FakeHub() as hub:
        for name, value in client_constants(hub.url).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        coordinator, model = coordinate(tmp_path, evaluate=held_out_loss, hub_repo=REPO)
        with coordinator:
            assert not coordinator.wait(0) and signal.getsignal(signal.SIGINT) is handler
            trained = take_part(coordinator)
            assert coordinator.wait() and coordinator.finished and coordinator.global_step == 6
        pushed = hub.download("step-6", tmp_path / "pushed")
    for weights in (model.state_dict(), load_file(pushed / "model.safetensors")):
        torch.testing.assert_close(weights, trained.state_dict(), rtol=0, atol=0)
    assert "library_name: pytorch" in (pushed / "README.md").read_text()
    assert metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(held_out_loss(trained).item())


@pytest.mark.parametrize("store_checkpoints", [True, False])
def test_a_restart_with_other_initial_weights_goes_on_with_the_runs_weights_and_schedule(tmp_path, store_checkpoints):
    with coordinate(tmp_path, store_checkpoints=store_checkpoints)[0] as coordinator:
        trained = take_part(coordinator, until=3)
    coordinator, model = coordinate(tmp_path, seed=1, store_checkpoints=store_checkpoints)
    with coordinator:
        torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
        take_part(coordinator)
        coordinator.wait()
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx([0.01 * 0.9**n for n in range(6)])
    with pytest.raises(MismatchError, match="another model"):
        coordinate(tmp_path, hidden=9)


def test_no_step_waits_for_an_evaluation_and_no_step_changes_its_model(tmp_path):
    may_finish, sums = threading.Event(), []

    def evaluate(model):
        before = model[0].weight.sum().item()
        may_finish.wait(60)
        sums.append((before, model[0].weight.sum().item()))
        return {"loss": len(sums), "skill": 0.5}

    with coordinate(tmp_path, evaluate=evaluate, eval_interval=2)[0] as coordinator:
        take_part(coordinator)
        wait_until(lambda: coordinator.finished)
        assert not sums
        may_finish.set()
        coordinator.wait()
    assert all(before == after for before, after in sums)
    assert [line.get("eval_loss") for line in metrics(tmp_path)] == [None, 1, None, None, None, 2]
    assert metrics(tmp_path)[-1]["eval_skill"] == 0.5


def test_a_checkpoints_evaluation_displaces_another(tmp_path):
    has_begun = threading.Event()

    def evaluate(model):
        is_the_first = not has_begun.is_set()
        has_begun.set()
        while is_the_first:
            held_out_loss(model)
        return held_out_loss(model)

    settings = {"eval_interval": 3, "save_checkpoint_step_interval": 5}
    with coordinate(tmp_path, evaluate=evaluate, **settings)[0] as coordinator:
        take_part(coordinator, until=3)
        assert has_begun.wait(60)
        take_part(coordinator)
        coordinator.wait()
    assert [line["step"] for line in metrics(tmp_path) if "eval_loss" in line] == [5, 6]


def test_an_evaluation_that_fails_does_not_stop_the_run(tmp_path, caplog):
    with coordinate(tmp_path, evaluate=lambda model: 1 / 0, eval_interval=2)[0] as coordinator:
        take_part(coordinator)
        coordinator.wait()
    assert len(metrics(tmp_path)) == 6 and "Cannot evaluate step 6 (ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"hub_rep": "a/b"}, "did you mean hub_repo"), ({"target_batch_size": None}, "target_batch_size is missing")],
)
def test_a_bad_setting_is_named(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        coordinate(tmp_path, **settings)
