"""The three state machines, driven by hand: no sockets, no clock."""

import pytest

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.async_uploads import find_slow
from hivetrain.protocol.commit import Commit, Entry, Head, PartRecord, Share, Statement, Term, Update
from hivetrain.protocol.leader.actions import Decide, Expel, Tell
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.member import Fetch, Member, Seal, ToReducer
from hivetrain.protocol.messages import (
    Abandoned,
    Contact,
    Contribution,
    Hello,
    NextRoundFull,
    Notice,
    Plan,
    Reduced,
    Status,
    Window,
)
from hivetrain.protocol.partition import Partition
from hivetrain.protocol.reducer_inputs import Reducer
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import digest

HEAD = Head(step=5, hash=bytes(32))
PARTS = 3
PARTITION = Partition(values=PARTS * 4096, largest=4096, update_bytes=3000)
TERM = Term(number=1)
ROUND = TERM.first_round("L") + 1
BYTES = memoryview(b"part")
WHOLE = PartRecord(hash=digest(BYTES), absent=())


def evenly(parts, bandwidths):
    able = [index for index, bandwidth in enumerate(bandwidths) if bandwidth != 0]
    return [sum(able[part % len(able)] == index for part in range(parts)) for index in range(len(bandwidths))]


def status(samples=0, base_step=5, sealed_round=0):
    return Status(
        in_sync=True, applied_step=5, held_step=5, samples=samples, base_step=base_step, sealed_round=sealed_round
    )


def leader_of(peers="abc", **settings):
    run = RunSettings(run_id="x", **{"target_batch_size": 30, "max_staleness": 1, **settings})
    leader = Leader("L", run, HEAD, TERM, PARTITION, evenly)
    for peer in "L" + peers:
        hello = Hello(
            public_key=b"", instance=bytes(32), head=None, trains=peer != "L", addresses=("/x",), bandwidth=None
        )
        leader.joined(peer, hello, 0)
        leader.reported(peer, status(), 0)
    return leader


def leader_in_a_round(**settings):
    leader = leader_of(**settings)
    (tell,) = [action for peer in "abc" for action in leader.reported(peer, status(10), 0)]
    return leader, tell.message


def statement(peer, base_step=5):
    positions = ((10 * base_step, 10 * base_step + 10),)
    share = Share(peer=peer, samples=10, weight=10, loss=None, positions=positions, base_step=base_step)
    return Statement(parent=HEAD.hash, round=ROUND, share=share, touched=b"\1", parts_hash=bytes(32))


def reducers_of(plan):
    return "".join(map(plan.reducer_of, range(PARTS)))


def test_a_round_opens_at_the_target_less_the_lead():
    leader = leader_of(batch_size_lead=5)
    assert leader.reported("a", status(24), 0) == []
    (tell,) = leader.reported("b", status(1), 0)
    assert (tell.message.contributors, reducers_of(tell.message)) == (("a", "b"), "abc")


def test_stale_samples_do_not_count():
    assert leader_of().reported("a", status(30, base_step=3), 0) == []
    assert leader_of().reported("a", status(30, base_step=4), 0) != []


def test_it_commits_once_it_has_every_part_and_statement_and_counts_nothing_twice():
    leader, plan = leader_in_a_round()
    for part in range(PARTS):
        assert leader.part_held(plan.reducer_of(part), ROUND, part, WHOLE, 1) == []
    (decision,) = [action for peer in "abc" for action in leader.statement_received(peer, statement(peer), 1)]
    assert decision == Decide(ROUND, ("a", "b", "c"), 4096, (WHOLE,) * PARTS, tuple(map(statement, "abc")))
    assert leader.committed(Head(step=6, hash=bytes(32)), 1) == []
    assert leader.reported("a", status(30), 1) == []
    assert leader.reported("a", status(30, sealed_round=ROUND), 1) != []


def test_a_missing_statement_delays_the_commit_by_the_grace_at_most():
    leader, plan = leader_in_a_round()
    leader.statement_received("a", statement("a"), 0)
    for part in range(PARTS):
        leader.part_held(plan.reducer_of(part), ROUND, part, WHOLE, 1)
    assert leader.tick(timing.GRACE_SECONDS) == []
    assert leader.tick(timing.GRACE_SECONDS + 1.5)[-1].statements == (statement("a"),)


