import pytest

from hivetrain.protocol.keyring import NO_SECRET, WRONG_SECRET, Keyring, SecretChange

SECRET = b"s" * 16


def keyring(secret=SECRET, changes=()):
    return Keyring(secret, lambda: changes, lambda: True)


def test_a_proof_is_good_only_between_the_two_peers_that_it_is_for():
    proof = keyring().prove("a", "b")
    assert SECRET not in proof and keyring().objection("a", "b", proof) is None
    assert keyring().objection("thief", "b", proof) == keyring().objection("b", "a", proof) == WRONG_SECRET
    assert keyring().objection("a", "b", b"") == NO_SECRET


@pytest.mark.parametrize("was_in", [False, True])
def test_after_a_change_the_old_secret_admits_only_those_who_were_in(was_in):
    changes, behind = [], keyring()
    leader = keyring(changes=changes)
    assert not was_in or leader.objection("a", "leader", behind.prove("a", "leader")) is None
    changes.append(SecretChange.after(SECRET, "genesis", 0))
    assert (leader.objection("a", "leader", behind.prove("a", "leader")) is None) == was_in
    assert behind.objection("leader", "a", leader.prove("leader", "a")) is None
    assert leader.objection("new", "leader", keyring(leader.newest, changes).prove("new", "leader")) is None
    assert keyring(bytes(16), changes).newest != leader.newest != SECRET
