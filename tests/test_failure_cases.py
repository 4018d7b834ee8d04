"""Trainers that are stopped or have a wrong clock, as the commands that users start."""

import os
import signal
import socket
import time

import psutil

from tests.support.swarm import wait_until

FLAGS = ["--refresh_period=0.1", "--store_checkpoints=false"]


def is_waiting(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(0.2)
    return sum(process.cpu_times()[:2]) - before < 0.02


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_trainer_stopped_in_mid_round_leaves_nothing_and_restarts_at_once_on_its_port_and_key(organiser):
    coordinator = organiser.coordinator(*FLAGS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        listen = f"--host_maddrs=/ip4/127.0.0.1/tcp/{probe.getsockname()[1]}"
    other, trainer = organiser.trainer("other"), organiser.trainer("stopped", listen)
    peer_id = trainer.peer_id
    for stop, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        coordinator.expect_next("2 peers")
        # A round waits seconds for a suspended peer, and nothing else makes a trainer stop computing.
        other.process.suspend()
        wait_until(lambda process=trainer.process: is_waiting(process), seconds=4)
        family = trainer.process.children(recursive=True)
        sockets = [each.laddr for child in family for each in child.net_connections("unix") if each.laddr]
        assert sockets
        trainer.process.send_signal(stop)
        assert trainer.wait() == status, trainer.output
        other.process.resume()

        started = time.monotonic()
        trainer = organiser.trainer("stopped", listen)
        # Had the leader kept the old member, it would refuse this key until 8 s of silence had passed.
        assert time.monotonic() - started < 6
        assert trainer.peer_id == peer_id
        assert all(map(is_gone, family))
        assert not any(map(os.path.exists, sockets))
    coordinator.expect_next("2 peers")
    assert "state again" not in other.output


def test_a_trainer_whose_clock_is_10_s_off_trains_and_its_metrics_are_read(organiser):
    coordinator = organiser.coordinator(*FLAGS)
    for offset in (10, -10):
        # Alone in the run, so that the steps and the speed can only be its own.
        with organiser.trainer(f"clock{offset:+}", clock_offset=offset) as trainer:
            coordinator.expect_next(r"1 peers?, [0-9.]+ samples/s")
            assert "warning" not in trainer.output.lower()