@pytest.mark.parametrize("forged", [statement("b"), statement("a", base_step=2), statement("a", base_step=6)])
def test_a_false_statement_is_refused(forged):
    with pytest.raises(ProtocolError):
        leader_in_a_round()[0].statement_received("a", forged, 0)


def test_only_a_dead_reducers_open_parts_are_dealt_again():
    leader, _ = leader_in_a_round()
    leader.part_held("a", ROUND, 0, WHOLE, 1)
    plan = leader.left("a", 1)[0].message
    assert (plan.round, plan.revision, plan.dropped, reducers_of(plan)) == (ROUND, 1, ("a",), "abc")
    assert reducers_of(leader.left("b", 1)[0].message) == "acc"
    assert leader.left("c", 1) == [Tell(None, Abandoned(round=ROUND))]


def test_a_part_from_a_peer_that_was_not_dealt_it_is_ignored():
    leader, _ = leader_in_a_round()
    leader.part_held("b", ROUND, 0, WHOLE, 1)
    assert reducers_of(leader.left("a", 1)[0].message)[0] != "a"


def test_the_leader_reduces_when_every_reducer_has_failed():
    leader, _ = leader_in_a_round()
    plans = [leader.reducer_failed(peer, ROUND, "why", 1)[-1].message for peer in "abc"]
    assert reducers_of(plans[-1]) == "LLL"


def test_a_silent_member_is_expelled():
    leader = leader_of("ab")
    leader.reported("a", status(), 5)
    assert [(type(action), action.peer) for action in leader.tick(timing.SILENCE_SECONDS + 1)] == [(Expel, "b")]


def plan_of(deal="aab", contributors="abc", revision=0, dropped=""):
    reducers = sorted(set(deal))
    return Plan(
        round=ROUND,
        revision=revision,
        parent=HEAD,
        contributors=tuple(contributors),
        dropped=tuple(dropped),
        reducers=tuple(Contact(peer=peer, addresses=()) for peer in reducers),
        part_values=4096,
        deal=tuple(map(reducers.index, deal)),
    )


def reducer_of(plan, part_bytes=1000):
    reducer = Reducer("a", plan, part_bytes, 120)
    reducer.planned(plan, 0)
    return reducer


def deliver(reducer, peer, part, now=0.0):
    return reducer.received(peer, Contribution(round=ROUND, part=part, weight=ord(peer)), BYTES, now)


def test_parts_are_reduced_one_by_one_and_a_dropped_contributor_stays_in_those_it_delivered():
    reducer = reducer_of(plan_of())
    assert deliver(reducer, "c", 0) + deliver(reducer, "b", 0) + deliver(reducer, "z", 0) == []
    (first,) = deliver(reducer, "a", 0)
    assert (first.part, first.weights, first.absent) == (0, (97, 98, 99), ())
    assert deliver(reducer, "a", 1) + deliver(reducer, "b", 1) + deliver(reducer, "a", 2) == []
    (second,) = reducer.planned(plan_of(revision=1, dropped="c"), 1)
    assert (second.part, second.absent) == (1, (2,))


def test_a_deadline_follows_progress_but_not_parts_out_of_order():
    reducer = reducer_of(plan_of("aaa", "bc"))
    deliver(reducer, "b", 0, now=4)
    deliver(reducer, "c", 2, now=4)
    (first,) = reducer.tick(8)
    assert (first.part, first.absent) == (0, (1,))
    assert [(job.part, job.absent) for job in reducer.tick(10)] == [(1, (0, 1)), (2, (0,))]


def test_a_straggler_is_cut_off_soon_after_the_majority_is_done():
    reducer = reducer_of(plan_of("abb"), part_bytes=10**6)
    deliver(reducer, "a", 0, now=0.1)
    deliver(reducer, "b", 0, now=0.1)
    assert reducer.tick(timing.GRACE_SECONDS) == []
    assert reducer.tick(timing.GRACE_SECONDS + 1)[0].absent == (2,)


