"""Who is admitted and what they earn, with real keys and no network."""

import asyncio
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from bittensor.sp_core import Keypair

from benchmarks.dashboard import entry_after
from hivetrain.errors import ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Entry, Head
from hivetrain.protocol.hotkeys import HotkeyLink, link_text
from hivetrain.protocol.messages import LinkHotkey
from hivetrain.protocol.run import Run
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.verdicts import Rating, TrackRecord
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.subnet.admission import MetagraphAdmission
from hivetrain.subnet.chain import Neuron, Subnet
from hivetrain.subnet.credit_sources import caught_up
from hivetrain.subnet.weights import weights_by_hotkey
from hivetrain.swarm.peer.access_control import AccessControl
from tests.support.strangers import GENESIS, identity, manifest_of

KEYS = {name: Keypair.create_from_uri(f"//{name}") for name in ("owner", "ann", "bob")}
OWNER, ANN, BOB = (key.ss58_address for key in KEYS.values())


def subnet_of(*hotkeys, block=100):
    neurons = {hotkey: Neuron(uid, 0.0, 0) for uid, hotkey in enumerate((OWNER, *hotkeys))}
    return Subnet(block, 0, 0, OWNER, neurons, None)


def link(peer, hotkey, signer=None, genesis=GENESIS, signed_for=None):
    signature = KEYS[signer or hotkey].sign(link_text(genesis, identity(signed_for or peer).peer_id))
    return identity(peer).sign(HotkeyLink(genesis=genesis, hotkey=KEYS[hotkey].ss58_address, signature=signature))


class PaddedLink(HotkeyLink, tag="HotkeyLink"):
    padding: bytes


class Leader:
    def __init__(self, log):
        founder, self.log, self.time = identity("founder"), log, 0.0
        self.manifest = manifest_of(founder, netuid=7, admission="metagraph")
        self.access = AccessControl(None, None)
        self.access.follow(Run(self.manifest, founder.sign(self.manifest), ()))
        peer = SimpleNamespace(access=self.access, runtime=SimpleNamespace(now=lambda: self.time))
        self._manager = SimpleNamespace(peer=peer, leads=True, settings=self.manifest.settings, log=log)
        self.restart()
        self.reads(subnet_of(ANN, BOB))

    def restart(self):
        self._admission = MetagraphAdmission(self._manager, lambda: None)

    def reads(self, subnet):
        asyncio.run(self._admission.follow(subnet))

    def refusal(self, peer, signed, after=60):
        self.time, answers = self.time + after, []
        stream = SimpleNamespace(peer=identity(peer).peer_id, send=answers.append)
        asyncio.run(self._admission.answer(stream, LinkHotkey(link=signed)))
        return getattr(answers[0], "reason", None)

    def admitted(self, *peers):
        return [peer for peer in peers if self.access.admits(identity(peer).peer_id)]

    def ban(self, peer, bars=True):
        ruling = self.access.access_list.ruling(identity(peer).peer_id, bars, "it cheated")
        self.access.update_access_list(AccessEntries(rulings=(ruling,)))

    def commit(self, **records):
        ratings = (
            Rating(peer=(peer := identity(name).peer_id), before=self.log.ledger.account(peer).record, after=after)
            for name, after in records.items()
        )
        commit = entry_after(self.log.head, {}).commit.model_copy(update={"ratings": tuple(ratings)})
        self.log.append(Entry(commit, Signed(body=commit.to_bytes(), signature=b"")))


@pytest.fixture
def leader():
    with closing(CommitLog(Head(step=0, hash=bytes.fromhex(GENESIS)), {})) as log:
        yield Leader(log)


def test_both_keys_must_sign_for_each_other_in_this_run(leader):
    for forged in ({"signer": "bob"}, {"genesis": "cd" * 32}, {"signed_for": "b"}):
        assert "has not signed" in leader.refusal("a", link("a", "ann", **forged))
    assert "another peer's" in leader.refusal("b", link("a", "ann"))
    padded = PaddedLink(**dict(HotkeyLink.from_bytes(link("a", "ann").body)), padding=bytes(1000))
    with pytest.raises(ProtocolError, match="larger"):
        leader.refusal("a", identity("a").sign(padded))
    assert leader.admitted("a", "b") == []
    assert leader.refusal("a", link("a", "ann")) is None and leader.admitted("a", "b") == ["a"]
    assert f"belongs to the hotkey {ANN}" in leader.refusal("a", link("a", "bob"))


