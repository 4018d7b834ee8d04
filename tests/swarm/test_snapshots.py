"""A joiner's download: bad donors, broken transfers, and the donor's own rounds."""

import asyncio
import errno
import mmap
import shutil
import threading

import pytest
import torch

from hivetrain.errors import NetworkError, SyncError
from hivetrain.protocol.messages import Chunk, GetSnapshot
from hivetrain.protocol.sync import Cause
from hivetrain.replica.replica import Replica
from hivetrain.replica.state_tree import copy_to_cpu
from hivetrain.replica.stored_tensors import TensorFile
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.state_transfer import snapshot_download, snapshot_server
from hivetrain.swarm.state_transfer.catch_up import CatchUp
from hivetrain.transport.stream import Stream
from tests.support.swarm import assert_identical, build_model, one_round, wait_until


def server_of(trainer):
    return trainer.manager.peer.requests[GetSnapshot].__self__._snapshots


@pytest.fixture
def on_chunk(monkeypatch):
    """Calls a hook with the stream and the count of chunks, before each that a donor sends."""

    def install(hook):
        send, sent = Stream.send, []

        def watched(stream, message, payload=None):
            if isinstance(message, Chunk) and payload is not None and not stream.closed:
                hook(stream, len(sent))
                sent.append(payload.nbytes)
            send(stream, message, payload)

        monkeypatch.setattr(Stream, "send", watched)
        return sent

    return install


FORGERIES = {
    "a weight": lambda snapshot: snapshot["weights"][0][0, :1].add_(0.01),
    "a shape": lambda snapshot: snapshot["weights"].__setitem__(0, torch.zeros(3)),
    "a moment": lambda snapshot: snapshot["state"][0].pop("exp_avg"),
}


def test_three_donors_that_forge_are_passed_over_and_a_fourth_works(swarm, monkeypatch, caplog):
    founder, *donors = swarm.add(target_batch_size=8), *(swarm.add() for _ in range(4))
    one_round([founder], donors)
    honest, forgeries = Replica.snapshot, list(FORGERIES.values())

    def forged(replica):
        snapshot = copy_to_cpu(honest(replica))
        if forgeries:
            forgeries.pop()(snapshot)
        return snapshot

    monkeypatch.setattr(Replica, "snapshot", forged)
    swarm.add()
    assert sum(f"Cannot take the run's state from {donor.opt.peer_id}" in caplog.text for donor in donors) == 3
    assert_identical(swarm.trainers)


def test_a_donor_that_dies_halfway_is_passed_over(swarm, on_chunk, caplog):
    founder, donor = swarm.add(target_batch_size=8), swarm.add()
    one_round([founder], [donor])
    on_chunk(lambda stream, count: count == 6 and (donor.crash(), stream.close()))
    joiner = swarm.add()
    assert f"Cannot take the run's state from {donor.opt.peer_id}" in caplog.text
    assert_identical([founder, joiner])


def test_a_donor_whose_disk_fills_sends_the_joiner_elsewhere_and_trains_on(swarm, monkeypatch, caplog):
    founder, donor = swarm.add(target_batch_size=8), swarm.add()
    one_round([founder], [donor])
    write, files = TensorFile.write, []

    def fill_the_first_file(file, offset, data):
        files.append(file)
        if file is files[0] and offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, offset, data)

    monkeypatch.setattr(TensorFile, "write", fill_the_first_file)
    joiner = swarm.add()
    assert f"from {donor.opt.peer_id} (the donor's disk cannot hold a snapshot)" in caplog.text
    one_round([donor], [founder, joiner])
    assert_identical(swarm.trainers)
    wait_until(lambda: all(file._file.closed for file in files))


def test_a_joiner_without_room_says_so_and_stops_the_leader_only_once(swarm, monkeypatch, tmp_path):
    founder = swarm.add()
    founder.manager.peer.folder, usage, asked = tmp_path, shutil.disk_usage(tmp_path), []

    def room_for_the_founder(folder):
        asked.append(folder)
        return usage if folder == tmp_path else usage._replace(free=0)

    monkeypatch.setattr(shutil, "disk_usage", room_for_the_founder)
    with pytest.raises(SyncError, match=r"this peer's disk cannot hold it .* MB must be free.* free some space"):
        swarm.add()
    assert asked.count(tmp_path) == 1


def test_a_broken_transfer_goes_on_from_where_it_stopped(swarm, on_chunk, monkeypatch, caplog):
    founder = swarm.add(target_batch_size=8)
    founder.micro_batch()
    monkeypatch.setattr(snapshot_server, "_WINDOW", 0)
    whole = on_chunk(lambda stream, count: None)
    swarm.add().opt.close()
    chunks = len(whole)
    broken = on_chunk(lambda stream, count: count in (4, 9) and stream.close())
    joiner = swarm.add()
    assert len(broken) == chunks + 2
    assert "Cannot take" not in caplog.text
    assert_identical([founder, joiner])


