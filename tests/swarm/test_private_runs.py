"""What a stranger who reaches a default run's port can get."""

import asyncio

import pytest
import torch
from hivemind.dht.routing import DHTID
from hivemind.utils import get_dht_time

import hivetrain
from hivetrain.config.addresses import secret_of, with_secret, without_secret
from hivetrain.config.peer import PeerSettings
from hivetrain.errors import AdmissionError, ConfigError, NetworkError
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.libp2p.node import contacts_of
from tests.support.swarm import LOOPBACK, wait_until

RUN = {"run_id": "r", "host_maddrs": LOOPBACK, "batch_size_per_step": 1}


def optimizer(**settings):
    weight = torch.nn.Parameter(torch.ones(4))
    return hivetrain.CollaborativeOptimizer(torch.optim.SGD([weight], lr=0.1), **RUN, **settings), weight


@pytest.fixture
def founder():
    with optimizer(target_batch_size=1)[0] as opt:
        opt._manager.peer.open_metrics("r")
        yield opt


def visitor(address):
    return Peer(PeerSettings(initial_peers=[address], client_mode=True))


def test_without_the_secret_there_is_no_manifest_and_no_dht(founder):
    with visitor(without_secret(founder.addresses[0])) as stranger:
        with pytest.raises(AdmissionError, match="private"):
            stranger.find_run(enters=False)
        records = stranger.runtime.run(stranger.open_records("r"))
        with pytest.raises(NetworkError, match="not in a DHT"):
            stranger.runtime.run(records.meet(contacts_of(founder.addresses)[0]))


def test_a_member_stores_in_the_dht_only_so_much_and_for_so_long(founder):
    async def stored(size, lifetime):
        records = await member.open_records("r")
        await records.meet(contact := contacts_of(founder.addresses)[0])
        record = [DHTID.generate()], [bytes(size)], get_dht_time() + lifetime
        return await records._dht.protocol.call_store(type(member.node.p2p.peer_id).from_base58(contact.peer), *record)

    async def flood():
        return await asyncio.gather(*(stored(500_000, 30) for _ in range(20)))

    with visitor(founder.addresses[0]) as member:
        assert member.runtime.run(stored(10, 30)) == [True]
        assert member.runtime.run(stored(10, 86400)) is None
        assert None in member.runtime.run(flood())


def test_a_changed_secret_outlasts_the_founders_process_and_lets_only_earlier_members_back(tmp_path):
    def found():
        return optimizer(target_batch_size=1, identity_path=tmp_path / "founder.key")[0]

    def join(founder, secret, **settings):
        return optimizer(initial_peers=with_secret(without_secret(founder.addresses[0]), secret), **settings)[0]

    with found() as founder:
        old = secret_of(founder.addresses)
        with join(founder, old, identity_path=tmp_path / "member.key") as member:
            with pytest.raises(ConfigError, match="only the founder"):
                member.change_secret()
            for _ in range(2):
                founder.change_secret()
            wait_until(lambda: secret_of(member.addresses) == secret_of(founder.addresses) != old)
        new = secret_of(founder.addresses)
    with found() as founder:
        assert secret_of(founder.addresses) == new
        with pytest.raises(AdmissionError, match="has been changed"):
            join(founder, old)
        with join(founder, old, identity_path=tmp_path / "member.key") as member:
            assert secret_of(member.addresses) == new


def test_no_stranger_may_lead_an_open_run():
    with optimizer(target_batch_size=1, admission="open")[0] as opt:
        assert not opt._manager.manifest.may_lead("QmStranger")
    with pytest.raises(ConfigError, match="any stranger lead"):
        optimizer(target_batch_size=1, admission="open", standbys="all")
