"""A peer finds out by itself whether it can be dialled, behind a real masquerading NAT."""

import logging

import pytest

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import ConfigError, HivetrainError
from hivetrain.swarm.auxiliary import Auxiliary
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.libp2p.dial_back import addresses_to_try
from tests.support.swarm import assert_identical, deals_seen_by, one_round, wait_until, warnings_in

PORT = 31337


@pytest.fixture(autouse=True)
def info_logged(caplog):
    caplog.set_level(logging.INFO, "hivetrain")


def auxiliary_on(host, swarm):
    with host.entered():
        peer = swarm.enter_context(Peer(PeerSettings(initial_peers=swarm.trainers[0].opt.addresses), offers_relay=True))
    peer.find_run()
    peer.find_reach()
    peer.require_reach("an auxiliary peer")
    return Auxiliary(peer), peer.peer_id


def test_each_peer_chooses_between_reducing_and_client_mode(internet, swarm, caplog):
    forwarding = internet.host_behind_nat(forwarded_port=PORT)
    founder = swarm.add_on(internet.public_host(), target_batch_size=40)
    public = swarm.add_on(internet.public_host())
    forwarded = swarm.add_on(forwarding, host_maddrs=[f"/ip4/0.0.0.0/tcp/{PORT}"])
    hidden = [swarm.add_on(internet.host_behind_nat(drops_unsolicited=silent)) for silent in (False, True)]

    assert forwarded.opt.addresses[0].startswith(f"/ip4/{forwarding.public_ip}/tcp/{PORT}/")
    assert [trainer.opt.addresses for trainer in hidden] == [[], []]
    assert caplog.text.count("so it is in client mode") == 2
    deal = deals_seen_by(founder.manager)
    assert len(one_round(swarm.trainers).shares) == 5
    assert set(deal()) == {trainer.opt.peer_id for trainer in (founder, public, forwarded)}
    assert_identical(swarm.trainers)
    assert warnings_in(caplog) == []


def test_a_peer_that_announces_a_dead_port_slows_nobody(internet, swarm, caplog):
    founder, host = swarm.add_on(internet.public_host(), target_batch_size=16), internet.public_host()
    mistaken = swarm.add_on(host, announce_maddrs=[f"/ip4/{host.ip}/tcp/{PORT}"])
    assert f"No peer can dial this one at /ip4/{host.ip}/tcp/{PORT}" in caplog.text
    deal = deals_seen_by(mistaken.manager)
    assert len(one_round(swarm.trainers).shares) == 2
    assert set(deal()) == {founder.opt.peer_id}
    assert warnings_in(caplog) == []


def test_an_auxiliary_peer_reduces_and_relays_so_that_a_peer_behind_nat_can_take_over(internet, swarm, caplog):
    founder = swarm.add_on(internet.public_host(), target_batch_size=16, max_steps=3)
    auxiliary, its_id = auxiliary_on(internet.public_host(), swarm)
    serving = swarm.start(auxiliary.run)
    wait_until(lambda: its_id in founder.manager.members)
    homes = [swarm.add_on(internet.host_behind_nat()) for _ in range(2)]
    assert caplog.text.count("is reached through a relay") == 2
    assert all(f"/p2p/{its_id}/p2p-circuit" in trainer.opt.addresses[0] for trainer in homes)
    assert f"Loaded the run's state at step 0 from {homes[0].opt.peer_id}" in caplog.text

    deal = deals_seen_by(homes[0].manager)
    assert one_round(homes, [founder]).alive_peers == 3
    assert set(deal()) == {founder.opt.peer_id, its_id}

    founder.crash()
    wait_until(lambda: len(homes[0].manager.members) == 2)
    swarm.train(homes)
    assert_identical(homes)
    assert set(deal()) == {its_id}
    homes[0].opt.close()
    serving.result()
    assert (auxiliary.step, auxiliary.parts_reduced > 3) == (3, True)


def test_an_auxiliary_peer_behind_nat_is_told_what_to_change(internet, swarm):
    swarm.add_on(internet.public_host())
    with pytest.raises(ConfigError, match="an auxiliary peer must be reachable"):
        auxiliary_on(internet.host_behind_nat(), swarm)


def test_an_auxiliary_peer_does_not_outstay_a_run_that_is_closed(swarm):
    founder = swarm.add(standbys="none")
    peer = swarm.enter_context(
        Peer(PeerSettings(initial_peers=founder.opt.addresses, host_maddrs=["/ip4/127.0.0.1/tcp/0"]))
    )
    peer.find_run()
    serving = swarm.start(Auxiliary(peer).run)
    wait_until(lambda: founder.manager.members)
    founder.opt.close()
    with pytest.raises(HivetrainError, match="the leader closed the run at step 0"):
        serving.result()


def test_a_dial_back_goes_to_no_private_host_but_the_callers():
    claimed = ["/ip4/10.0.0.5/tcp/22", "/ip4/127.0.0.1/tcp/7", "/ip4/11.77.9.2/tcp/8"]
    hosts = {address.split("/")[2] for address in addresses_to_try(claimed, "/ip4/11.77.1.2/tcp/50000")}
    assert hosts == {"11.77.9.2", "11.77.1.2"}
