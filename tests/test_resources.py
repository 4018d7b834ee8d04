"""What goes on for weeks must not pile anything up."""

import contextlib
import gc
import sys
import tempfile
import time
from typing import NamedTuple

import psutil
import pytest
from hivemind.utils.timed_storage import HeapEntry

from hivetrain.config.peer import PeerSettings
from hivetrain.protocol.messages import Contribution
from hivetrain.protocol.wire import decode_message
from hivetrain.swarm.allreduce.data_stream import DataStream
from hivetrain.swarm.peer.dht_metrics import PeerMetrics
from hivetrain.swarm.peer.peer import Peer
from tests.support.swarm import LOOPBACK, wait_until


class Usage(NamedTuple):
    megabytes: float
    objects: int
    descriptors: int
    temporary_files: int


def is_about_to_expire(thing):
    """hivemind notes each reading of a record until that record's life is over, and sweeps at the next reading."""
    return type(thing) is HeapEntry and thing.expiration_time > time.time() - 5


@pytest.fixture
def usage(tmp_path_factory, monkeypatch):
    """Measures this process and its daemons."""
    temporary = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    # By default a daemon's heap may grow to twice what it uses, which takes thousands of calls and looks like a leak.
    monkeypatch.setenv("GOGC", "10")
    # Such as the S3 server, whose memory grows by itself.
    of_other_tests = set(psutil.Process().children(recursive=True))

    def measure():
        gc.collect()
        family = [psutil.Process(), *set(psutil.Process().children(recursive=True)) - of_other_tests]
        return Usage(
            megabytes=sum(each.memory_info().rss for each in family) / 1e6,
            objects=sum(not is_about_to_expire(each) for each in gc.get_objects()),
            descriptors=sum(each.num_fds() for each in family),
            temporary_files=len(list(temporary.rglob("*"))),
        )

    return measure


def assert_flat(before, after, allowance):
    growth = Usage(*(late - early for early, late in zip(before, after, strict=True)))
    assert all(grown <= allowed for grown, allowed in zip(growth, allowance, strict=True)), growth


def test_a_hundred_rounds_that_time_out(usage, swarm, monkeypatch):
    """Each seals 1.6 MB, which never arrives. Clocks tick faster here, so that a round is soon over."""
    for name, module in list(sys.modules.items()):
        if name.startswith("hivetrain.") and hasattr(module, "TICK_SECONDS"):
            monkeypatch.setattr(module, "TICK_SECONDS", 0.01)
    lost_rounds, send = set(), DataStream.send

    def lose_contributions(channel, message, outgoing=None):
        if isinstance(decoded := decode_message(message), Contribution):
            lost_rounds.add(decoded.round)
        else:
            send(channel, message, outgoing)

    swarm.add(target_batch_size=8, averaging_timeout=0.02, compression="none")
    member = swarm.add(client_mode=True)
    with monkeypatch.context() as fault:
        fault.setattr(DataStream, "send", lose_contributions)
        member.train(until=lambda _: len(lost_rounds) >= 10)
        before = usage()
        member.train(until=lambda _: len(lost_rounds) >= 110)
        assert_flat(before, usage(), Usage(megabytes=30, objects=1000, descriptors=6, temporary_files=0))
    assert member.opt.global_step == 0
    member.train(until=lambda trainer: trainer.opt.global_step >= 1)


@pytest.mark.timeout(400)
def test_ten_thousand_metric_polls(usage, monkeypatch):
    # hivemind holds a few kB for each reading while the record lives, so a long life would look like a leak.
    monkeypatch.setattr("hivetrain.swarm.peer.dht_metrics._LIFETIME_SECONDS", 6)
    monkeypatch.setattr("hivetrain.swarm.peer.dht_metrics.PUBLISH_SECONDS", 0.5)
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(Peer(PeerSettings.parse({"host_maddrs": LOOPBACK})))
        dht_metrics = reader.open_metrics("test")
        writer = stack.enter_context(
            Peer(PeerSettings.parse({"host_maddrs": LOOPBACK, "initial_peers": reader.addresses}))
        )
        metrics = PeerMetrics(step=3, samples_per_second=10, samples_accumulated=16, loss=4.5, mini_steps=2)
        writer.open_metrics("test").publish(metrics)
        wait_until(dht_metrics.read)

        def poll(times):
            assert all(dht_metrics.read() == {writer.peer_id: metrics} for _ in range(times))
            return usage()

        # The first ones bring the daemons' heaps to their working size.
        assert_flat(poll(1000), poll(9000), Usage(megabytes=15, objects=1000, descriptors=6, temporary_files=0))
