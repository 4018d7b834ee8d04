"""The coordinator and its trainers, as the processes that users start."""

import json
import re
import shutil
import signal
from contextlib import ExitStack

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.coordinator.run import run_coordinator
from tests.support.checkpoints import names_in
from tests.support.commands import LOOPBACK, SMALL_RUN, Command
from tests.support.fake_hub import REPO, TOKEN, FakeHub, LostReply
from tests.support.wandb_files import offline_runs

pytestmark = pytest.mark.timeout(300)


class Organiser:
    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack

    def coordinator(self, *flags):
        return self._stack.enter_context(Command("coordinator", *SMALL_RUN, f"--output_dir={self.folder}", *flags))

    def trainer(self, address, name):
        flags = [f"--initial_peers={address}", f"--output_dir={self.folder.with_name(name)}", LOOPBACK]
        return self._stack.enter_context(Command("trainer", *flags))

    def metrics(self):
        """The whole lines, having checked that each step has exactly one."""
        *whole, _ = (self.folder / "metrics.jsonl").read_text().split("\n")
        lines = [json.loads(line) for line in whole]
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        return lines

    def progress(self, step):
        return open_checkpoint(self.folder / "checkpoints" / f"step-{step}").progress


@pytest.fixture
def organiser(tmp_path):
    with ExitStack() as stack:
        yield Organiser(tmp_path / "run", stack)


def address_of(coordinator):
    return coordinator.expect(r"python trainer\.py --initial_peers (\S+)\n")[1]


def resumed_step(coordinator):
    return int(coordinator.expect(r"Resuming at step (\d+)\n")[1])


def kill(command):
    command.process.kill()
    command.process.wait()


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
        coordinator = organiser.coordinator(
            *("--max_steps=35", "--save_checkpoint_step_interval=10", "--keep_checkpoints=2"),
            *(f"--hub_repo={REPO}", f"--repo_path={tmp_path / 'newest'}", "--wandb_project=test", "--log_level=debug"),
        )
        trainer = organiser.trainer(address_of(coordinator), "trainer")
        rival = organiser.coordinator()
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
    assert [(row["step"], row["loss"]) for row in wandb_run.rows] == [(line["step"], line["loss"]) for line in lines]

    progress = organiser.progress(35)
    assert names_in(organiser.folder / "checkpoints") == ["step-30", "step-35"]
    assert progress.loss == pytest.approx(sum(x["loss"] * x["samples"] for x in lines[30:]) / samples_in(lines[30:]))
    assert progress.contributors == {trainer.expect(r"Joined at step 0 as (\S+)")[1]: samples_in(lines)}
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
    address = address_of(coordinator)
    trainers = [organiser.trainer(address, name) for name in ("first", "second")]
    coordinator.expect("step 13,")

    for updates_are_lost in (False, True):
        kill(coordinator)
        before = organiser.metrics()
        with (organiser.folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 1')
        if updates_are_lost:
            shutil.rmtree(organiser.folder / "state" / "updates")

        # No more checkpoints, so that every later step has to be replayed.
        coordinator = organiser.coordinator(*flags, "--save_checkpoint_step_interval=1000000")
        assert address_of(coordinator) == address
        step = resumed_step(coordinator)
        assert step >= len(before)
        coordinator.expect(f"step {step + 20},")
        coordinator.expect("2 peers, [0-9.]+ samples/s")
        assert organiser.metrics()[: len(before)] == before
        assert "warning" not in coordinator.output

    coordinator.process.terminate()
    assert coordinator.wait() == 128 + signal.SIGTERM
    lines = organiser.metrics()
    assert sum(organiser.progress(len(lines)).contributors.values()) == samples_in(lines)

    last = len(lines) + 50
    coordinator = organiser.coordinator(*flags, f"--max_steps={last}")
    coordinator.expect(f"Loaded the checkpoint of step {len(lines)}\n")
    assert [command.wait() for command in (coordinator, *trainers)] == [0, 0, 0]
    assert (len(organiser.metrics()), organiser.metrics()[: len(lines)]) == (last, lines)
    for trainer in trainers:
        # At the last step, if not before, each compares its weights and optimizer state with the coordinator's.
        assert not re.search("state again|not the run's", trainer.output)


def test_everything_stops_and_starts_again(organiser, capsys):
    coordinator = organiser.coordinator("--save_checkpoint_step_interval=5", "--keep_checkpoints=1000")
    address = address_of(coordinator)
    trainer = organiser.trainer(address, "trainer")
    coordinator.expect("step 7,")
    for command in (trainer, coordinator):
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
        assert not command.survivors()
    before = organiser.metrics()
    stopped = organiser.progress(len(before))

    # The worst case: the last checkpoint is damaged, and nobody has the steps since the one before it.
    (organiser.folder / "checkpoints" / f"step-{stopped.step}" / "model.safetensors").write_bytes(b"")
    shutil.rmtree(organiser.folder / "state" / "updates")
    (organiser.folder / "state" / "members.json").unlink()
    earlier = (stopped.step - 1) // 5 * 5
    last = stopped.step + 10

    coordinator = organiser.coordinator(f"--max_steps={last}")
    trainer = organiser.trainer(address, "trainer")
    assert (coordinator.wait(), trainer.wait()) == (0, 0)
    assert re.search(f"step-{stopped.step} is damaged", coordinator.output)
    assert resumed_step(coordinator) == earlier

    lines = organiser.metrics()
    assert (len(lines), lines[:earlier]) == (last, before[:earlier])
    assert lines[earlier]["loss"] < lines[0]["loss"] - 0.5
    assert organiser.progress(last).contributors == dict.fromkeys(stopped.contributors, samples_in(lines))

    # A run that has ended invites nobody.
    flags = [*SMALL_RUN, f"--output_dir={organiser.folder}", f"--max_steps={last}"]
    run_coordinator(parse_arguments(CoordinatorArguments, flags))
    assert capsys.readouterr().out == ""
    assert organiser.metrics() == lines
