"""`Election`, driven by hand. F founded the run, a and b are standbys, and m may not lead."""

import pytest

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Term
from hivetrain.protocol.election import Election, Follow, Poll, StepDown, TakeOver
from hivetrain.protocol.messages import Contact, ElectionStatus, StandbyList

TURNS = {"F": 0, "a": 1, "b": 2, "m": None}


def contact(peer):
    return Contact(peer=peer, addresses=(f"/{peer}",))


def election_status(peer, role="seeking", step=5, rollbacks=0, term=1, leader=None):
    return ElectionStatus(
        genesis="",
        role=role,
        turn=TURNS[peer],
        term=Term(number=term, rollbacks=rollbacks),
        step=step,
        samples=10 * step,
        addresses=contact(peer).addresses,
        leader=leader and contact(leader),
    )


class Peer:
    """It has just lost F, its leader, and has asked everyone it knows."""

    def __init__(self, me, **how):
        self.me, self.now = me, 0.0
        self.machine = Election(me, contact("F"), lambda peer: peer != "m", Term(number=1))
        self.machine.called("F", election_status("F", "leading"), 0)
        assert Follow(contact("F")) in self.decide()
        self.machine.set_standby_list(StandbyList(standbys=(contact("a"), contact("b")), members=3))
        self.machine.lost(0, **how)
        self.asked = self.decide()

    def decide(self, after=0.0, is_member="", **mine):
        self.now += after
        return self.machine.decide(
            election_status(self.me, self.machine.role, **mine), self.now, is_member.__contains__
        )

    def hear(self, refused="", **answers):
        for peer in refused:
            self.machine.answered(peer, None, self.now, refused=True)
        for peer, answer in answers.items():
            self.machine.answered(peer, answer, self.now)

    def orders(self, after=0.0, **mine):
        return [action for action in self.decide(after, **mine) if not isinstance(action, Poll)]

    def role(self, after=0.0):
        self.decide(after)
        return self.machine.role


def leader(me):
    peer = Peer(me)
    peer.machine.lead(contact(me), 0, 0)
    return peer


def test_a_peer_that_loses_its_leader_asks_the_founder_and_the_standbys_once_each():
    peer = Peer("m")
    assert peer.asked == [Poll(contact(name)) for name in "Fab"]
    assert peer.decide(after=1) == []


def test_the_first_standby_takes_over_once_every_member_has_called():
    peer = Peer("a")
    peer.hear(refused="F", b=election_status("b"))
    assert (peer.orders(), peer.machine.role) == ([], "claiming")
    peer.machine.called("m", election_status("m", step=6), 0)
    assert peer.orders() == [TakeOver((contact("m"), contact("b")))]
    assert peer.orders() == []
    assert peer.machine.survivors_past(5) == (contact("m"),)


def test_a_member_that_never_calls_delays_a_takeover_only_briefly():
    peer = Peer("a")
    peer.hear(refused="F", b=election_status("b"))
    assert peer.orders() == []
    assert peer.orders(after=timing.GATHER_SECONDS) == [TakeOver((contact("b"),))]


@pytest.mark.parametrize(("answer", "role"), [(election_status("a"), "seeking"), (None, "claiming")])
def test_the_second_standby_claims_only_if_the_first_does_not_answer(answer, role):
    peer = Peer("b")
    peer.hear(refused="F")
    assert peer.role() == "seeking"
    peer.hear(a=answer)
    assert peer.role() == role


def test_a_standby_does_not_depose_a_leader_that_another_still_follows():
    peer = Peer("a", was_silent=True)
    peer.hear(F=None, b=election_status("b", "following", leader="F"))
    assert peer.role() == "seeking"


def test_a_standby_that_hears_nobody_first_doubts_its_own_link():
    peer = Peer("a", was_silent=True)
    peer.hear(F=None, b=None)
    assert peer.role(after=timing.CUT_OFF_SECONDS - 1) == "seeking"
    assert peer.role(after=1) == "claiming"


def test_a_peer_that_was_still_joining_at_the_last_standby_list_is_asked_and_has_the_last_turn():
    machine = Election("a", contact("F"), lambda peer: peer != "m", Term())
    machine.set_standby_list(StandbyList(standbys=(), others=(contact("b"), contact("a"), contact("m"))))
    assert (machine.contacts, machine.standby_rank()) == ([contact("F"), contact("b")], 1)


def test_a_peer_that_may_not_lead_is_not_followed():
    peer = Peer("b")
    peer.machine.called("m", election_status("m", "leading", step=99), 0)
    peer.hear(refused="F", a=election_status("a", "leading"))
    assert peer.orders() == [Follow(contact("a"))]


def test_a_standby_with_a_heavier_history_claims_instead_of_following():
    peer = Peer("b")
    peer.hear(refused="F", a=election_status("a", "leading", step=4))
    assert peer.role() == "claiming"


def test_a_new_term_is_above_every_one_that_was_heard_of():
    peer = Peer("a")
    peer.hear(b=election_status("b", term=7))
    assert peer.machine.lead(contact("a"), 2, 0) == Term(number=8, rollbacks=2)


def test_a_leader_looks_for_rivals_among_those_that_do_not_follow_it():
    assert leader("a").decide(is_member="b") == [Poll(contact("F"))]


@pytest.mark.parametrize(
    ("rival", "theirs", "mine", "gives_way"),
    [
        ("b", {"step": 6}, {}, True),
        ("F", {"step": 4}, {}, False),
        ("F", {}, {}, True),
        ("b", {"step": 1, "rollbacks": 1}, {}, True),
        ("F", {"step": 99}, {"rollbacks": 1}, False),
        ("m", {"step": 99}, {}, False),
    ],
)
def test_of_two_leaders_rollbacks_win_then_samples_then_the_founder(rival, theirs, mine, gives_way):
    peer = leader("a")
    peer.machine.called(rival, election_status(rival, "leading", **theirs), 0)
    assert peer.orders(**mine) == [StepDown(contact(rival))] * gives_way
