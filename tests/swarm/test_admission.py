"""Who gets in, on real daemons."""

import contextlib
import logging

import pytest

from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.errors import AdmissionError, ConfigError, MismatchError, NetworkError
from hivetrain.protocol import messages
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.swarm.new_manifest import with_defaults
from hivetrain.swarm.peer.dht_metrics import PeerMetrics
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport import requests
from hivetrain.transport.libp2p.key_file import KeyFile
from hivetrain.transport.stream import RefusedError
from tests.support.strangers import identity, invitation
from tests.support.swarm import LOOPBACK, assert_identical, loss_of, one_round, wait_until

METRICS = PeerMetrics(step=3, samples_per_second=10, samples_accumulated=16, loss=4.5, mini_steps=2)


def update_access_list(trainer, entries):
    async def on_its_loop():
        trainer.manager.peer.access.update_access_list(entries)

    trainer.manager.peer.runtime.run(on_its_loop())


def invite(founder, **options):
    manager = founder.manager
    token, entries = invitation(manager.peer.node.identity, manager.manifest.genesis, **options)
    update_access_list(founder, entries)
    return token.reveal()


def ban(leader, peer_id, bars=True):
    update_access_list(
        leader, AccessEntries(rulings=(leader.manager.peer.access.access_list.ruling(peer_id, bars, "noise"),))
    )


def answer_to(peer, trainer, protocol, message):
    async def exchange():
        with contextlib.closing(await peer.node.open(trainer.manager.peer.node.contact, protocol)) as stream:
            stream.send(message)
            return (await stream.answer(1 << 20))[0]

    return peer.runtime.run(exchange())


def test_a_stranger_gets_nothing_from_the_leader_or_a_member_on_any_stream(swarm, tmp_path, monkeypatch):
    monkeypatch.setattr("hivetrain.swarm.peer.access_control._SECONDS_FOR_NEWS", 0.05)
    founder = swarm.add(admission="invite", target_batch_size=16)
    guest = swarm.add(invite=invite(founder))
    one_round(swarm.trainers)
    (secret := tmp_path / "data").write_text("the run's data")
    stranger = swarm.enter_context(Peer(PeerSettings(initial_peers=founder.opt.addresses, host_maddrs=LOOPBACK)))
    with pytest.raises(AdmissionError, match=r"by invitation; .* --invite"):
        stranger.find_run()
    for trainer in (founder, guest):
        ref = trainer.manager.peer.files.share(secret)
        for protocol, message in [
            (requests.CONTROL_PROTOCOL, trainer.manager.member.hello()),
            (requests.DATA_PROTOCOL, messages.Subscribe(round=0, revision=0)),
            (requests.REQUEST_PROTOCOL, messages.GetParts(step=1, parts=(0,))),
            (requests.REQUEST_PROTOCOL, messages.GetSnapshot(min_step=0)),
            (requests.REQUEST_PROTOCOL, messages.GetFile(hash=ref.hash)),
            (requests.REQUEST_PROTOCOL, messages.GetCommits(after=trainer.manager.log.base)),
            (requests.REQUEST_PROTOCOL, messages.GetAccounts()),
            (requests.REQUEST_PROTOCOL, trainer.manager.member.election_poller.election_status()),
        ]:
            with pytest.raises(RefusedError, match="by invitation"):
                answer_to(stranger, trainer, protocol, message)
    its_peer = guest.manager.peer
    assert answer_to(its_peer, founder, requests.REQUEST_PROTOCOL, messages.GetFile(hash=ref.hash)) == messages.Chunk()

    dht_metrics = founder.manager.peer.open_metrics("test")
    its_peer.open_metrics("test").publish(METRICS)
    stranger.open_metrics("test").publish(METRICS)
    wait_until(dht_metrics.read)
    with pytest.raises(NetworkError):
        stranger.runtime.run(stranger._records.meet(founder.manager.peer.node.contact))
    assert dht_metrics.read() == {guest.opt.peer_id: METRICS}
    assert guest.opt.peer_id not in stranger.open_metrics("test").read()

    impostor = identity("other").sign(messages.Delegation(genesis=its_peer.run.manifest.genesis, peer=stranger.peer_id))
    with pytest.raises(RefusedError, match="not signed by"):
        answer_to(stranger, founder, requests.REQUEST_PROTOCOL, messages.Introduce(delegation=impostor))
    with pytest.raises(RefusedError, match="only the founder's key"):
        answer_to(its_peer, founder, requests.REQUEST_PROTOCOL, messages.AccessListUpdate(entries=AccessEntries()))