def entry_after(head):
    commit = Commit(
        parent=head.hash,
        step=head.step + 1,
        round=ROUND + head.step - HEAD.step,
        contributors=(),
        part_values=4096,
        parts=(WHOLE,) * PARTS,
        shares=(),
        statement_hashes=(),
        touched=b"",
        alive_peers=1,
        groups=(),
        max_grad_norm=None,
    )
    return Entry(commit, Signed(body=commit.to_bytes(), signature=b""))


def hand(member, sender, part, payload=BYTES):
    return member.reduced(sender, Reduced(round=ROUND, part=part, absent=()), digest(payload), payload)


def test_a_member_seals_once_and_sends_again_only_what_was_dealt_again():
    member = Member("c", HEAD, PARTITION)
    assert Seal(plan_of(), 5) in member.planned(plan_of(), 0)
    for part in range(PARTS):
        member.encoded(Seal(plan_of(), 5), part, BYTES, 1)
    again = member.planned(plan_of("aaa", revision=1), 1)
    assert [type(action) for action in again] == [ToReducer, ToReducer]
    assert (again[1].reducer.peer, again[1].message.part) == ("a", 2)


def test_a_member_applies_only_committed_bytes_and_in_order():
    member, first = Member("c", HEAD, PARTITION), entry_after(HEAD)
    member.planned(plan_of(), 0)
    hand(member, "a", 0)
    hand(member, "a", 1, memoryview(b"forged"))
    hand(member, "a", 2)
    assert [action.parts for action in member.committed(first, 0)] == [(1,)]
    assert [action.parts for action in member.tick(timing.STALL_SECONDS + 1, (), "ab")] == [(2,)]

    second = entry_after(first.head)
    assert member.committed(second, 3) == [Fetch(second, (0, 1, 2), ())]
    assert [action for part in range(PARTS) for action in member.fetched(7, part, WHOLE.hash, BYTES)] == []
    member.fetched(6, 1, WHOLE.hash, BYTES)
    assert hand(member, "b", 2) == [Update(first, (BYTES,) * PARTS), Update(second, (BYTES,) * PARTS)]


@pytest.mark.parametrize(("committed_at", "fetched"), [(3, []), (timing.SILENCE_SECONDS, [(2,)])])
def test_a_reducer_that_a_round_has_waited_out_is_not_waited_for_again(committed_at, fetched):
    member = Member("c", HEAD, PARTITION)
    member.planned(plan_of(), 0)
    hand(member, "a", 0)
    hand(member, "a", 1)
    member.committed(entry_after(HEAD), committed_at)
    assert [action.parts for action in member.tick(committed_at + 0.1, (), "ab")] == fetched


def test_a_member_refuses_a_commit_from_another_history():
    with pytest.raises(ProtocolError, match="does not follow"):
        Member("c", HEAD, PARTITION).committed(entry_after(Head(step=5, hash=b"x" * 32)), 0)


def test_a_reducer_cannot_swap_a_part_that_it_has_sent():
    member, entry = Member("c", HEAD, PARTITION), entry_after(HEAD)
    member.planned(plan_of(), 0)
    for part, sender in enumerate("aab"):
        hand(member, sender, part)
        hand(member, sender, part, memoryview(b"swapped"))
    assert member.committed(entry, 0) == [Update(entry, (BYTES,) * PARTS)]


def test_coming_back_does_not_clear_a_backoff():
    leader, _ = leader_in_a_round()
    hello = leader.member_table.members["a"].hello
    leader.reducer_failed("a", ROUND, "why", 1)
    leader.left("a", 1)
    leader.joined("a", hello, 2)
    leader.reported("a", status(), 2)
    assert {contact.peer for contact in leader.member_table.deal(PARTS, 2)} == {"b", "c"}
    assert {contact.peer for contact in leader.member_table.deal(PARTS, 20)} == {"a", "b", "c"}


