"""The real swarm under seeded faults. `python -m simulator --replay SEED` shows what happened in a failure."""

import asyncio
import dataclasses
import inspect
import itertools
import random
import re
import subprocess
import sys
from collections import Counter

import pytest

from hivetrain.protocol.election import Election
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.leader.round_tracker import RoundTracker
from hivetrain.swarm.allreduce.allreduce import AllReduce
from hivetrain.swarm.allreduce.reducer_service import ReducerService
from hivetrain.swarm.election.catch_up_to_lead import CatchUpToLead
from hivetrain.swarm.history import History
from hivetrain.swarm.member.control_stream import ControlStream
from simulator.__main__ import main
from simulator.scale import UPDATE_BYTES, Crowd, int8_partition
from simulator.scenario import FAULT_WEIGHTS, STRATEGIES, draw_scenario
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
        *("restart", "rollback", "flush", "end of the run", "forwarded message", "failed forwarder"),
    ]
    assert [event for event in wanted if reached[event] < 3] == []
    # A peer that gives up is started again, which must not be what heals the runs.
    assert reached["restart after an error"] <= 2


def test_a_seed_replays_exactly_even_in_another_process(capsys):
    assert main(["--replay", "1"]) == 0
    trace = capsys.readouterr().out
    command = [sys.executable, "-m", "simulator", "--replay", "1"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout == trace
    assert trace.count(" COMMIT ") == run_schedule(1).events["commit"] > 5


def test_the_command_spreads_schedules_over_processes():
    command = [sys.executable, "-m", "simulator", "--schedules", "3", "--jobs", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=100)
    assert re.search(r"^3 schedules in \d+ s; 0 failed$", done.stdout, re.MULTILINE)


def does_nothing(method):
    return lambda *arguments: asyncio.sleep(0) if inspect.iscoroutinefunction(method) else []


def averages_only_the_first(reduce):
    return lambda self, job: reduce(self, dataclasses.replace(job, payloads=job.payloads[:1], weights=job.weights[:1]))


def reverses_the_parts(deliver):
    return lambda self, update: deliver(self, dataclasses.replace(update, payloads=update.payloads[::-1]))


def forgets_the_used_samples(data_progress):
    return lambda self: data_progress(self).model_copy(update={"used": ()})


def prefers_the_lighter(merit):
    return lambda self, peer, status: (-status.samples, peer)


def ignores_the_pause(steer):
    return lambda self, settings, halted, *rest: steer(self, settings, False, *rest)


def failures_with(kind, trigger=None, first_seed=0, most=40):
    """The failures among the first schedules whose only fault is of that kind, strikes the leader, and lasts.

    For a bug that few schedules show, `first_seed` skips ahead to one that is known to.
    """

    def is_wanted(seed):
        scenario = draw_scenario(random.Random(seed))
        fault, *others = scenario.faults
        is_lasting = fault.seconds > 16 if kind == "partition" else not fault.restarts
        is_alone = (fault.kind, others) == (kind, []) and trigger in (None, fault.trigger)
        return (
            is_alone and is_lasting and fault.hits_leader and scenario.standbys == ["all"] and len(scenario.peers) > 3
        )

    seeds = filter(is_wanted, itertools.count(first_seed))
    return (run_schedule(seed).failure or "" for seed in itertools.islice(seeds, most))


@pytest.mark.parametrize(
    ("owner", "method", "mutate", "fault", "complaint"),
    [
        (ReducerService, "_reduce", averages_only_the_first, ["kill"], "is not the mean"),
        (History, "deliver", reverses_the_parts, ["kill"], "applied other bytes"),
        (History, "data_progress", forgets_the_used_samples, ["kill"], "commits a sample twice"),
        (ControlStream, "tick", does_nothing, ["power_cut"], "no commit within"),
        (AllReduce, "_fetch", does_nothing, ["break"], "has not healed"),
        (
            CatchUpToLead,
            "_adopt_commits",
            does_nothing,
            ["power_cut", "commit", 209553],
            "which a survivor had applied",
        ),
        (RoundTracker, "reducer_failed", does_nothing, ["black_hole"], "has stood still"),
        (Election, "_step_down", does_nothing, ["partition"], "has not healed"),
        (Election, "_merit", prefers_the_lighter, ["partition", None, 15778], "lighter"),
        (Election, "_may_claim", does_nothing, ["kill"], "no commit within"),
        (Leader, "steer", ignores_the_pause, ["pause"], "although the run is paused"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, mutate, fault, complaint):
    monkeypatch.setattr(owner, method, mutate(getattr(owner, method)))
    assert any(complaint in failure for failure in failures_with(*fault))


def test_a_round_that_opens_between_two_pauses_may_commit():
    outcome = run_schedule(9877)
    assert outcome.events["fault: pause"] >= 2
    assert not outcome.failure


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


def test_the_leaders_bytes_grow_no_faster_than_the_peers(monkeypatch):
    # The trainers' machines would take a minute, so stand-ins send their messages, which must come to the same.
    with_trainers = Crowd(40).run_round()
    monkeypatch.setattr("simulator.scale._MOST_CONTRIBUTIONS", 0)
    same, few, many = (Crowd(peers).run_round() for peers in (40, 100, 1000))
    assert same.bytes_in + same.bytes_out == pytest.approx(with_trainers.bytes_in + with_trainers.bytes_out, abs=100)
    assert many.bytes_in + many.bytes_out <= 12 * (few.bytes_in + few.bytes_out)


def test_a_model_of_70_billion_parameters_commits_within_the_message_limits():
    assert Crowd(2, int8_partition(70 * 10**9)).run_round().parts > 68_000
