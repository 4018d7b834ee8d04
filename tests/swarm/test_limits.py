"""Past a limit a peer is refused at once, and the run goes on."""

import contextlib
import struct

import pytest

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import NetworkError
from hivetrain.protocol import limits
from hivetrain.protocol.limits import TokenBucket
from hivetrain.protocol.messages import Describe, Description, NoContribution
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.libp2p.node import contacts_of
from hivetrain.transport.requests import REQUEST_PROTOCOL, ask
from hivetrain.transport.stream import MAX_MESSAGE, RefusedError
from tests.support.swarm import assert_identical, one_round, wait_until


@pytest.fixture
def visit(swarm):
    """Runs `act(node, contact)` on a peer outside the run, and then checks that the run still steps."""
    founder = swarm.add(target_batch_size=8)
    visitor = swarm.enter_context(Peer(PeerSettings(client_mode=True, initial_peers=founder.opt.addresses)))
    yield lambda act: visitor.runtime.run(act(visitor.node, *contacts_of(founder.opt.addresses)))
    assert one_round([founder]).step == 1


async def describe(node, contact):
    async with ask(node, contact, Describe()) as stream:
        return await stream.expect(Description)


def test_too_many_streams(visit):
    async def hold_streams(node, contact):
        with contextlib.ExitStack() as held:
            for _ in range(limits.MAX_STREAMS_PER_PEER):
                stream = held.enter_context(contextlib.closing(await node.open(contact, REQUEST_PROTOCOL)))
                stream.send(Describe())
                await stream.expect(Description)
            await describe(node, contact)

    with pytest.raises(RefusedError, match="may hold 32 streams"):
        visit(hold_streams)


def test_too_many_streams_a_second(swarm, visit):
    swarm.trainers[0].manager.peer.node._incoming = limits.TokenBuckets(rate=1)

    async def hurry(node, contact):
        for _ in range(100):
            await describe(node, contact)

    with pytest.raises(RefusedError, match="streams a second"):
        visit(hurry)


def test_a_message_that_is_too_large_is_refused_from_its_length_alone(visit):
    async def announce_a_large_frame(node, contact):
        with contextlib.closing(await node.open(contact, REQUEST_PROTOCOL)) as stream:
            stream._sock.send(struct.pack(">II", MAX_MESSAGE + 1, 0))
            await stream.answer(seconds=5)

    with pytest.raises(NetworkError, match="has closed"):
        visit(announce_a_large_frame)


def test_a_full_run(swarm, monkeypatch):
    monkeypatch.setattr("hivetrain.swarm.leader.handshake.MAX_MEMBERS", 1)
    founder, member = swarm.add(), swarm.add()
    with pytest.raises(NetworkError, match="the run is full"):
        swarm.add()
    member.opt.close()
    wait_until(lambda: not founder.manager.members)
    assert_identical([founder, swarm.add()])


def test_a_member_that_floods_the_leader_is_dropped(swarm, monkeypatch, caplog):
    monkeypatch.setattr("hivetrain.swarm.leader.service.CONTROL_MESSAGE_RATE", 20)
    founder, member = swarm.add(target_batch_size=8), swarm.add()
    for _ in range(1000):
        member.manager.peer.runtime.loop.call_soon_threadsafe(member.manager.link.send, NoContribution(round=0))
    wait_until(lambda: f"Dropped {member.opt.peer_id}: it sent more than 20 messages a second" in caplog.text)
    assert one_round([founder]).step == 1


def test_an_allowance_gives_a_burst_and_then_its_rate():
    rate_limit = TokenBucket(rate=8)
    assert sum(rate_limit.take(100) for _ in range(1000)) == 8 * limits.BURST_SECONDS + 1
    assert sum(rate_limit.take(101) for _ in range(1000)) == 8
