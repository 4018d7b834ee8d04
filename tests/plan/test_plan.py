"""`hivetrain plan`, from its flags to what it prints."""

import itertools
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plan_rows import GROUPS
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.plan import PlanArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import ConfigError
from hivetrain.plan import peer_speed
from hivetrain.plan.run import make_plan, run_plan
from hivetrain.plan.workload import size_up
from hivetrain.tasks.own import Task
from tests.support.swarm import ROOT


class Gated(Task):
    """Its path depends on its values, so it cannot run on the meta device."""

    def build_model(self):
        return torch.nn.Linear(8, 8)

    def batch(self, seeds):
        return torch.ones(len(seeds), 8)

    def loss(self, model, batch):
        return model(batch)[batch.nonzero(as_tuple=True)].mean()


def config(name):
    return ["--config", str(ROOT / "configs" / f"{name}.yaml")]


def arguments(name, flags=""):
    usual = ["--peers=4", "--bandwidth=20"]
    return parse_arguments(PlanArguments, [*(config(name) if name else []), *usual, *flags.split()])


@pytest.fixture
def no_tokenizers(monkeypatch):
    def fail(name, special_tokens):
        raise ConfigError("offline")

    monkeypatch.setattr("hivetrain.plan.workload.find_tokenizer", fail)


@pytest.mark.parametrize(
    ("name", "flags", "strategy", "reason"),
    [
        ("tiny", "--samples_per_second 2", "gradients", "Peers compute 93%"),
        ("tiny", "--samples_per_second 100 --target_batch_size 512 --optimizer muon", "gradients", "times as soon"),
        ("tiny", "--samples_per_second 100 --max_steps 5000 --optimizer muon --bandwidth 5", "diloco", "as soon"),
        ("tiny", "--samples_per_second 1e6 --max_steps 20", "gradients", "faster links, a longer run"),
        (
            "tiny",
            "--samples_per_second 100 --target_batch_size none --window_seconds 0.3 --max_steps 5000 --bandwidth 5",
            "diloco",
            "times as soon",
        ),
        ("sparse", "--samples_per_second 200 --bandwidth 1000 --batch_size_lead 100", "sparse", "times as soon"),
    ],
)
def test_the_coordinator_takes_every_rows_flags_and_they_give_that_row(name, flags, strategy, reason):
    given = arguments(name, flags)
    plan = make_plan(given)
    assert plan.recommendation.option.arguments.strategy == strategy
    assert reason in plan.recommendation.reason
    pairs = zip(flags.split()[::2], flags.split()[1::2], strict=True)
    own = [word for pair in pairs if pair[0] not in ("--samples_per_second", "--bandwidth") for word in pair]
    for option in (plan.recommendation.option, *plan.others):
        coordinator = parse_arguments(CoordinatorArguments, [*config(name), *own, *option.flags])
        assert coordinator.model_dump() == option.arguments.model_dump()
        assert not coordinator.unread()


def test_slower_links_get_more_local_steps_or_fewer_values_and_cost_more_loss():
    flags = "--samples_per_second 100 --max_steps 50000 --optimizer muon"
    plans = [make_plan(arguments("tiny", f"{flags} --bandwidth {mbps}")) for mbps in (10, 1, 0.1)]
    for strategy in ("diloco", "sparse"):
        options = [next(each for each in plan.others if each.arguments.strategy == strategy) for plan in plans]
        for faster, slower in itertools.pairwise(options):
            assert slower.round.member.sent / slower.round.samples < faster.round.member.sent / faster.round.samples
            assert slower.extra_loss > faster.extra_loss > 0


def test_other_strategies_keep_the_runs_samples_and_each_steps():
    plan = make_plan(arguments("tiny", "--tflops 0.02 --target_batch_size 256 --max_steps 3000"))
    assert [option.arguments.strategy for option in plan.others] == ["gradients", "diloco", "sparse", "slices"]
    for settings in (option.arguments for option in plan.others[1:]):
        assert settings.target_batch_size * settings.max_steps == pytest.approx(256 * 3000, rel=0.01)
        assert settings.local_batch_size == 64


def test_it_prints_a_table_and_ends_with_the_flags_that_the_json_has(capsys):
    run_plan(arguments("tiny", "--samples_per_second 100 --json"))
    fields = json.loads(capsys.readouterr().out)
    run_plan(arguments("tiny", "--samples_per_second 100"))
    text = capsys.readouterr().out
    assert fields["parameters"] == {"trained": 492_160, "frozen": 0}
    assert fields["speed"] == {"samples_per_second": 100, "source": "given"}
    assert all(f"\n{strategy} " in text for strategy in ("diloco", "sparse", "slices"))
    assert text.splitlines()[-1].split() == fields["recommended"]["flags"]


def test_a_small_model_is_timed_here_unless_told_not_to(monkeypatch):
    monkeypatch.setattr(peer_speed, "_TIMING_SECONDS", 0)
    assert make_plan(arguments("tiny", "--batch_size_per_step 1")).speed.source == "measured"
    assert make_plan(arguments("tiny", "--measure False")).speed.source == "estimated"


