"""By default, only someone who was given the join line gets in."""

import urllib.request

import pytest

from hivetrain.config.addresses import with_secret, without_secret
from tests.support.organiser import next_step


def refusal_of(organiser, address, name):
    organiser.address, right = address, organiser.address
    trainer = organiser.trainer(name, wait=False)
    organiser.address = right
    assert trainer.wait() == 1
    return trainer.output


def test_the_secret_is_changed_while_the_run_goes_on_and_is_written_nowhere(organiser):
    flags = ["--save_checkpoint_step_interval=5", "--csv", f"--log_file={organiser.folder / 'log'}"]
    coordinator = organiser.coordinator(*flags)
    first, member = organiser.address, organiser.trainer("member")
    assert "this run is private" in refusal_of(organiser, without_secret(first), "stranger")
    assert "not this run's" in refusal_of(organiser, with_secret(without_secret(first), bytes(16)), "stranger")

    change = organiser.command("secret", "--change", f"--output_dir={organiser.folder}")
    organiser.address = second = change.expect(r"--initial_peers (\S+)\s")[1]
    assert change.wait() == 0 and second != first and without_secret(second) == without_secret(first)
    assert "has been changed" in refusal_of(organiser, first, "late")
    newcomer = organiser.trainer("newcomer")
    coordinator.expect_next(r"step \d+,.* 2 peers")
    url = coordinator.expect(r"dashboard is at (\S+)")[1]
    pages = b"".join(urllib.request.urlopen(url + page).read() for page in ("api/v1/run", "metrics"))

    coordinator.process.kill()
    coordinator.process.wait()
    coordinator = organiser.coordinator(*flags)
    assert organiser.address == second and next_step(coordinator)
    for trainer in (member, newcomer):
        trainer.expect("The leader is back")
    assert "has been changed" in refusal_of(organiser, first, "late")
    assert organiser.command("status", organiser.folder).wait() == 0
    coordinator.process.terminate()
    coordinator.wait()
    written = pages + b"".join(path.read_bytes() for path in organiser.folder.rglob("*") if path.is_file())
    assert b"/secret/SECRET" in pages
    assert not any(line.rpartition("/")[2].encode() in written for line in (first, second))


def test_an_open_run_has_no_secret_and_is_defended(organiser):
    from hivetrain.storage.state_dir import StateDir

    coordinator = organiser.coordinator("--admission=open", "--max_steps=2")
    assert "/secret/" not in organiser.address
    assert (organiser.trainer("a").wait(), coordinator.wait()) == (0, 0)
    settings = StateDir(organiser.folder / "state").read_run().manifest.settings
    assert (settings.validators, settings.reducers, settings.clipping) == (["coordinator"], "trusted", "median")


def test_a_trainer_that_waited_through_a_rollback_trains_to_the_new_end(organiser):
    coordinator = organiser.coordinator("--save_checkpoint_step_interval=5", "--keep_checkpoints=1000")
    trainer = organiser.trainer("a")
    while next_step(coordinator) < 12:
        pass
    coordinator.process.terminate()
    coordinator.wait()
    assert organiser.command("rollback", "--step=5", f"--output_dir={organiser.folder}").wait() == 0
    assert (organiser.coordinator("--max_steps=9").wait(), trainer.wait()) == (0, 0)
    assert "The run ended at step 9" in trainer.output


@pytest.mark.parametrize("ending", ["/secret/SECRET", "/secret/3yQ"])
def test_a_secret_that_is_not_whole_is_named(organiser, ending):
    address = f"/ip4/127.0.0.1/tcp/1/p2p/QmTSL1dJhGEbbVAYj4bTcaf7ckXkD7YARSbJJhsCjbgPJa{ending}"
    status = organiser.command("status", f"--initial_peers={address}")
    assert status.wait() == 2 and "copy the whole join line" in status.output
