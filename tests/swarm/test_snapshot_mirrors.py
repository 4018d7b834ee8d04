"""A joiner that draws one donor's snapshot from several members at once."""

import asyncio
import logging
from collections import Counter

import pytest
import torch

from hivetrain.errors import NetworkError
from hivetrain.protocol.messages import Chunk, GetChunk, GetSnapshot, SnapshotHeader
from hivetrain.replica.state_tree import copy_to_cpu, flatten
from hivetrain.swarm.state_transfer import catch_up, snapshot_download
from hivetrain.swarm.state_transfer.snapshot_download import SnapshotDownload
from hivetrain.transport.requests import ask
from tests.support.swarm import assert_identical, one_round, wait_until


@pytest.fixture
def members(swarm, monkeypatch, caplog):
    """A founder and three members, a step into their run."""
    founder, *others = swarm.add(target_batch_size=8), *(swarm.add() for _ in range(3))
    one_round([founder], others)
    caplog.set_level(logging.INFO, snapshot_download.__name__)
    monkeypatch.setattr(catch_up, "_LEAST_VALUES_FOR_MIRRORS", 0)
    monkeypatch.setattr(snapshot_download, "_CHUNKS_ASKED", 1)
    return {trainer.opt.peer_id: trainer for trainer in others}


@pytest.fixture
def kept(monkeypatch):
    """Counts the chunks kept from the donor and from mirrors. The donor starts once every mirror is done or stalls."""
    fetch, keep, counts, ended = SnapshotDownload._fetch, SnapshotDownload._keep, Counter(), asyncio.Semaphore(0)

    async def mirrors_first(download, stream, snapshot, wanted, is_mirror):
        for _ in () if is_mirror else download._mirrors:
            await ended.acquire()
        if is_mirror and counts["stall"]:
            stream.expect = lambda *_: (ended.release(), asyncio.Event().wait())[1]
        try:
            await fetch(download, stream, snapshot, wanted, is_mirror)
        finally:
            ended.release()

    async def counted(download, snapshot, index, chunk, expected):
        await keep(download, snapshot, index, chunk, expected)
        counts["donor" if expected is None else "mirrors"] += 1

    monkeypatch.setattr(SnapshotDownload, "_fetch", mirrors_first)
    monkeypatch.setattr(SnapshotDownload, "_keep", counted)
    return counts


def offers_of(trainer):
    return trainer.manager.peer.requests[GetSnapshot].__self__._snapshots._offers


def test_mirrors_can_send_the_whole_state_and_keep_no_file(swarm, members, kept, caplog):
    swarm.add()
    assert kept["mirrors"] and not kept["donor"]
    assert "without the help" not in caplog.text
    assert_identical(swarm.trainers)
    wait_until(lambda: not any(map(offers_of, members.values())))


def test_mirrors_that_differ_in_the_last_bit_are_dropped_and_change_nothing(swarm, members, kept, monkeypatch, caplog):
    take_state = catch_up.CatchUp._take_state

    def with_unlike_mirrors(joiner, donor, mirrors, welcome):
        for mirror in mirrors:
            replica = members[mirror.peer].opt._replica
            snapshot = copy_to_cpu(replica.snapshot())
            for weights in flatten(snapshot["weights"])[1].values():
                weights.view(torch.int32).bitwise_xor_(1)
            replica.snapshot = lambda snapshot=snapshot: snapshot
        take_state(joiner, donor, mirrors, welcome)

    monkeypatch.setattr(catch_up.CatchUp, "_take_state", with_unlike_mirrors)
    swarm.add()
    assert caplog.text.count("its bytes differ from the donor's") == 2
    assert kept["donor"] and "Cannot take" not in caplog.text
    assert_identical(swarm.trainers)


def test_mirrors_that_stall_are_not_waited_for(swarm, members, kept):
    kept["stall"] = 1
    swarm.add()
    assert not kept["mirrors"]
    assert_identical(swarm.trainers)
    wait_until(lambda: not any(map(offers_of, members.values())))


@pytest.mark.parametrize("message", [GetChunk(index=0), GetChunk(index=10**6), GetSnapshot(min_step=0)])
def test_a_donor_hangs_up_on_a_repeated_or_impossible_request(swarm, message):
    founder, member = swarm.add(), swarm.add()

    async def misuse():
        async with ask(member.manager.peer.node, founder.manager.peer.node.contact, GetSnapshot(min_step=0)) as stream:
            await stream.expect(SnapshotHeader)
            stream.send(GetChunk(index=0))
            await stream.expect(Chunk, 1 << 20)
            stream.send(message)
            await stream.expect(Chunk, 1 << 20)

    with pytest.raises(NetworkError) as raised:
        member.manager.peer.runtime.run(misuse())
    assert "did not answer" not in str(raised.value)


def test_mirrors_are_stopped_only_once_however_many_donors_fail(swarm, members, monkeypatch):
    take_state, mirror_counts = catch_up.CatchUp._take_state, []

    def fail_twice(joiner, donor, mirrors, welcome):
        mirror_counts.append(len(mirrors))
        if len(mirror_counts) < 3:
            raise NetworkError("it is gone")
        take_state(joiner, donor, mirrors, welcome)

    monkeypatch.setattr(catch_up.CatchUp, "_take_state", fail_twice)
    swarm.add()
    assert mirror_counts == [2, 0, 0]


def test_a_broken_transfers_snapshot_makes_way_for_two_that_begin_at_once(swarm):
    founder, member = swarm.add(), swarm.add()
    peer, server = member.manager.peer, founder.manager.peer.requests[GetSnapshot].__self__._snapshots

    async def break_off():
        async with ask(peer.node, founder.manager.peer.node.contact, GetSnapshot(min_step=0)) as stream:
            await stream.expect(SnapshotHeader)

    async def two_at_once():
        await asyncio.gather(server._new_offer(False), server._new_offer(False))

    peer.runtime.run(break_off())
    wait_until(lambda: [offer.readers for offer in offers_of(founder).values()] == [0])
    founder.manager.peer.runtime.run(two_at_once())
    assert len(offers_of(founder)) == 2