def test_a_slow_contributor_is_told_from_a_slow_reducer():
    # Each row is one reducer's. d is slow, and so sees everyone else arrive late.
    timings = [(0, 60, 70, 400), (65, 0, 60, 380), (70, 62, 0, 390), (400, 410, 390, 0)]
    assert find_slow("abcd", timings) == {"a": 0, "b": 0, "c": 0, "d": 0.32}
    assert find_slow("ad", [(0, 400), (50, 0)]) == {}


def finish_round(leader, plan, now):
    for peer in set(plan.contributors) - set(plan.uploaded):
        work = statement(peer, leader.head.step).model_copy(update={"round": plan.round})
        leader.statement_received(peer, work, now)
    (*_, decision) = [a for p in range(PARTS) for a in leader.part_held(plan.reducer_of(p), plan.round, p, WHOLE, now)]
    leader.committed(Head(step=leader.head.step + 1, hash=HEAD.hash), now)
    return decision


def next_plan(leader, samples=30):
    return leader.reported("a", status(samples, leader.head.step, 2**60), 1)[0].message


def leader_with_an_async_upload_on_its_way():
    leader = leader_of()
    leader.member_table.members["c"].as_contributor.record_failure(0)
    leader.member_table.members["c"].as_reducer.record_failure(0)
    assert leader.reported("c", status(30), 0) == []
    plan = leader.reported("a", status(30), 0)[0].message
    assert (plan.contributors, plan.invited) == (("a",), (("c", ROUND),))
    leader.statement_received("c", statement("c"), 0)
    leader.upload_received("a", "c", ROUND, 0)
    finish_round(leader, plan, 1)
    return leader


def test_a_whole_async_upload_counts_toward_the_next_round():
    leader = leader_with_an_async_upload_on_its_way()
    leader.upload_received("b", "c", ROUND, 1)
    plan = next_plan(leader, samples=20)
    assert (plan.contributors, plan.uploaded, plan.invited) == (("a", "c"), ("c",), (("c", ROUND + 1),))
    assert [work.share.peer for work in finish_round(leader, plan, 1).statements] == ["a", "c"]


def test_no_round_waits_for_an_async_upload_or_takes_a_stale_one():
    leader = leader_with_an_async_upload_on_its_way()
    plan = next_plan(leader)
    assert (plan.contributors, plan.invited) == (("a",), (("c", ROUND),))
    leader.reported("a", status(0, sealed_round=plan.round), 1)
    finish_round(leader, plan, 1)
    leader.upload_received("b", "c", ROUND, 1)
    plan = next_plan(leader)
    assert (plan.contributors, plan.invited) == (("a",), (("c", ROUND + 2),))


def test_an_async_upload_with_reducers_that_have_changed_is_asked_for_again():
    leader = leader_with_an_async_upload_on_its_way()
    leader.upload_received("b", "c", ROUND, 1)
    leader.left("b", 1)
    plan = next_plan(leader)
    assert (plan.contributors, plan.invited) == (("a",), (("c", ROUND + 1),))


def test_with_overlap_members_are_held_once_the_next_round_is_full():
    leader, _ = leader_in_a_round(overlap=True)
    assert leader.reported("a", status(29, sealed_round=ROUND), 1) == []
    assert leader.reported("b", status(1, sealed_round=ROUND), 1) == [Tell(None, NextRoundFull(step=6))]
    assert leader.reported("b", status(2, sealed_round=ROUND), 1) == []


def test_an_async_upload_goes_with_a_reducer_that_restarts():
    leader = leader_with_an_async_upload_on_its_way()
    leader.upload_received("b", "c", ROUND, 1)
    hello = leader.member_table.members["b"].hello
    leader.left("b", 1)
    leader.joined("b", hello, 1)
    leader.reported("b", status(), 1)
    assert next_plan(leader).uploaded == ()


def test_an_async_upload_goes_when_its_peer_fails_a_fingerprint():
    leader = leader_with_an_async_upload_on_its_way()
    leader.upload_received("b", "c", ROUND, 1)
    leader.reported("c", status().model_copy(update={"in_sync": False}), 1)
    assert next_plan(leader).uploaded == ()


