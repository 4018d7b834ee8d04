"""Each strategy's config, from the command line: checkpoints, a killed coordinator, a standby and a rollback."""

import pytest

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from tests.support.organiser import next_step
from tests.support.swarm import ROOT

STRATEGIES = ["diloco", "sparse", "slices"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_config_names_its_strategy_and_nothing_in_vain(strategy):
    settings = parse_arguments(CoordinatorArguments, [f"--config={ROOT}/configs/{strategy}.yaml"]).run_settings()
    assert (settings.strategy, settings.unread()) == (strategy, [])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_outlives_its_coordinator_and_a_rollback(organiser, strategy):
    saving = ["--save_checkpoint_step_interval=10", "--keep_checkpoints=1000"]
    flags = [f"--config={ROOT}/configs/{strategy}.yaml", "--max_steps=none", *saving, organiser.name_the_standby()]
    first, standby, trainer = organiser.coordinator(*flags), organiser.standby(*saving), organiser.trainer("trainer")
    first.expect("step 13,")
    first.kill()
    standby.expect("leads the run now")
    next_step(standby)

    first = organiser.coordinator(*flags)
    first.expect("Loaded the checkpoint of step")
    standby.expect("Handing the run back to its founder")
    first.expect("leads the run now")
    assert "state again" not in trainer.output + first.output
    assert organiser.command("rollback", "--step=10", f"--output_dir={organiser.folder}").wait() == 0
    trainer.expect("state again, because the run was rolled back")
    standby.kill()
    first.process.terminate()
    first.wait()

    last = len(organiser.metrics()) + 25
    first = organiser.coordinator(*flags, f"--max_steps={last}")
    assert (first.wait(), trainer.wait()) == (0, 0)
    assert "did not match" not in trainer.output
    lines = organiser.metrics()
    assert (len(lines), organiser.progress(last).step) == (last, last)
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
