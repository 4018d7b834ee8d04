"""Plans and commits reach members through a forwarder, whatever that forwarder does."""

import asyncio
from types import SimpleNamespace

from hivetrain.config.peer import PeerSettings
from hivetrain.protocol import timing
from hivetrain.protocol.leader import forwarding
from hivetrain.protocol.messages import Abandoned, BroadcastNotice, Contact, Encoding, GetBroadcast, Heartbeat
from hivetrain.protocol.wire import digest, encode_message
from hivetrain.swarm.auxiliary import Auxiliary
from hivetrain.swarm.member import broadcast_cache
from hivetrain.swarm.member.broadcasts import Broadcasts
from hivetrain.swarm.peer.peer import Peer
from tests.support.swarm import LOOPBACK, assert_identical, one_round, wait_until


def test_members_get_the_leaders_bytes_from_an_honest_a_lying_and_a_silent_forwarder(swarm, monkeypatch):
    monkeypatch.setattr(forwarding, "LEAST_BYTES_FORWARDED", 0)
    monkeypatch.setattr(forwarding, "MOST_FORWARDERS", 1)
    # Without back-offs, the same member forwards throughout.
    fell_back = []
    monkeypatch.setattr(forwarding.Forwarding, "fell_back", lambda self, peer, *_: fell_back.append(peer))
    monkeypatch.setattr(timing, "forwarding_timeout", lambda size: 30)
    timed = set()
    monkeypatch.setattr(forwarding.Forwarding, "timed", lambda self, peer, *_: timed.add(peer))
    monkeypatch.setattr(timing, "QUICK_FETCH_SECONDS", 0)
    founder, forwarder = swarm.add(target_batch_size=24, max_steps=3), swarm.add(bandwidth=1000)
    client = swarm.add(client_mode=True)
    peer = swarm.enter_context(Peer(PeerSettings(initial_peers=founder.opt.addresses, host_maddrs=LOOPBACK)))
    peer.find_run()
    serving = swarm.start((auxiliary := Auxiliary(peer)).run)
    wait_until(lambda: len(founder.manager.members) == 3)
    requests = forwarder.manager.peer.requests
    answer, served = requests[GetBroadcast], set()

    async def honestly(stream, request):
        served.add(stream.peer)
        await answer(stream, request)

    async def with_a_bit_flipped(stream, request):
        send = stream.send
        stream.send = lambda message, body: send(message, memoryview(bytes(body[:-1]) + bytes([body[-1] ^ 1])))
        await answer(stream, request)

    async def never(stream, request):
        await stream.receive()

    for step, behaviour in enumerate((honestly, with_a_bit_flipped, never), 1):
        requests[GetBroadcast] = behaviour
        if behaviour is never:
            monkeypatch.setattr(timing, "forwarding_timeout", lambda size: 0.2)
        fell_back.clear()
        assert len(one_round(swarm.trainers).shares) == 3
        wait_until(lambda step=step: auxiliary.step == step)
        assert served == {client.opt.peer_id, peer.peer_id}
        assert set(fell_back) == (set() if behaviour is honestly else served)
    assert timed == served
    assert_identical(swarm.trainers)
    founder.opt.close()
    assert serving.result()


def test_messages_are_fetched_together_and_handled_in_order(monkeypatch):
    first, second = (Encoding(round=number, peers=()) for number in (1, 2))
    bodies = {digest(body): body for body in map(encode_message, (first, second))}
    first_notice, second_notice = (
        BroadcastNotice(hash=body_hash, size=len(body), forwarder=Contact(peer="F", addresses=()))
        for body_hash, body in bodies.items()
    )

    async def follow():
        asked, handled, release = asyncio.Queue(), asyncio.Queue(), asyncio.Event()

        async def download(self, source, notice):
            asked.put_nowait(notice)
            if notice == first_notice:
                await release.wait()
            return bodies[notice.hash]

        monkeypatch.setattr(Broadcasts, "_download", download)
        monkeypatch.setattr(timing, "forwarding_timeout", lambda size: None)
        peer, stream = SimpleNamespace(requests={}), SimpleNamespace(closed=False, send=lambda report: None)
        with Broadcasts(peer, Contact(peer="L", addresses=()), stream, handled.put_nowait) as broadcasts:
            for notice in (first_notice, second_notice):
                assert broadcasts.receive(notice) is None
                assert await asked.get() == notice
            assert broadcasts.receive(Abandoned(round=2)) is broadcasts.receive(first_notice) is None
            assert broadcasts.receive(Heartbeat()) == Heartbeat() and handled.empty()
            release.set()
            assert [await handled.get() for _ in range(4)] == [first, second, Abandoned(round=2), first]

    asyncio.run(asyncio.wait_for(follow(), 30))


def test_the_cache_keeps_only_the_newest_messages(monkeypatch):
    monkeypatch.setattr(broadcast_cache, "_MOST_BYTES", 6)
    cache = broadcast_cache.BroadcastCache()
    for body in (b"one", b"two", b"one", b"six"):
        cache.add(body)
    assert list(cache._bodies) == [digest(b"one"), digest(b"six")]
