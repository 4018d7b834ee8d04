"""The state machines under seeded faults. `python -m simulator --replay SEED` shows what happened in a failure."""

import dataclasses
from collections import Counter

import pytest

from hivetrain.protocol.commit import PartRecord, Term
from hivetrain.protocol.election import Election
from hivetrain.protocol.leader.actions import Decide
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.member import Fetch, Member
from hivetrain.protocol.messages import Contact, Plan, Reduced
from hivetrain.protocol.partition import Partition
from hivetrain.protocol.reducer import Reducer
from simulator.__main__ import main
from simulator.leading import make_entry
from simulator.replica import GENESIS
from simulator.scale import UPDATE_BYTES, Crowd
from simulator.scenario import FAULT_WEIGHTS
from simulator.world import run_schedule

SEEDS = range(500)


def test_the_invariants_hold_in_schedules_that_reach_every_fault_and_every_recovery():
    outcomes = [run_schedule(seed) for seed in SEEDS]
    assert {outcome.seed: outcome.failure for outcome in outcomes if outcome.failure} == {}
    reached = Counter(event for outcome in outcomes for event in outcome.events)
    recoveries = [
        *("re-deal", "abandoned round", "expulsion", "fetch", "deposit", "takeover", "clean failover"),
        *("hand-over", "giving way", "fork dropped", "restart from disk", "rollback"),
    ]
    wanted = [*(f"fault: {kind}" for kind in FAULT_WEIGHTS), *recoveries]
    assert [event for event in wanted if reached[event] < 3] == []
    # A stranded peer gets outside help, which must not be what heals the runs.
    assert reached["stranded"] <= len(SEEDS) // 100


def test_a_seed_replays_exactly(capsys):
    traces = []
    for _ in range(2):
        assert main(["--replay", "7"]) == 0
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert traces[0].count(" COMMIT Commit(") == run_schedule(7).events["commit"] > 0


def test_a_member_fetches_a_part_once_its_reducer_has_gone_on_to_a_later_round():
    """Only about one schedule in 600 gets here."""
    member, reducer = Member("m", GENESIS, Partition(4096, 4096, 4096)), Contact(peer="r", addresses=())
    same = {"revision": 0, "contributors": ("r",), "dropped": (), "reducers": (reducer,), "part_values": 4096}
    member.planned(Plan(round=1, parent=GENESIS, deal=(0,), **same), 0)
    entry = make_entry(GENESIS, Term(), Decide(1, ("r",), 4096, (PartRecord(hash=bytes(32), absent=()),), ()), 2)
    assert member.committed(entry, 0) == []
    member.planned(Plan(round=2, parent=entry.head, deal=(0,), **same), 0)
    actions = member.reduced("r", Reduced(round=2, part=0, absent=()), bytes(32), memoryview(b""))
    assert actions == [Fetch(entry, (0,), (reducer,))]


def hides_the_absent(reduce):
    return lambda *arguments: dataclasses.replace(reduce(*arguments), absent=())


def shuffles_the_parts(deliver):
    return lambda self: [dataclasses.replace(update, payloads=update.payloads[::-1]) for update in deliver(self)]


def prefers_the_lighter(merit):
    return lambda self, peer, standing: (-standing.samples, peer)


def does_nothing(method):
    return lambda *arguments: []


@pytest.mark.parametrize(
    ("machine", "method", "mutate", "complaint"),
    [
        (Reducer, "_reduce", hides_the_absent, "is not the mean"),
        (Member, "_deliver", shuffles_the_parts, "applied other bytes"),
        (Leader, "reducer_failed", does_nothing, "has stood still"),
        (Election, "_give_way", does_nothing, "has not healed"),
        (Election, "_merit", prefers_the_lighter, "lighter"),
        (Election, "survivors_past", does_nothing, "which a survivor had applied"),
        (Election, "_may_claim", does_nothing, "no commit within"),
    ],
)
def test_a_broken_machine_is_caught(monkeypatch, machine, method, mutate, complaint):
    monkeypatch.setattr(machine, method, mutate(getattr(machine, method)))
    # Few schedules show that one, and the first of them is far in.
    first = 744 if method == "survivors_past" else 0
    assert any(complaint in (run_schedule(seed).failure or "") for seed in range(first, 3000))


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