def test_a_model_that_fits_no_machine_is_planned_but_not_timed():
    model = '{"model_type":"llama","hidden_size":262144,"num_hidden_layers":2}'
    plan = make_plan(arguments("tiny", f"--model {model}"))
    assert plan.trained_values > 5e11 and plan.speed.source == "estimated"
    with pytest.raises(ConfigError, match=r"timing this model takes about .* GB"):
        make_plan(arguments("tiny", f"--model {model} --measure"))


def test_a_node_of_cards_shares_the_state_and_has_the_speed_that_is_given_for_a_peer():
    flags = '--model {"model_type":"llama","hidden_size":1024,"num_hidden_layers":64} --samples_per_second 10'
    card, node = (make_plan(arguments("tiny", f"{flags} --cards {cards}")) for cards in (1, 8))
    assert node.speed.speed.batch_size == 8 * card.speed.speed.batch_size
    assert node.speed.speed.batch_size / node.speed.speed.batch_seconds == pytest.approx(10)
    assert card.given.memory.model / 8 < node.given.memory.model < card.given.memory.model / 7
    assert node.given.memory.activations == card.given.memory.activations


def test_muon_takes_less_memory_and_the_time_of_its_products(tmp_path):
    flags = "--tflops 1 --strategy diloco --local_batch_size 64 --bandwidth 1e5 --target_batch_size 4096"
    adamw, muon = (make_plan(arguments("tiny", f"{flags} --optimizer {name}")) for name in ("adamw", "muon"))
    workload = size_up(arguments("tiny", "--optimizer muon").job_settings(), tmp_path)
    optimizer = workload.task.build_optimizer(model := workload.task.build_model(True))
    workload.task.loss(model, workload.task.batch(range(2)))[0].backward()
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    assert workload.muon_flops == counter.get_total_flops()
    moments = sum(each.nbytes for state in optimizer.state.values() for each in state.values() if each.ndim)
    assert adamw.given.memory.model - muon.given.memory.model == 8 * workload.trained_values - moments
    # A peer takes 16 local steps in a round.
    longer = muon.given.round.seconds - adamw.given.round.seconds
    assert longer == pytest.approx(16 * muon.speed.speed.muon_seconds, rel=0.3)


def test_the_trace_agrees_with_the_rule_of_six_flops_a_weight(tmp_path):
    workload = size_up(arguments("tiny").job_settings(), tmp_path)
    assert workload.flops == pytest.approx(6 * 492_160 * 16 * 64, rel=0.1)
    assert 20e6 < workload.activation_bytes < 50e6


@pytest.mark.parametrize(("name", "assumed"), [("xlm", "did not load"), ("mnist", "not fetched"), ("albert", None)])
def test_data_on_the_hub_is_not_fetched_and_what_stands_in_is_stated(name, assumed, no_tokenizers, tmp_path):
    workload = size_up(arguments(name).job_settings(), tmp_path)
    assert workload.activation_bytes
    assert [assumed in line for line in workload.assumptions] == ([True] if assumed else [])


def test_only_an_adapter_travels(pretrained):
    plan = make_plan(
        arguments("distilgpt2-lora", f"--model {pretrained} --sequence_length 16 --lora_rank 1 --tflops 1")
    )
    assert 0 < plan.trained_values < plan.frozen_values / 5
    assert plan.given.round.client.sent < 2 * plan.trained_values


def test_a_task_of_ones_own_that_cannot_be_traced_is_still_planned(monkeypatch):
    monkeypatch.setattr("hivetrain.tasks.own.import_named", lambda name: Gated)
    plan = make_plan(arguments(None, "--run_id own --task mine:Gated --target_batch_size 64 --tflops 1"))
    assert plan.trained_values == 72 and "cannot be traced" in plan.assumptions[0]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--bandwidth 0.5", "under 1 Mbit/s"),
        ("--peers 5 --samples_per_second 1", "fewer than there are peers"),
        ("--window_seconds 1 --samples_per_second 0.1 --bandwidth 1000 --overlap", "outlasts the window"),
        ("--clients 4 --coordinator_mbps 1 --samples_per_second 1e5", "--coordinator_mbps"),
    ],
)
def test_it_warns_of_what_the_run_would_meet(flags, warning):
    plan = make_plan(arguments("tiny", f"--samples_per_second 10 {flags}"))
    assert any(warning in line for line in plan.warnings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--peers 0", "--peers: '0' will not do"),
        ("--bandwidth nan", "--bandwidth: 'nan' will not do"),
        ("--clients 5", "lower it, or raise --peers"),
        ("--min_peers 5", "would wait for 5 trainers"),
        ("--tflops 1 --measure", "keep one of them"),
    ],
)
def test_bad_input_gets_one_line(flags, message):
    with pytest.raises(ConfigError, match=message) as caught:
        arguments("tiny", flags)
    assert str(caught.value).isprintable()


def test_the_peers_and_their_links_must_be_stated():
    with pytest.raises(ConfigError, match="--bandwidth is missing; say each one's link"):
        parse_arguments(PlanArguments, [*config("tiny"), "--peers=4"])


def test_the_benchmarks_flags_are_accepted_and_cover_each_strategy_on_two_links():
    cases = [arguments("tiny", f"{shared} {run}") for _, shared, runs in GROUPS for run in runs]
    for strategy in ("gradients", "diloco", "sparse", "slices"):
        assert len({case.bandwidth for case in cases if case.strategy == strategy}) >= 2
