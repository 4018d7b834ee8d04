"""The coordinator and its trainers, as the processes that users start."""

import re
import shutil
import signal

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.coordinator.run import run_coordinator
from tests.support.checkpoints import names_in
from tests.support.commands import SMALL_RUN, Command
from tests.support.fake_hub import REPO, TOKEN, FakeHub, LostReply
from tests.support.wandb_files import offline_runs

pytestmark = pytest.mark.timeout(300)


def resumed_step(coordinator):
    return int(coordinator.expect(r"Resuming at step (\d+)\n")[1])


def samples_in(lines):
    return sum(line["samples"] for line in lines)


def test_a_run_is_recorded_saved_and_published(organiser, tmp_path, monkeypatch):
    with FakeHub() as hub:
        for name in ("HF_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        hub.faults["commit"].append(LostReply())
        run = ["coordinator", *SMALL_RUN, f"--output_dir={organiser.folder}"]
        flags = [
            *("--max_steps=35", "--save_checkpoint_step_interval=10", "--keep_checkpoints=2"),
            *(f"--hub_repo={REPO}", f"--repo_path={tmp_path / 'newest'}", "--wandb_project=test", "--log_level=debug"),
        ]
        # Started cold, since the Hub's and W&B's clients read their variables on import.
        coordinator = organiser.enter_context(Command(*run, *flags))
        organiser.address = coordinator.expect(r"trainer(?:\.py)? --initial_peers (\S+)\n")[1]
        trainer, rival = organiser.trainer("trainer"), organiser.command(*run)
        assert (rival.wait(), rival.output.count("\n")) == (2, 1)
        assert "another coordinator" in rival.output
        assert (coordinator.wait(), trainer.wait()) == (0, 0)

    assert "this machine only (set --host_maddrs" in coordinator.output
    assert TOKEN not in coordinator.output
    assert not coordinator.survivors(timeout=10)

    lines = organiser.metrics()
    assert len(lines) == 35
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert all(line["samples"] >= 16 and line["alive_peers"] == 1 and line["bytes_sent"] > 0 for line in lines)
    assert lines[0]["learning_rate"] < max(line["learning_rate"] for line in lines) == pytest.approx(0.02)
    (wandb_run,) = offline_runs(organiser.folder)
    for row_key, key in [("loss", "loss"), ("eval loss", "eval_loss"), ("tokens", "tokens")]:
        sent = [(row["step"], row[row_key]) for row in wandb_run.rows if row_key in row]
        assert sent and sent == [(line["step"], line[key]) for line in lines if key in line]

    progress = organiser.progress(35)
    spans = {10: lines[:10], 20: lines[10:20], 30: lines[20:30], 35: lines[30:]}
    losses = {step: sum(x["loss"] * x["samples"] for x in span) / samples_in(span) for step, span in spans.items()}
    kept = sorted({min(losses, key=losses.get), 30, 35})
    assert names_in(organiser.folder / "checkpoints") == [f"step-{step}" for step in kept]
    assert progress.loss == pytest.approx(losses[35])
    assert progress.contributors == {trainer.peer_id: samples_in(lines)}
    assert open_checkpoint(tmp_path / "newest").progress == progress

    assert hub.titles[-1] == "Step 35"
    assert [hub.at(tag).title for tag in hub.tags] == hub.titles
    published = hub.download("step-35", tmp_path / "from-the-hub")
    assert open_checkpoint(published).progress == progress
    text = AutoTokenizer.from_pretrained(published)("the value of the", return_tensors="pt").input_ids
    assert AutoModelForCausalLM.from_pretrained(published)(text, labels=text).loss < lines[0]["loss"] - 1


def test_a_killed_coordinator_goes_on_from_the_step_that_the_run_had_reached(organiser):
    flags = ["--min_peers=2", "--refresh_period=0.2"]
    coordinator = organiser.coordinator(*flags, "--save_checkpoint_step_interval=10")
    address = organiser.address
    trainers = [organiser.trainer(name) for name in ("first", "second")]
    coordinator.expect("step 13,")

    for updates_are_lost in (False, True):
        coordinator.kill()
        before = organiser.metrics()
        with (organiser.folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 1')
        if updates_are_lost:
            shutil.rmtree(organiser.folder / "state" / "updates")

        # No more checkpoints, so that every later step has to be replayed.
        coordinator = organiser.coordinator(*flags, "--save_checkpoint_step_interval=1000000")
        assert organiser.address == address
        step = resumed_step(coordinator)
        # The kill may come after a step is logged and before any trainer hears of it. Only its update then has it.
        unheard = f"warning: Nobody has steps {step + 1} to {step + 1},"
        if updates_are_lost and unheard in coordinator.output:
            before = before[:step]
        assert step >= len(before)
        coordinator.expect(f"step {step + 20},")
        coordinator.expect("2 peers, [0-9.]+ samples/s")
        assert organiser.metrics()[: len(before)] == before
        assert "warning" not in (coordinator.output.replace(unheard, "") if updates_are_lost else coordinator.output)

    coordinator.process.terminate()
    assert coordinator.wait() == 128 + signal.SIGTERM
    lines = organiser.metrics()
    assert sum(organiser.progress(len(lines)).contributors.values()) == samples_in(lines)

    last = len(lines) + 25
    coordinator = organiser.coordinator(*flags, f"--max_steps={last}")
    coordinator.expect(f"Loaded the checkpoint of step {len(lines)}\n")
    assert [command.wait() for command in (coordinator, *trainers)] == [0, 0, 0]
    # The checkpoint of the stop may have been scored since.
    assert all(line.items() <= now.items() for line, now in zip(lines, organiser.metrics(), strict=False))
    assert len(organiser.metrics()) == last
    for trainer in trainers:
        # At the last step, if not before, each compares its weights and optimizer state with the coordinator's.
        assert not re.search("state again|not the run's", trainer.output)


def test_everything_stops_and_starts_again(organiser, capsys):
    coordinator = organiser.coordinator("--save_checkpoint_step_interval=5", "--keep_checkpoints=1000")
    trainer = organiser.trainer("trainer")
    coordinator.expect("step 7,")
    for command in (trainer, coordinator):
        children = command.process.children(recursive=True)
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
        assert not any(child.is_running() for child in children)
    before = organiser.metrics()
    stopped = organiser.progress(len(before))

    # The worst case: the last checkpoint is damaged, and nobody has the steps since the one before it.
    (organiser.folder / "checkpoints" / f"step-{stopped.step}" / "model.safetensors").write_bytes(b"")
    shutil.rmtree(organiser.folder / "state" / "updates")
    (organiser.folder / "state" / "members.json").unlink()
    earlier = (stopped.step - 1) // 5 * 5
    last = stopped.step + 10

    coordinator = organiser.coordinator(f"--max_steps={last}")
    trainer = organiser.trainer("trainer")
    assert (coordinator.wait(), trainer.wait()) == (0, 0)
    assert re.search(f"step-{stopped.step} is damaged", coordinator.output)
    assert resumed_step(coordinator) == earlier

    lines = organiser.metrics()
    assert (len(lines), lines[:earlier]) == (last, before[:earlier])
    assert lines[earlier]["loss"] < lines[0]["loss"] - 0.5
    assert organiser.progress(last).contributors == dict.fromkeys(stopped.contributors, samples_in(lines))

    # A run that has ended invites nobody.
    flags = [
        *SMALL_RUN,
        f"--output_dir={organiser.folder}",
        f"--data={organiser.root / 'text.txt'}",
        f"--max_steps={last}",
    ]
    run_coordinator(parse_arguments(CoordinatorArguments, flags))
    assert capsys.readouterr().out == ""
    assert organiser.metrics() == lines
