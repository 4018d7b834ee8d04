"""What an organiser is told when the Hub or the disk refuses the run's work."""

import shlex
from pathlib import Path

import pytest

from tests.support.commands import SMALL_RUN
from tests.support.fake_hub import REPO, FakeHub, Reply

ADDRESS = "/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


@pytest.mark.parametrize("is_stopped", [False, True], ids=["at the end", "at a stop signal"])
def test_a_failed_last_push_exits_1_and_prints_the_command_that_pushes_later(organiser, is_stopped):
    with FakeHub() as hub:
        hub.faults["commit"].extend([Reply(403, {"error": "Private repository storage limit reached"})] * 100)
        flags = [f"--max_steps={100_000 if is_stopped else 2}", f"--hub_repo={REPO}"]
        coordinator = organiser.coordinator(*flags, hub_url=hub.url, seconds_to_push=3)
        organiser.trainer("a")
        coordinator.expect("step 2,")
        if is_stopped:
            coordinator.process.terminate()
        assert coordinator.wait() == 1
        assert "storage limit reached" in coordinator.output and not hub.tags

        hub.faults.clear()
        words = shlex.split(coordinator.expect("push it later with: hivetrain (.*)")[1])
        assert organiser.command(*words, hub_url=hub.url).wait() == 0
        assert hub.tags.keys() == {Path(words[1]).name}


def test_a_run_that_began_from_the_hub_can_restart_before_its_own_first_push(organiser):
    with FakeHub() as hub:
        first = organiser.coordinator("--max_steps=2", f"--hub_repo={REPO}", name="first", hub_url=hub.url)
        assert (organiser.trainer("a").wait(), first.wait()) == (0, 0)
        flags = ["--max_steps=100000", f"--hub_repo={REPO}", f"--resume_from=hf://{REPO}"]
        second = organiser.coordinator(*flags, "--save_checkpoint_step_interval=2", hub_url=hub.url)
        second.expect("Pushed step 2")
        organiser.trainer("b")
        second.expect("Saved .*step-4")
        second.kill()
        assert hub.tags.keys() == {"step-2"}
        organiser.coordinator(*flags, hub_url=hub.url).expect("Pushed step")


@pytest.mark.parametrize("words", [["coordinator", *SMALL_RUN], ["trainer", f"--initial_peers={ADDRESS}"]])
def test_a_full_disk_is_no_reason_for_another_folder(organiser, words):
    command = organiser.command(*words, f"--output_dir={organiser.folder}", full_folder=organiser.folder)
    assert command.wait() == 2
    command.expect("No space left on device.* free some space, and run the same command again")
