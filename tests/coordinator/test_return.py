"""A founder that comes back to a run which others have led meanwhile."""

import json
from pathlib import Path

import pytest

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.config.addresses import read_peer_id, secret_of, with_secret
from tests.support.organiser import next_step

SAVING = ["--save_checkpoint_step_interval=10", "--keep_checkpoints=1000"]


@pytest.fixture
def standby_leads(organiser):
    founder = organiser.coordinator(*SAVING, organiser.name_the_standby())
    standby, trainer = organiser.standby(*SAVING), organiser.trainer("trainer")
    founder.expect("step 25,")
    founder.kill()
    standby.expect("leads the run now")
    return standby, trainer


@pytest.mark.parametrize("flags", [[], ["--standbys=none"]], ids=["without the flag", "with no standby"])
def test_it_takes_the_run_back_whatever_standbys_it_now_names(organiser, standby_leads, flags):
    standby, trainer = standby_leads
    founder = organiser.coordinator(*SAVING, *flags)
    standby.expect("Handing the run back")
    founder.expect("leads the run now")
    assert next_step(founder) > 25
    assert "state again" not in trainer.output
    if not flags:
        founder.kill()
        standby.expect("(?s)leads the run now.*This peer leads the run now")


def test_an_end_that_the_run_has_passed_is_refused(organiser, standby_leads):
    standby, _ = standby_leads
    last = next_step(standby) + 1
    standby.expect(f"step {last + 20},")
    founder = organiser.coordinator(*SAVING, f"--max_steps={last}", wait=False)
    assert founder.wait() == 2
    assert "which is past max_steps" in founder.output


def test_an_order_given_while_it_was_stopped_outranks_the_standbys_own_rollback(organiser, standby_leads):
    standby, trainer = standby_leads
    order = ["rollback", f"--output_dir={organiser.folder}"]
    address = standby.expect(r"--initial_peers (\S+)")[1]
    assert organiser.command(*order, "--step=20", f"--initial_peers={address}").wait() == 0
    assert organiser.command(*order, "--step=10").wait() == 0
    founder = organiser.coordinator(*SAVING)
    trainer.expect(r"(?s)rolled back, and is at step 20\b.*rolled back, and is at step 10\b")
    assert "Resuming at step 10" in founder.output


def test_its_log_has_no_gap_though_the_trainer_that_leads_joined_later(organiser):
    founder = organiser.coordinator(*SAVING, "--standbys=all")
    first, founders_address = organiser.trainer("first"), organiser.address
    founder.expect("step 25,")
    founder.kill()
    first.expect("leads the run now")
    book = json.loads((organiser.folder / "state" / "members.json").read_text())
    (member,) = book["members"]
    organiser.address = with_secret(f"{member['addresses'][0]}/p2p/{member['peer']}", secret_of([founders_address]))
    second = organiser.trainer("second")
    first.process.terminate()
    second.expect("leads the run now")

    founder = organiser.coordinator(*SAVING)
    assert organiser.address == founders_address
    second.expect(f"{read_peer_id(founders_address)} leads the run now")
    next_step(founder)
    assert organiser.metrics()[0]["step"] == 1
    assert organiser.command("rollback", f"--output_dir={organiser.folder}", "--step=20").wait() == 0


def test_a_trainer_that_ends_the_run_keeps_the_model(organiser):
    founder = organiser.coordinator("--standbys=all", "--max_steps=70")
    trainer = organiser.trainer("trainer")
    founder.expect("step 5,")
    founder.kill()
    assert trainer.wait() == 0
    progress = open_checkpoint(Path(trainer.expect(r"send the organiser the model in (\S+)")[1])).progress
    assert (progress.step, progress.contributors) == (70, {trainer.peer_id: 70 * 16})


def test_it_starts_again_by_itself_if_the_leader_goes_before_it_has_the_state(organiser, standby_leads):
    standby, trainer = standby_leads
    address = standby.expect(r"--initial_peers (\S+)")[1]
    trainer.kill()
    order = ["rollback", f"--output_dir={organiser.folder}", "--step=10", f"--initial_peers={address}"]
    assert organiser.command(*order).wait() == 0
    founder = organiser.coordinator(*SAVING, wait=False, stall_downloads=True)
    founder.expect("downloading the run's state again")
    standby.kill()
    founder.expect("Going on from what .* holds")
    organiser.trainer("trainer")
    assert next_step(founder) > 20


def test_it_goes_on_after_its_damaged_manifest_has_been_moved_away(organiser):
    founder, trainer = organiser.coordinator(*SAVING), organiser.trainer("trainer")
    founder.expect("step 24,")
    for command in (trainer, founder):
        command.kill()
    (organiser.folder / "state" / "run.json").unlink()
    last = organiser.metrics()[-1]["step"] + 25
    founder, trainer = organiser.coordinator(*SAVING, f"--max_steps={last}"), organiser.trainer("trainer")
    assert (founder.wait(), trainer.wait()) == (0, 0)
    assert len(organiser.metrics()) == last
