"""`strategy: auto`, from a config to a finished run."""

import json
import logging
from dataclasses import replace

import pytest
import torch

import hivetrain
from hivetrain.config.arguments import BaselineArguments, CoordinatorArguments
from hivetrain.config.plan import PlanArguments
from hivetrain.config.run import RunSettings
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.plan.auto import with_chosen_strategy
from hivetrain.plan.run import make_plan
from hivetrain.storage.state_dir import StateDir
from tests.support.replay import commits_in

AUTO = "--config tiny --strategy auto --optimizer muon --max_steps 5000 --expected_peers 4 --expected_tflops 0.02"
STORED_VERSION_1 = '{"version": 1, "settings": {"strategy": "sparse", "top_k": 64}, "round_factor": 8.0}'


def arguments(folder, flags, command=CoordinatorArguments):
    """`flags` replace those of AUTO that have the same name."""
    pairs = zip(AUTO.split()[::2], AUTO.split()[1::2], strict=True)
    usual = [word for pair in pairs if pair[0] not in flags.split() for word in pair]
    return parse_arguments(command, [*usual, f"--output_dir={folder}", *flags.split()])


@pytest.mark.parametrize(("mbps", "strategy"), [(1000, "gradients"), (5, "diloco"), (0.1, "diloco")])
def test_it_takes_what_plan_recommends_for_the_same_config_and_says_why(tmp_path, caplog, mbps, strategy):
    flags = f"--expected_mbps {mbps} --target_batch_size 512"
    with caplog.at_level(logging.INFO):
        chosen = with_chosen_strategy(arguments(tmp_path, flags))
    option, reason = make_plan(arguments(tmp_path, flags, PlanArguments)).recommendation
    assert (chosen.strategy, chosen.chooses_strategy) == (strategy, False)
    assert chosen.model_dump() == option.arguments.model_dump()
    assert chosen.max_steps * chosen.target_batch_size == pytest.approx(5000 * 512, rel=0.03)
    assert reason in caplog.text and " ".join(option.flags) in caplog.text


def test_a_restart_keeps_the_choice_on_other_links_and_can_lengthen_the_run(organiser):
    flags = ["--strategy=auto", "--optimizer=muon", "--expected_peers=4", "--expected_tflops=0.001"]
    targets = []
    for more in (["--expected_mbps=10", "--max_steps=60"], ["--expected_mbps=1e5", "--max_steps=120"]):
        coordinator = organiser.coordinator(*flags, *more)
        targets.append(coordinator.expect(r"strategy: auto cho\w+ --strategy (diloco|sparse) .*--max_steps (\d+)")[2])
        trainer = organiser.trainer("trainer", wait=False)
        assert (coordinator.wait(), trainer.wait()) == (0, 0)
    commits = commits_in(organiser.folder)
    assert len(commits) == int(targets[1]) == pytest.approx(2 * int(targets[0]), abs=1)
    assert all(commit.outer for commit in commits)


def test_a_stored_choice_opens_and_a_missing_or_damaged_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(StateDir, "read_run", lambda self: "a run")
    with pytest.raises(ConfigError, match="did not begin with strategy: auto"):
        with_chosen_strategy(arguments(tmp_path, ""))
    (path := tmp_path / "auto_strategy.json").write_text(STORED_VERSION_1)
    chosen = with_chosen_strategy(arguments(tmp_path, ""))
    assert (chosen.strategy, chosen.top_k, chosen.target_batch_size, chosen.max_steps) == ("sparse", 64, 512, 625)
    for text in ("{", json.dumps(json.loads(STORED_VERSION_1) | {"version": 2})):
        path.write_text(text)
        with pytest.raises(CheckpointError, match="damaged, or from a later hivetrain"):
            with_chosen_strategy(arguments(tmp_path, ""))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "as in --expected_peers 8 --expected_mbps 20"),
        ("--expected_mbps 5 --top_k 64", "auto decides top_k"),
        ("--expected_mbps 5 --overlap", "auto decides overlap"),
        ("--expected_mbps 5 --resume_from elsewhere", "give the strategy's flags"),
        ("--expected_mbps 5 --min_peers 5", "some of the expected_peers"),
        ("--expected_mbps 0", "--expected_mbps: '0' will not do"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        with_chosen_strategy(arguments(tmp_path, flags))


def test_a_round_that_overshoots_is_not_taken_for_faster_learning(tmp_path):
    plan = make_plan(arguments(tmp_path, "--expected_mbps 20 --expected_peers 64", PlanArguments))
    swollen = replace(plan.given, round=replace(plan.given.round, samples=2048))
    assert swollen.seconds_to_loss == plan.given.seconds_to_loss


def test_long_rounds_keep_a_warm_up_and_the_logged_flags_replace_auto(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        chosen = with_chosen_strategy(arguments(tmp_path, "--expected_mbps 0.5 --expected_tflops 0.1"))
    assert chosen.target_batch_size >= 16 * 64 and chosen.warmup_steps == 3
    logged = caplog.text.partition("auto chooses ")[2].splitlines()[0]
    assert (
        arguments(tmp_path, f"--expected_mbps 0.5 --expected_tflops 0.1 {logged}").model_dump() == chosen.model_dump()
    )


def test_plan_reads_the_config_as_its_coordinator_would(tmp_path):
    given = arguments(
        tmp_path, "--expected_mbps 5 --bandwidth 1000 --expected_clients 2 --measure False", PlanArguments
    )
    assert (given.bandwidth, given.coordinator_mbps, given.clients) == (5, 1000, 2)
    assert make_plan(given).speed.basis == "from the given 0.02 TFLOP/s"


def test_a_standby_and_a_baseline_read_the_same_config_and_choose_nothing(tmp_path):
    address = "/ip4/127.0.0.1/tcp/1/p2p/12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"
    standby = arguments(tmp_path, f"--standby --initial_peers {address}")
    assert not standby.chooses_strategy
    assert (
        standby.in_rounds_of(RunSettings(run_id="tiny", target_batch_size=20 * 64)).save_checkpoint_step_interval == 5
    )
    assert arguments(tmp_path, "", BaselineArguments).run_settings().strategy == "gradients"


def test_a_loop_of_ones_own_is_told_to_name_a_strategy():
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    with pytest.raises(ConfigError, match="name a strategy"):
        hivetrain.CollaborativeOptimizer(optimizer, run_id="own", target_batch_size=4, strategy="auto")