def test_a_hotkey_has_one_peer_and_cannot_move_away_from_its_record(leader, monkeypatch):
    monkeypatch.setattr("hivetrain.subnet.admission._PEERS_A_HOTKEY", 3)
    leader.refusal("a", link("a", "ann"))
    assert leader.refusal("b", link("b", "ann")) is None and leader.admitted("a", "b") == ["b"]
    assert "only just moved" in leader.refusal("a", link("a", "ann"), after=1)
    leader.commit(b=TrackRecord(quality=0.35))
    assert all("was rejected" in leader.refusal(peer, link(peer, "ann")) for peer in "ac")
    leader.ban("a")
    assert leader.admitted("a", "b") == [] and "hotkey is banned" in leader.refusal("b", link("b", "ann"))
    leader.ban("a", bars=False)
    leader.commit(b=TrackRecord())
    assert leader.admitted("a", "b") == ["b"] and leader.refusal("c", link("c", "ann")) is None
    assert "has had 3 peers" in leader.refusal("founder", link("founder", "ann"))


def test_only_a_newer_reading_of_the_chain_puts_a_miner_out_and_never_for_good(leader):
    leader.refusal("a", link("a", "ann"))
    leader.restart()
    assert "cannot read the chain" in leader.refusal("b", link("b", "bob"))
    assert leader.refusal("a", link("a", "ann")) is None
    leader.reads(subnet_of(block=99))
    assert leader.admitted("a") == ["a"]
    leader.reads(subnet_of(BOB, block=101))
    assert leader.admitted("a") == [] and not leader.access.access_list.banned_peers()
    leader.reads(subnet_of(BOB, ANN, block=102))
    assert leader.admitted("a") == ["a"] and leader.access.access_list.hotkeys.uid_of(identity("a").peer_id) == 2


def test_weights_follow_the_last_steps_verified_samples_by_hotkey(leader):
    def weights(*registered):
        nonlocal credit
        credit = caught_up(credit, leader.log, steps=3)
        return weights_by_hotkey(credit, leader.access.access_list, subnet_of(*registered))

    credit = None
    for peer, hotkey in (("a", "ann"), ("b", "bob"), ("c", "ann")):
        leader.refusal(peer, link(peer, hotkey))
    assert weights(ANN, BOB) == {OWNER: 1.0}
    leader.commit(a=TrackRecord(verified=100), founder=TrackRecord(verified=500))
    leader.commit(b=TrackRecord(verified=50), c=TrackRecord(verified=50))
    assert weights(ANN, BOB) == {ANN: 0.75, BOB: 0.25} and weights(BOB) == {BOB: 1.0}
    # Half of the trust is gone, for both of the hotkey's peers.
    leader.commit(c=TrackRecord(verified=50, quality=0.375))
    assert weights(ANN, BOB) == {ANN: 0.6, BOB: 0.4}
    leader.commit(b=TrackRecord(verified=75))
    assert weights(ANN, BOB) == {ANN: 0.25, BOB: 0.75}
    leader.log.cut(2)
    assert weights(ANN, BOB) == {ANN: 0.75, BOB: 0.25}
    leader.ban("c")
    assert weights(ANN, BOB) == {BOB: 1.0} and weights(ANN) == {OWNER: 1.0}


def test_a_stored_access_list_keeps_its_hotkeys(leader, tmp_path):
    shutil.copy(Path(__file__).with_name("register_v1.bin"), tmp_path / "register.bin")
    leader.access.update_access_list(StateDir(tmp_path).read_access_list())
    hotkeys = leader.access.access_list.hotkeys
    first, second = hotkeys.peers_of(ANN)
    assert (leader.access.admits(first), leader.access.admits(second), hotkeys.uid_of(second)) == (False, True, 1)
