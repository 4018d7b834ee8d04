import time

import pytest

from hivetrain.errors import ConfigError
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.register import REVOKED, Entries, Register
from tests.support.strangers import GENESIS, identity, invitation, manifest_of


@pytest.fixture
def founder():
    return identity("founder")


@pytest.fixture
def register(founder):
    return Register(founder.public, GENESIS)


@pytest.fixture
def why(register, founder):
    def reason(peer, admission="invite", **settings):
        objection = register.objection(peer, manifest_of(founder, admission=admission, **settings))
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


def test_an_invitation_binds_to_its_first_claim(founder, register, why):
    token, entries = invitation(founder)
    assert "does not know" in register.why_unusable(token.claim("A"))
    register.merge(entries)
    assert "by invitation" in why("A")
    assert register.merge(Entries(claims=(token.claim("A"), token.claim("B")))).claims == (token.claim("A"),)
    assert (why("A"), register.name_of("A"), register.why_unusable(token.claim("A"))) == (None, "guest", None)
    assert "by invitation" in why("B") and "another identity" in register.why_unusable(token.claim("B"))
    register.merge(Entries(claims=(token.claim("B"),)), overrule=True)
    assert why("B") is None and "by invitation" in why("A")


def test_forged_and_foreign_entries_admit_nobody(founder, register, why):
    token, entries = invitation(founder)
    stolen = token.claim("A").model_copy(update={"peer": "B"})
    assert not register.merge(entries.model_copy(update={"claims": (stolen,)})).claims
    for token, entries in (invitation(identity("other")), invitation(founder, genesis="cd" * 32)):
        assert not register.merge(entries.model_copy(update={"claims": (token.claim("B"),)}))
    assert "by invitation" in why("B")


def test_a_stay_ends_by_expiry_or_revocation_and_a_new_invitation_renews_it(founder, register, why):
    (first, _), (second, _) = pairs = invitation(founder, seconds=10), invitation(founder)
    for _, entries in pairs:
        register.merge(entries)
    register.merge(Entries(claims=(first.claim("A"),)))
    assert not register.expiries(time.time())
    register.merge(register.expiries(time.time() + 11))
    assert "has expired" in why("A") and not register.credentials(["A"])
    register.merge(Entries(claims=(second.claim("A"),)))
    assert why("A") is None
    register.merge(Entries(rulings=(register.ruling(second.key.hex(), True, REVOKED),)))
    assert "was revoked" in why("A")


def test_the_later_ruling_stands_in_any_order_and_the_founder_is_never_out(founder, register, why):
    ban = register.ruling("A", True, "noise")
    register.merge(Entries(rulings=(ban, register.ruling(founder.peer_id, True))))
    assert "banned from the run: noise" in why("A", "open") and why(founder.peer_id) is None
    register.merge(Entries(rulings=(register.ruling("A", False), ban)))
    assert why("A", "open") is None


def test_a_listed_run_admits_whom_it_names_in_any_role(why):
    peers = [identity(name).peer_id for name in ("founder", "other")]
    assert why(peers[1], "listed", allowed_peers=peers[1:]) is None
    assert why(peers[1], "listed", allowed_peers=peers[:1], validators=peers[1:]) is None
    assert f"list this one, {peers[1]}" in why(peers[1], "listed", allowed_peers=peers[:1])
