"""The plan's guess at a recipe's loss is near what the benchmarks measured, on text that it was not fitted to."""

from dataclasses import replace

import pytest

from benchmarks.token_rows import INT4, SLICES, SPARSE, STREAMING, TERNARY
from hivetrain.config.run import RunSettings
from hivetrain.plan.sample_cost import extra_loss

# The mean losses of two seeds, from docs/performance.md.
ONE_MACHINE = 1.3185


@pytest.mark.parametrize(
    ("run", "loss"),
    [
        (SPARSE, 1.4155),
        (TERNARY, 1.4155),
        (INT4, 1.3775),
        (SLICES, 1.4545),
        (replace(SPARSE, peers=16), 1.498),
        (replace(SPARSE, late_steps=10), 1.4395),
        (replace(INT4, late_steps=5), 1.3965),
        (replace(STREAMING, late_steps=15), 1.4375),
    ],
)
def test_the_guess_is_within_a_quarter_of_the_measured_gap(run, loss):
    settings = RunSettings(run_id="test", **run.run)
    guess = extra_loss(settings, "muon", run.peers, run.local_steps, run.rounds, run.late_steps / run.local_steps)
    assert guess == pytest.approx(loss / ONE_MACHINE - 1, rel=0.25)