def test_a_member_uploads_once_for_each_invitation_and_forgets_it_with_its_leader():
    member, plan = (
        Member("c", HEAD, PARTITION),
        plan_of(contributors="ab").model_copy(update={"invited": (("c", ROUND),)}),
    )
    member.planned(plan, 0)
    assert member.has_work(6) + member.has_work(6) == [Seal(plan, 6, async_upload=True)]
    assert (member.async_upload_with("a"), member.async_upload_with("z")) == (ROUND, None)
    member.lost_leader()
    assert (member.has_uploaded, member.has_work(6)) == (False, [])


def told(actions):
    return [action.message for action in actions]


def test_a_window_opens_a_round_that_is_short_of_samples_and_an_empty_one_is_followed_by_another():
    leader = leader_of(window_seconds=3)
    assert told(leader.tick(3)) == [Window(seconds=3)]
    assert leader.reported("a", status(1), 4) == leader.tick(5.9) == []
    hello = leader.member_table.members["a"].hello
    assert leader.joined("d", hello, 5) == [Tell("d", Window(seconds=1))]
    (plan,) = told(leader.tick(6))
    assert plan.contributors == ("a",)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_window_starts_when_members_can_work_again(overlap):
    leader = leader_of("a", window_seconds=3, overlap=overlap)
    plan, *at_plan = told(leader.reported("a", status(30), 1))
    leader.statement_received("a", statement("a"), 1)
    for part in range(PARTS):
        leader.part_held("a", plan.round, part, WHOLE, 2)
    at_commit = told(leader.committed(Head(step=6, hash=bytes(32)), 2))
    assert (at_plan, at_commit) == (([Window(seconds=3)], []) if overlap else ([], [Window(seconds=3)]))


def test_a_peer_that_sends_parts_and_then_abstains_is_backed_off():
    leader, plan = leader_in_a_round()
    leader.had_nothing("c", ROUND, 1)
    for peer in "ab":
        leader.statement_received(peer, statement(peer), 1)
    for part in range(PARTS):
        leader.part_held(plan.reducer_of(part), ROUND, part, WHOLE, 1)
    assert leader.member_table.backed_off(2) == ["c"]


def warned(actions):
    return [each.peer for each in actions if isinstance(each, Tell) and isinstance(each.message, Notice)]


def next_round(leader):
    """The round is given up, and the trainers fill another."""
    leader._rounds.abandon(leader._rounds.current, 1)
    reports = (leader.reported(peer, status(10, sealed_round=ROUND), 1) for peer in "abc")
    return [action.message for actions in reports for action in actions if isinstance(action.message, Plan)][-1]


def test_a_member_that_reaches_no_reducer_causes_no_reducer_backoff_and_is_warned():
    leader, _ = leader_in_a_round()
    assert warned([action for reducer in "bc" for action in leader.cannot_reach("a", reducer, ROUND, 1)]) == []
    plan = next_round(leader)
    assert reducers_of(plan) == "abc"
    actions = [action for reducer in "bc" for action in leader.cannot_reach("a", reducer, plan.round, 2)]
    assert warned(actions) == ["a"]
    assert (reducers_of(actions[-1].message), actions[-1].message.dropped) == ("abc", ("a",))


def test_the_only_contributor_is_told_that_it_reaches_no_reducer_and_is_still_waited_for():
    leader, _ = leader_in_a_round()
    leader.cannot_reach("a", "b", ROUND, 1)
    leader._rounds.abandon(leader._rounds.current, 1)
    leader.reported("a", status(100, sealed_round=ROUND), 1)
    actions = leader.cannot_reach("a", "c", ROUND + 1, 2)
    assert warned(actions) == ["a"] and (actions[-1].message.contributors, actions[-1].message.dropped) == (("a",), ())


def test_a_reducer_that_most_cannot_reach_is_backed_off_and_warned():
    leader, _ = leader_in_a_round()
    leader.cannot_reach("a", "c", ROUND, 1)
    assert warned(leader.cannot_reach("b", "c", ROUND, 1)) == ["c"]
    assert "c" not in reducers_of(next_round(leader))
