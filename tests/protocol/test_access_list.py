import time

import pytest

from hivetrain.errors import ConfigError
from hivetrain.protocol.access_list import REVOKED, AccessEntries, AccessList
from hivetrain.protocol.invitations import Token
from tests.support.strangers import GENESIS, identity, invitation, manifest_of


@pytest.fixture
def founder():
    return identity("founder")


@pytest.fixture
def access_list(founder):
    return AccessList(founder.public, GENESIS)


@pytest.fixture
def why(access_list, founder):
    def reason(peer, admission="invite", **settings):
        objection = access_list.objection(peer, manifest_of(founder, admission=admission, **settings))
        return objection and objection.reason

    return reason


def test_a_token_reads_back_and_any_slip_is_noticed_without_being_repeated(founder):
    text = (token := Token.new(founder.peer_id, GENESIS)).reveal()
    assert Token.read(text) == token and len(text) < 80 and token.seed.hex() not in repr(token)
    assert token.is_for(founder.peer_id, GENESIS) and not token.is_for("Qm", GENESIS)
    for slip in (text[:-1], text + "1", text[:20] + ("2" if text[20] != "2" else "3") + text[21:], text[:-1] + "0"):
        with pytest.raises(ConfigError, match="mistyped") as caught:
            Token.read(slip)
        assert slip[12:30] not in str(caught.value)


def test_an_invitation_binds_to_its_first_claim(founder, access_list, why):
    token, entries = invitation(founder)
    assert "does not know" in access_list.why_unusable(token.claim("A"))
    access_list.merge(entries)
    assert "by invitation" in why("A")
    assert access_list.merge(AccessEntries(claims=(token.claim("A"), token.claim("B")))).claims == (token.claim("A"),)
    assert (why("A"), access_list.name_of("A"), access_list.why_unusable(token.claim("A"))) == (None, "guest", None)
    assert "by invitation" in why("B") and "another identity" in access_list.why_unusable(token.claim("B"))
    access_list.merge(AccessEntries(claims=(token.claim("B"),)), overrule=True)
    assert why("B") is None and "by invitation" in why("A")


def test_forged_and_foreign_entries_admit_nobody(founder, access_list, why):
    token, entries = invitation(founder)
    stolen = token.claim("A").model_copy(update={"peer": "B"})
    assert not access_list.merge(entries.model_copy(update={"claims": (stolen,)})).claims
    for token, entries in (invitation(identity("other")), invitation(founder, genesis="cd" * 32)):
        assert not access_list.merge(entries.model_copy(update={"claims": (token.claim("B"),)}))
    assert "by invitation" in why("B")


def test_a_stay_ends_by_expiry_or_revocation_and_a_new_invitation_renews_it(founder, access_list, why):
    (first, _), (second, _) = pairs = invitation(founder, seconds=10), invitation(founder)
    for _, entries in pairs:
        access_list.merge(entries)
    access_list.merge(AccessEntries(claims=(first.claim("A"),)))
    assert not access_list.expiries(time.time())
    access_list.merge(access_list.expiries(time.time() + 11))
    assert "has expired" in why("A") and not access_list.credentials(["A"])
    access_list.merge(AccessEntries(claims=(second.claim("A"),)))
    assert why("A") is None
    access_list.merge(AccessEntries(rulings=(access_list.ruling(second.key.hex(), True, REVOKED),)))
    assert "was revoked" in why("A")


def test_the_later_ruling_stands_in_any_order_and_the_founder_is_never_out(founder, access_list, why):
    ban = access_list.ruling("A", True, "noise")
    access_list.merge(AccessEntries(rulings=(ban, access_list.ruling(founder.peer_id, True))))
    assert "banned from the run: noise" in why("A", "open") and why(founder.peer_id) is None
    access_list.merge(AccessEntries(rulings=(access_list.ruling("A", False), ban)))
    assert why("A", "open") is None


def test_a_listed_run_admits_whom_it_names_in_any_role(why):
    peers = [identity(name).peer_id for name in ("founder", "other")]
    assert why(peers[1], "listed", allowed_peers=peers[1:]) is None
    assert why(peers[1], "listed", allowed_peers=peers[:1], validators=peers[1:]) is None
    assert f"list this one, {peers[1]}" in why(peers[1], "listed", allowed_peers=peers[:1])
