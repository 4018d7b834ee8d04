"""What an organiser is told when the Hub or the disk refuses the run's work."""

import shlex

import pytest

from tests.support.commands import SMALL_RUN
from tests.support.fake_hub import REPO, FakeHub, Reply

ADDRESS = "/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


def test_a_failed_last_push_exits_1_and_prints_the_command_that_pushes_later(organiser):
    with FakeHub() as hub:
        hub.faults["commit"].extend([Reply(403, {"error": "Private repository storage limit reached"})] * 100)
        coordinator = organiser.coordinator("--max_steps=2", f"--hub_repo={REPO}", hub_url=hub.url, seconds_to_push=3)
        assert (organiser.trainer("a").wait(), coordinator.wait()) == (0, 1)
        assert "storage limit reached" in coordinator.output and not hub.tags

        hub.faults.clear()
        words = shlex.split(coordinator.expect("push it later with: hivetrain (.*)")[1])
        assert organiser.command(*words, hub_url=hub.url).wait() == 0
        assert hub.tags.keys() == {"step-2"}


@pytest.mark.parametrize("words", [["coordinator", *SMALL_RUN], ["trainer", f"--initial_peers={ADDRESS}"]])
def test_a_full_disk_is_no_reason_for_another_folder(organiser, words):
    command = organiser.command(*words, f"--output_dir={organiser.folder}", full_folder=organiser.folder)
    assert command.wait() == 2
    command.expect("No space left on device.* free some space, and run the same command again")
