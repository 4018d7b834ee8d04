"""Whole runs in which some peers are on the CPU and some on CUDA, as the commands that users start."""

import re

import pytest

from tests.support.commands import Command
from tests.support.organiser import Organiser
from tests.support.simulated_cuda import is_simulated
from tests.support.swarm import ROOT

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(300)]

STEPS = 30


@pytest.fixture
def organiser(warm, tmp_path):
    # A forked process may be unable to use a real card.
    with Organiser(warm if is_simulated() else Command, tmp_path) as commands:
        yield commands


@pytest.mark.parametrize(
    ("run_flags", "trainer_flags"),
    [
        pytest.param([], [], id="defaults"),
        pytest.param(
            ["--optimizer=lamb", "--learning_rate=0.1", "--eval_device=cuda"], ["--precision=fp16"], id="lamb"
        ),
        pytest.param(["--optimizer=muon", "--learning_rate=0.02"], [], id="muon"),
        pytest.param(["--replica_device=cuda"], [], id="coordinator on the card"),
        pytest.param([f"--config={ROOT}/configs/diloco.yaml"], ["--offload_optimizer"], id="diloco"),
        pytest.param(
            [f"--config={ROOT}/configs/sparse.yaml", "--replica_device=cuda"], ["--gradient_checkpointing"], id="sparse"
        ),
        pytest.param([f"--config={ROOT}/configs/slices.yaml"], ["--precision=fp32"], id="slices"),
    ],
)
def test_a_cuda_trainer_stays_one_replica_with_peers_on_the_cpu(organiser, run_flags, trainer_flags):
    coordinator = organiser.coordinator(f"--max_steps={STEPS}", "--min_peers=2", *run_flags)
    on_card = organiser.trainer("card", "--device=auto", *trainer_flags)
    on_cpu = organiser.trainer("cpu")
    assert [command.wait() for command in (on_card, on_cpu, coordinator)] == [0, 0, 0]

    assert "on cuda:0" in on_card.output
    # At the last step, if not before, each compares its weights and optimizer state with the coordinator's.
    assert not re.search("state again|not the run's|did not match", on_card.output + on_cpu.output)
    assert organiser.progress(STEPS).contributors.keys() == {on_card.peer_id, on_cpu.peer_id}
    lines = organiser.metrics()
    assert len(lines) == STEPS and lines[-1]["loss"] < lines[0]["loss"] - 1