def test_a_token_is_its_first_identitys_under_any_leader(swarm, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    founder = swarm.add(admission="invite", target_batch_size=16)
    tokens = [invite(founder, name=name) for name in "abc"]
    heir = swarm.add(invite=tokens[0])
    swarm.add(invite=tokens[1], identity_path=tmp_path / "key").opt.close()
    wait_until(lambda: founder.standbys == [heir.opt.peer_id])
    founder.opt.close()
    wait_until(lambda: heir.leads)

    with pytest.raises(AdmissionError, match="bound to another identity"):
        swarm.add(invite=tokens[1], initial_peers=heir.opt.addresses)
    with pytest.raises(MismatchError, match="for another run"):
        swarm.add(invite=invitation(identity("other"))[0].reveal(), initial_peers=heir.opt.addresses)
    returning = swarm.add(identity_path=tmp_path / "key", initial_peers=heir.opt.addresses, invite=tokens[0])
    assert "its token is of no use" in caplog.text
    newcomer = swarm.add(invite=tokens[2], initial_peers=returning.opt.addresses)
    one_round([returning, newcomer], everyone=[heir])
    assert_identical([heir, returning, newcomer])
    assert not any(token[11:] in caplog.text for token in tokens)


def test_a_guest_is_put_out_when_its_invitation_expires(swarm, monkeypatch):
    founder = swarm.add(admission="invite", target_batch_size=8)
    guest, unused = swarm.add(invite=invite(founder)), invite(founder)
    # Only the leader's registrar reads this clock.
    monkeypatch.setattr("hivetrain.swarm.peer.admission.time", type("Later", (), {"time": lambda: 1e10}))
    with pytest.raises(AdmissionError, match="invitation has expired"):
        guest.train()
    with pytest.raises(AdmissionError, match="invitation has expired"):
        swarm.add(invite=unused)
    assert not guest.leads and founder.manager.members == []


def test_a_ban_is_told_outlasts_the_leader_and_can_be_lifted(swarm, tmp_path):
    founder, heir = swarm.add(target_batch_size=8), swarm.add()
    banned = swarm.add(identity_path=tmp_path / "key")
    ban(founder, banned.opt.peer_id)
    with pytest.raises(AdmissionError, match="banned from the run: noise"):
        banned.train()
    banned.opt.close()
    wait_until(lambda: founder.standbys == [heir.opt.peer_id])
    founder.opt.close()
    wait_until(lambda: heir.leads)
    with pytest.raises(AdmissionError, match="banned from the run: noise"):
        swarm.add(identity_path=tmp_path / "key", initial_peers=heir.opt.addresses)
    ban(heir, banned.opt.peer_id, bars=False)
    assert one_round([swarm.add(identity_path=tmp_path / "key", initial_peers=heir.opt.addresses)]).samples == 8


def test_a_listed_run_and_a_pinned_founder(swarm, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with contextlib.closing(KeyFile(tmp_path / "key")) as key:
        listed = key.identity.peer_id
    founder = swarm.add(allowed_peers=[listed], target_batch_size=8)
    member = swarm.add(identity_path=tmp_path / "key", founder=founder.opt.peer_id)
    with pytest.raises(AdmissionError, match=r"ask its organiser to list this one, Qm\w{44}"):
        swarm.add(initial_peers=member.opt.addresses)
    with pytest.raises(MismatchError, match=f"founded by {founder.opt.peer_id}, not {listed}"):
        swarm.add(initial_peers=member.opt.addresses, founder=listed)
    assert one_round([member]).samples == 8 and "run is open" not in caplog.text


def test_a_run_that_is_declared_open_says_so_and_clips_a_hundredfold_gradient(swarm, caplog):
    caplog.set_level(logging.INFO)
    swarm.add(target_batch_size=24, admission="open"), swarm.add()
    loud = swarm.add(loss=lambda model, inputs: 100 * loss_of(model, inputs))
    commit = one_round(swarm.trainers)
    assert {part.clipped for part in commit.parts} == {(commit.contributors.index(loud.opt.peer_id),)}
    wait_until(lambda: "reducers scaled this peer's work down" in caplog.text)
    assert "This run is open" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"admission": "listed"}, "nobody is"),
        ({"allowed_peers": ["Qm"]}, "not a peer id"),
        ({"invite": "hunter2"}, "^invite: that is not an invitation's token; [^2]*$"),
        ({"founder": "hivetrain1_secret"}, "^founder: '<token>' is not a peer id"),
        ({"validators": "coordinator"}, "has its own loop"),
    ],
)
def test_a_bad_setting_is_named(swarm, settings, message):
    with pytest.raises(ConfigError, match=message):
        swarm.add(**settings)


@pytest.mark.parametrize(
    "given", [{}, {"max_peer_weight": None, "clipping": "extreme", "validators": "none", "reducers": "all"}]
)
def test_a_restart_keeps_the_defences_unless_it_names_them(given):
    stored = with_defaults(RunSettings(run_id="test", admission="open"), None, trains=False, can_validate=True)
    run = with_defaults(RunSettings(run_id="test", **given), stored, trains=False, can_validate=True)
    wanted = (None, "extreme", None, "all") if given else (16, "median", ["coordinator"], "trusted")
    assert (run.max_peer_weight, run.clipping, run.validators, run.reducers) == wanted
