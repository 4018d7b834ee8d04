"""Who gets a large message from the leader, and who from a forwarder."""

from collections import Counter

import pytest

from hivetrain.protocol.commit import Head
from hivetrain.protocol.leader import slow_forwarders
from hivetrain.protocol.leader.forwarding import MOST_ASKERS_EACH, MOST_FORWARDERS, Forwarding
from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.messages import Broadcast, BroadcastNotice, Committed, Hello, Plan, Status, SteppedDown
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import decode_message, digest, encode_message
from simulator.scale import evenly

LARGE = Committed(commit=Signed(body=bytes(30_000), signature=b""))
STATUS = Status(in_sync=True, applied_step=0, held_step=0, samples=0, base_step=0, sealed_round=0)


def large_plan(number, revision=0):
    parent, deal = Head(step=0, hash=bytes(32)), (0,) * 30_000
    return Plan(
        round=number,
        revision=revision,
        parent=parent,
        contributors=(),
        dropped=(),
        reducers=(),
        part_values=16384,
        deal=deal,
    )


class Run:
    def __init__(self, members, reachable=MAX_MEMBERS, bandwidths=()):
        self.peers = [f"p{index}".replace("0", "o") for index in range(members)]
        self.table = MemberTable("L", evenly)
        for index, peer in enumerate(["L", *self.peers], -1):
            addresses, bandwidth = ("/x",) * (index < reachable), dict(bandwidths).get(peer)
            hello = Hello(
                public_key=b"", instance=bytes(32), head=None, trains=True, addresses=addresses, bandwidth=bandwidth
            )
            self.table.add(peer, hello, 0)
        self.forwarding = Forwarding("L", self.table)

    def sources(self, now=0, silent=(), message=LARGE):
        """Whom each member gets the message from. Every forwarder that is named must have been given it."""
        for peer in set(self.peers) - set(silent):
            self.table.report(peer, STATUS, now)
        encoded = encode_message(message)
        told = {peer: decode_message(sent) for peer, sent in self.forwarding.route(message, encoded, now).items()}
        notices = {peer: each for peer, each in told.items() if isinstance(each, BroadcastNotice)}
        for notice in notices.values():
            assert (notice.hash, notice.size) == (digest(encoded), len(encoded))
            assert told[notice.forwarder.peer] == Broadcast(body=encoded)
        return {peer: notices[peer].forwarder.peer if peer in notices else "L" for peer in self.peers}

    def fall_back(self, peer, message=LARGE, now=0):
        self.forwarding.fell_back(peer, digest(encode_message(message)), now)

    def backed_off(self, now=0):
        return {peer for peer, member in self.table.members.items() if member.in_forwarding.until > now}


def test_the_leader_sends_a_few_copies_however_many_members_there_are():
    for members in (100, MAX_MEMBERS):
        copies = Counter(Run(members).sources().values())
        assert copies.pop("L") == MOST_FORWARDERS
        assert max(copies.values()) <= MOST_ASKERS_EACH


@pytest.mark.parametrize("message", [Committed(commit=Signed(body=b"", signature=b"")), SteppedDown(resumable=True)])
def test_a_small_message_and_a_goodbye_go_straight_to_everyone(message):
    run = Run(MAX_MEMBERS)
    run.sources()
    size = 500 if isinstance(message, Committed) else 8000
    assert run.forwarding.route(message, bytes(size), 0) == {}


def test_members_that_the_forwarders_have_no_room_for_get_their_own_copies():
    assert Counter(Run(100, reachable=1).sources().values()) == {"L": 100 - MOST_ASKERS_EACH, "po": MOST_ASKERS_EACH}
    assert set(Run(100, reachable=0).sources().values()) == {"L"}


def test_forwarders_are_the_fastest_members_that_are_not_silent():
    run = Run(100, bandwidths={"p1": 10, "p99": 1000})
    run.sources()
    forwarders = set(run.sources(now=5, silent=["p2"]).values())
    assert "p99" in forwarders and not {"p1", "p2"} & forwarders


def test_after_a_failure_both_ends_get_their_own_copies_for_a_while():
    run = Run(100)
    before = run.sources()
    forwarder = before["p99"]
    # Asking again accuses nobody again.
    for peer in ("p99", "p99", "stranger"):
        run.fall_back(peer)
    after = run.sources(now=1)
    assert after["p99"] == after[forwarder] == "L" and forwarder not in after.values()
    assert run.sources(now=16) == before


def test_a_member_has_one_forwarder_for_a_round_and_another_for_the_next():
    run = Run(100)
    first = run.sources(message=large_plan(1))
    assert run.sources(message=large_plan(1, revision=1)) == run.sources() == first
    second = run.sources(message=large_plan(2))
    assert all(second[peer] != source for peer, source in first.items() if source != "L")


def test_a_failure_is_laid_on_the_forwarder_of_that_message_and_on_no_later_one():
    run = Run(100)
    first = run.sources(message=large_plan(1))
    askers = [peer for peer, source in first.items() if source == first["p99"]]
    assert len(askers) > 1
    for number, peer in enumerate(askers, 2):
        run.sources(message=large_plan(number))
        run.fall_back(peer, large_plan(1))
    assert run.backed_off() == {*askers, first["p99"]}


def test_a_member_that_asks_the_leader_for_everything_accuses_only_one_forwarder():
    run, plans = Run(100), [large_plan(number) for number in range(1, 5)]
    forwarders = [run.sources(message=plan)["p99"] for plan in plans]
    for plan in plans:
        run.fall_back("p99", plan)
    assert run.backed_off() == {"p99", forwarders[0]}


def forwarders_by_round(rounds, seconds):
    """`seconds(asker, forwarder)` is how long each fetch takes, or None if it is too quick to report."""
    run, found = Run(128), []
    for plan in map(large_plan, range(rounds)):
        sources, plan_hash = run.sources(message=plan), digest(encode_message(plan))
        for asker, forwarder in sources.items():
            if (taken := seconds(asker, forwarder)) is not None:
                run.forwarding.timed(asker, plan_hash, taken)
        found.append(set(sources.values()) - {"L"})
    return found


@pytest.mark.parametrize("usual", [None, 0.8])
def test_a_forwarder_that_is_slow_in_three_rounds_running_is_replaced_for_a_while(usual, monkeypatch):
    monkeypatch.setattr(slow_forwarders, "ROUNDS_LEFT_OUT", 3)
    found = forwarders_by_round(8, lambda asker, forwarder: 1.9 if forwarder == "p5" else usual)
    assert ["p5" in each for each in found] == [True] * 4 + [False] * 3 + [True]
    assert all(len(each) == MOST_FORWARDERS and each >= found[0] - {"p5"} for each in found)


@pytest.mark.parametrize(
    "is_slow",
    [
        lambda asker, forwarder: True,
        lambda asker, forwarder: asker in ("p33", "p65", "p97"),
        lambda asker, forwarder: forwarder == "p5" and len(asker) == 4,
    ],
    ids=["everyone", "one group of askers", "a minority of its askers"],
)
def test_no_forwarder_is_blamed_for_its_askers(is_slow):
    found = forwarders_by_round(6, lambda *pair: 1.9 if is_slow(*pair) else None)
    assert all(each == found[0] for each in found)
