"""The one-process simulation gives what plain PyTorch and real peers give."""

import pytest

from benchmarks import links
from benchmarks.job import Job
from benchmarks.simulation import Experiment, simulate
from benchmarks.token_rows import on_real_peers
from benchmarks.trial import run_trial
from tests.support.swarm import ROOT

TEXT = str(ROOT / "LICENSE")


def test_one_peer_under_gradients_is_one_machine():
    work = Job(TEXT, steps=5, batch_size=4, optimizer_name="muon", rate=0.05, turns=1)
    for _ in range(work.steps):
        work.backward()
        work.step_alone()
    simulated = simulate(Experiment("muon", 0.05, steps=5, batch=4), TEXT)
    assert simulated["loss"] == pytest.approx(work.task.held_out_loss(work.model), rel=1e-4)


@pytest.mark.skipif(bool(links.why_unavailable()), reason=str(links.why_unavailable()))
def test_real_peers_reach_the_simulated_loss_and_send_the_simulated_bytes():
    experiment = Experiment("muon", 0.05, steps=6, batch=4, peers=2, local_steps=2, run={"strategy": "diloco"})
    simulated = simulate(experiment, TEXT)
    real = run_trial("benchmarks.curves:in_lockstep", 2, **on_real_peers(experiment, TEXT))[0]
    assert real["loss"] == pytest.approx(simulated["loss"], rel=1e-3)
    # Real peers also send the joiner its fp32 weights.
    least = experiment.fp16_bytes(real["values"]) / simulated["fewer_bytes"] + 4 * real["values"]
    assert least < real["bytes"] < 1.3 * least
