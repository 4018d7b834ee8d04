"""On an Apple GPU, one thread does all of hivetrain's device work, and never beside the loop's. The CPU stands in."""

import threading
import time

import pytest

from hivetrain.replica.replica import Replica
from hivetrain.strategies.gradients import GradientAccumulator
from hivetrain.strategies.local import LocalWork
from tests.support.swarm import assert_identical, build_model, loss_of

DEVICE_WORK = [
    *((Replica, name) for name in ("apply", "snapshot", "fingerprint")),
    *((owner, name) for owner in (GradientAccumulator, LocalWork) for name in ("add", "encode")),
]


@pytest.mark.parametrize("overlap", [False, True])
def test_seals_snapshots_and_fingerprints_wait_for_the_loop(swarm, every_strategy, monkeypatch, overlap):
    is_computing, calls = threading.Event(), []

    def slow_loss(model, inputs):
        is_computing.set()
        time.sleep(0.05)
        is_computing.clear()
        return loss_of(model, inputs)

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(self, *arguments, **options):
            if self is replica or self is work or self is getattr(work, "accumulator", None):
                calls.append((name, threading.current_thread().name, is_computing.is_set()))
            return method(self, *arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    with monkeypatch.context() as patch:
        patch.setattr("hivetrain.swarm.manager.SINGLE_THREADED_DEVICES", {"cpu"})
        mac = swarm.add(build_model(0, 8), loss=slow_loss, overlap=overlap, min_peers=2, max_steps=6)
    replica, work = mac.opt._replica, mac.opt._replica.strategy.work
    for owner, name in DEVICE_WORK:
        watch(owner, name)
    joining = swarm.start(lambda: swarm.add(build_model(1, 8)).train())
    mac.train()
    joining.result()

    assert_identical(swarm.trainers)
    assert {name for name, _, _ in calls} == {name for _, name in DEVICE_WORK}
    assert {(thread, overlapped) for _, thread, overlapped in calls} == {("hivetrain-state", False)}
