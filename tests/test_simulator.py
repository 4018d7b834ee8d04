"""The real swarm under seeded faults. `python -m simulator --replay SEED` shows what happened in a failure."""

import subprocess
import sys
from collections import Counter

import pytest

from hivetrain.protocol.leader.leader import Leader
from simulator.__main__ import main
from simulator.scale import UPDATE_BYTES, Crowd
from simulator.scenario import FAULT_WEIGHTS, STRATEGIES
from simulator.world import run_schedule
from tests.support.swarm import ROOT


@pytest.mark.timeout(400)
def test_the_invariants_hold_in_schedules_that_reach_every_fault_and_every_recovery():
    outcomes = [run_schedule(seed) for seed in range(100)]
    assert {outcome.seed: outcome.failure for outcome in outcomes if outcome.failure} == {}
    reached = Counter(event for outcome in outcomes for event in outcome.events)
    wanted = [
        *(f"fault: {kind}" for kind in FAULT_WEIGHTS),
        *(f"strategy: {name}" for name in STRATEGIES),
        *("dropped contributor", "late work", "expulsion", "takeover", "hand-over", "rival leaders", "resync"),
        *("restart", "rollback", "flush", "end of the run"),
    ]
    assert [event for event in wanted if reached[event] < 3] == []
    # A peer that gives up is started again, which must not be what heals the runs.
    assert reached["restart after an error"] <= 2


def test_a_seed_replays_exactly_even_in_another_process(capsys):
    assert main(["--replay", "1"]) == 0
    trace = capsys.readouterr().out
    command = [sys.executable, "-m", "simulator", "--replay", "1"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout == trace
    assert trace.count(" COMMIT ") == run_schedule(1).events["commit"] > 20


def test_a_failure_names_its_seed_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(Leader, "_open_if_due", lambda *arguments: [])
    assert main(["--schedules", "1", "--first_seed", "3", "--jobs", "1"]) == 1
    assert "--replay 3: Violation" in capsys.readouterr().out


def test_a_members_payload_does_not_grow_with_the_peers():
    for peers in (10, 100):
        cost = Crowd(peers).run_round()
        assert cost.parts >= peers
        assert UPDATE_BYTES < max(cost.payload_sent.values()) < 2.1 * UPDATE_BYTES
        assert UPDATE_BYTES < max(cost.payload_received.values()) < 2.1 * UPDATE_BYTES
