"""A second coordinator, and trainers that come back, as the commands that users start."""

import signal

import pytest

from hivetrain.checkpoints.header import open_checkpoint
from tests.support.fake_hub import REPO, FakeHub
from tests.support.organiser import next_step
from tests.support.swarm import wait_until

SAVING = ["--save_checkpoint_step_interval=20", "--upload_interval=0"]


def pushed_steps(hub):
    return [int(title.split()[-1]) for title in hub.titles]


@pytest.mark.timeout(300)
def test_a_standby_takes_over_the_run_the_checkpoints_and_the_hub_and_gives_them_back(organiser, tmp_path):
    with FakeHub() as hub:
        flags = [*SAVING, f"--hub_repo={REPO}"]
        named = organiser.name_the_standby()
        first = organiser.coordinator(*flags, named, hub_url=hub.url)
        standby = organiser.standby(*flags, hub_url=hub.url)
        trainer = organiser.trainer("trainer")
        wait_until(lambda: hub.titles)
        assert "Pushed" not in standby.output

        first.kill()
        before = organiser.metrics()
        taken_at = int(standby.expect(r"leads the run now, from step (\d+)")[1])
        assert taken_at >= len(before) - 1
        wait_until(lambda: pushed_steps(hub)[-1] > taken_at)

        last = next_step(standby) + 200
        first = organiser.coordinator(*flags, named, f"--max_steps={last}", hub_url=hub.url)
        standby.expect("Handing the run back to its founder")
        assert [command.wait(seconds=200) for command in (first, standby, trainer)] == [0, 0, 0]

    assert pushed_steps(hub) == sorted(set(pushed_steps(hub)))
    published = open_checkpoint(hub.download(f"step-{last}", tmp_path / "from-the-hub")).progress
    assert published.head == organiser.progress(last).head == organiser.progress(last, "standby").head
    losses = [[(line["step"], line["loss"]) for line in organiser.metrics(name)] for name in ("run", "standby")]
    assert losses[0] == losses[1]
    assert len(losses[0]) == last
    assert "state again" not in trainer.output


def test_a_standby_that_the_run_does_not_name_says_how_to_name_it(organiser):
    organiser.coordinator()
    standby = organiser.standby()
    assert f"Restart the first coordinator with --standbys {standby.peer_id}" in standby.output


def test_a_restarted_trainer_rejoins_though_the_first_address_is_gone(organiser):
    coordinator = organiser.coordinator(organiser.name_the_standby())
    standby, trainer = organiser.standby(), organiser.trainer("trainer")
    coordinator.expect("step 5,")
    coordinator.process.send_signal(signal.SIGTERM)
    standby.expect("leads the run now")
    step = next_step(standby)
    trainer.kill()

    restarted = organiser.trainer("trainer")
    assert restarted.peer_id == trainer.peer_id
    assert f"Found the run through {standby.peer_id}" in restarted.output
    assert next_step(standby) > step


def test_an_auxiliary_peer_serves_a_run_to_its_end(organiser):
    coordinator = organiser.coordinator("--max_steps=20")
    auxiliary = organiser.trainer("auxiliary", "--auxiliary", wait=False)
    coordinator.expect(" joined")
    trainer = organiser.trainer("trainer", "--client_mode")
    assert [command.wait() for command in (coordinator, trainer, auxiliary)] == [0, 0, 0]
    auxiliary.expect(r"The run ended at step 20, with [1-9]\d* parts reduced here")
    assert {line["alive_peers"] for line in organiser.metrics()} == {1}
