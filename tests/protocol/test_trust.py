"""Records, and what the leader makes of them and of its members' claims."""

from types import SimpleNamespace

import pytest

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Share
from hivetrain.protocol.leader.trust_policy import NormWatch, TrustPolicy, believable, require_new_samples
from hivetrain.protocol.ledger import Ledger
from hivetrain.protocol.verdicts import Attendance, Report, TrackRecord, Verdict


def after(*findings):
    record = TrackRecord()
    for step, finding in enumerate(findings, 1):
        record = record.after(
            Verdict(peer="a", finding=finding, reason="why", samples=10, total_samples=10 * step), step
        )
    return record


def share(samples, positions=None):
    positions = ((0, samples),) if positions is None else positions
    return Share(peer="a", samples=samples, weight=1, loss=None, positions=positions, base_step=0)


@pytest.mark.parametrize(("finding", "failures"), [("forged", 1), ("wrong", 3), ("weak", 7)])
def test_a_bad_record_lowers_the_weight_and_then_ruins(finding, failures):
    records = [after(*["passed"] * 20, *[finding] * count) for count in range(failures + 1)]
    assert [record.is_bad for record in records] == [False] * failures + [True]
    assert records[-1].trust < 0.02 and (failures == 1 or records[-2].trust < 0.1)
    assert records[-1].reason == f"step {20 + failures}: why"


def test_one_doubtful_check_costs_no_weight_and_only_its_own_samples():
    assert after("weak").trust == 1
    record = after("passed", "passed", "weak", "passed")
    assert (record.verified, record.judged, record.passed, record.failed) == (30, 40, 3, 1)


def test_a_pass_vouches_for_nothing_void_and_for_no_claim_far_above_the_one_checked():
    record = after("passed", "void", "passed")
    assert (record.verified, record.quality) == (20, after("passed", "passed").quality)
    greedy = record.after(Verdict(peer="a", finding="passed", samples=10, total_samples=5000), 5)
    assert (greedy.verified, greedy.judged) == (20 + 2 * 2 * 10, 5000)
    assert greedy.after(Verdict(peer="a", finding="forged"), 4).is_bad


def test_absence_lowers_the_score_and_never_the_weight():
    record = best = after(*["passed"] * 5)
    for step in range(30):
        away = Attendance(present=False, in_sync=False, took_part=False)
        record = record.after(Verdict(peer="a", attendance=away), 10 + step)
    assert record.missed == 30 and record.score < 0.6 * best.score
    assert (record.trust, record.is_bad, record.verified) == (1, False, best.verified)
    back = record.after(Verdict(peer="a", attendance=Attendance(present=True, in_sync=True, took_part=True)), 50)
    assert back.missed == 0


def test_a_report_counts_once_and_a_commit_that_is_taken_back_takes_its_ratings_along():
    ledger = Ledger({"a": (1000, 1000)})
    report = Report(
        step=3, commit_hash=bytes(32), verdicts=(Verdict(peer="a", finding="passed", samples=20, total_samples=40),)
    )
    commit = SimpleNamespace(shares=(), samples=0, ratings=ledger.ratings([report, report]))
    ledger.add(commit)
    assert (ledger.account("a").record.passed, ledger.account("a").record.verified) == (1, 40)
    assert ledger.ratings([report]) == ()
    ledger.remove(commit)
    assert ledger.account("a") == (1000, 1000, None, "")


def trust_policy(records=(), **settings):
    return TrustPolicy(RunSettings(run_id="x", target_batch_size=80, **settings), "founder", dict(records).get)


def test_only_named_peers_and_good_records_reduce_in_a_trusted_run():
    good = after(*["passed"] * 3)
    records = {"good": good, "new": after("passed"), "shy": good.after(Verdict(peer="a", withheld=True), 5)}
    records["bad"] = after("wrong")
    peers = ["founder", "stranger", *records]
    strict, lax = trust_policy(records, reducers="trusted"), trust_policy(records)
    assert [peer for peer in peers if strict.may_reduce(peer, 10)] == ["founder", "good"]
    assert [peer for peer in peers if not lax.may_reduce(peer, 10)] == ["shy", "bad"]
    assert strict.may_reduce("shy", 25)


def test_an_inflated_count_does_not_open_a_round_but_cannot_hold_one_up():
    wary = trust_policy(max_peer_weight=2, min_contributors=5, averaging_timeout=60)
    liars = {"x": 10**9, "y": 10**9}
    assert not wary.fills_a_round(liars | dict.fromkeys("abc", 10), working=8, now=0)
    assert wary.fills_a_round(liars | dict.fromkeys("abcd", 10), working=8, now=1)
    assert not wary.fills_a_round(dict.fromkeys("abcd", 20), working=8, now=2)
    assert wary.fills_a_round(dict.fromkeys("abcd", 20), working=5, now=2)
    assert wary.fills_a_round(liars, working=8, now=61)
    doubted = trust_policy({"x": after("wrong", "wrong")}, max_peer_weight=2)
    assert not doubted.fills_a_round(liars | dict.fromkeys("abcd", 10), working=8, now=0)
    assert trust_policy(dict.fromkeys("xy", after("wrong", "wrong"))).fills_a_round({"x": 80, "y": 80}, 2, 0)
    assert trust_policy().fills_a_round({"fast": 80}, working=8, now=0)


def test_a_count_must_name_new_samples_and_is_cut_to_what_can_be_believed():
    require_new_samples(share(6, ((4, 8), (10, 12))), 4)
    for bad in (
        share(4, ((3, 7),)),
        share(4, ((4, 6), (5, 7))),
        share(4, ((4, 7),)),
        share(4, ()),
        share(1, ((9, 8),)),
    ):
        with pytest.raises(ProtocolError):
            require_new_samples(bad, 4)
    shares = [share(8), share(500), share(2**39)]
    for settings, most in [
        ({"target_batch_size": 64}, [8, 500, 2**16]),
        ({"target_batch_size": 64, "validators": "coordinator"}, [8, 256, 256]),
        ({"window_seconds": 1, "validators": "coordinator"}, [8, 500, 128_000]),
    ]:
        assert [each.samples for each in believable(shares, RunSettings(run_id="x", **settings))] == most


def test_a_part_is_unusual_beside_what_lay_at_its_place_however_the_rounds_were_cut():
    watch = NormWatch()
    assert not watch.is_unusual(1, 4096, 0, 1e9)
    for round_number in range(1, 4):
        for part, norm in enumerate([3, 4, 0.1, 0.1]):
            watch.note(round_number, 4096, part, norm)
    assert [watch.is_unusual(4, 8192, 0, norm) for norm in (14, 16)] == [False, True]
    assert watch.is_unusual(4, 8192, 1, 1)
    watch.note(4, 8192, 0, 14)
    assert watch.is_unusual(5, 8192, 0, 16)