def test_a_download_goes_on_past_every_timeout_while_the_donor_trains(swarm, monkeypatch):
    founder = swarm.add(target_batch_size=8)
    founder.micro_batch()
    monkeypatch.setattr(snapshot_server, "_WINDOW", 0)
    send, steps_at_chunks = Stream.send, []

    def acknowledge_late(stream, message, payload=None):
        if isinstance(message, Chunk) and payload is None:
            steps_at_chunks.append(founder.opt.global_step)
            asyncio.get_running_loop().call_later(0.2, send, stream, message)
        else:
            send(stream, message, payload)

    monkeypatch.setattr(Stream, "send", acknowledge_late)
    joining = swarm.start(lambda: swarm.add(join_timeout=1, leader_timeout=1))
    founder.train(until=lambda _: joining.done())
    joining.result().catch_up(founder.opt.global_step)
    assert len(set(steps_at_chunks)) > 2
    assert_identical(swarm.trainers)


@pytest.mark.usefixtures("every_strategy")
def test_a_fresh_joiner_that_is_left_alone_does_not_lead(swarm, on_chunk):
    founder = swarm.add(target_batch_size=8)
    founder.micro_batch()
    on_chunk(lambda stream, count: count == 1 and (founder.crash(), stream.close()))
    model = build_model(5)
    with pytest.raises(NetworkError, match="no standby has taken over"):
        swarm.add(model, leader_timeout=2)
    assert all(map(torch.equal, model.parameters(), build_model(5).parameters()))


@pytest.mark.usefixtures("every_strategy")
def test_a_joiner_whose_leader_dies_gets_the_state_from_the_next(swarm, on_chunk):
    founder, standby = swarm.add(target_batch_size=8), swarm.add()
    one_round([founder], [standby])
    wait_until(lambda: standby.standbys)
    struck = threading.Event()
    on_chunk(lambda stream, count: count == 1 and (founder.crash(), struck.set()))
    joiner = swarm.add()
    assert struck.is_set()
    assert one_round([joiner], [standby]).step == 2
    assert_identical([standby, joiner])


def test_joiners_queue_at_a_busy_leader(swarm, monkeypatch):
    founder = swarm.add()
    queue = server_of(founder)._slots
    runtime, traffic = founder.manager.peer.runtime, founder.manager.peer.node.traffic
    for _ in range(2):
        runtime.run(queue.acquire())
    monkeypatch.setattr(snapshot_download, "copy_seconds", lambda blueprint: 0)
    joining = swarm.start(swarm.add)
    wait_until(lambda: queue._waiters)
    asked, heartbeat_bytes = traffic.sent, 20
    wait_until(lambda: traffic.sent >= asked + 4 * heartbeat_bytes)
    assert len(queue._waiters) == 1
    runtime.loop.call_soon_threadsafe(queue.release)
    joining.result()
    assert_identical(swarm.trainers)


def test_a_joiner_that_cannot_keep_up_states_the_bandwidth_that_it_has_and_needs(swarm, monkeypatch):
    founder = swarm.add(target_batch_size=8)
    monkeypatch.setattr("hivetrain.swarm.history._SMALLEST_BACKLOG_BYTES", 0)
    monkeypatch.setattr("hivetrain.swarm.history._BACKLOG_BYTES_PER_VALUE", 2)
    receive, update_sync, reasons = snapshot_download.SnapshotDownload._receive, Inbox.update_sync, []

    def note_falling_behind(inbox, event):
        update_sync(inbox, event)
        reasons[:] = [event] if event is Cause.TOO_FAR_BEHIND else []

    monkeypatch.setattr(Inbox, "update_sync", note_falling_behind)

    async def receive_too_late(download):
        while not reasons:
            await asyncio.sleep(0.01)
        await receive(download)

    monkeypatch.setattr(snapshot_download.SnapshotDownload, "_receive", receive_too_late)
    joining = swarm.start(swarm.add)
    founder.train(until=lambda _: joining.done())
    with pytest.raises(SyncError, match=r"received [\d.]+ Mbit/s, and needs more than the [\d.]+ Mbit/s"):
        joining.result()


def test_the_updates_that_a_joiner_queues_wait_on_its_disk(swarm, monkeypatch):
    founder = swarm.add(target_batch_size=8)
    monkeypatch.setattr("hivetrain.swarm.update_queue._MEMORY_BYTES", 0)
    verify, queues = CatchUp._verify, []

    def is_on_disk(update):
        return isinstance(update.payloads[0].obj, mmap.mmap)

    def verify_late(catch_up, leaders):
        queues.append(queue := catch_up._inbox.updates)
        wait_until(lambda: sum(map(is_on_disk, list(queue.pending))) >= 2)
        verify(catch_up, leaders)

    monkeypatch.setattr(CatchUp, "_verify", verify_late)
    joining = swarm.start(swarm.add)
    founder.train(until=lambda _: joining.done())
    joining.result().catch_up(founder.opt.global_step)
    assert_identical(swarm.trainers)
    wait_until(lambda: queues[0]._spool._file is None)
