"""What a trainer says of its own speed and of the work that it gave."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm.stats import WorkStats
from hivetrain.trainer.pause_clock import PauseClock
from hivetrain.trainer.reporter import Reporter
from tests.support.swarm import one_round, wait_until
from tests.swarm.test_orders import order


def test_a_pause_takes_no_time_by_the_clock_that_measures_speed(swarm):
    founder, wall = swarm.add(), SimpleNamespace(now=0)
    manager = founder.manager
    clock, orders = PauseClock(manager, lambda: wall.now), []
    manager.peer.access.listeners.append(orders.append)
    wall.now = 3
    order(founder, paused=True)
    wait_until(lambda: len(orders) == 1)
    wall.now = 600
    order(founder, paused=False)
    wait_until(lambda: len(orders) == 2)
    wall.now = 602
    assert clock.now() == 5


def test_earlier_visits_do_not_hide_dropped_work():
    stats = WorkStats("peer", settings=None, samples=100, earlier_samples=1000)
    assert [stats.dropped_samples(credited) for credited in (1200, 1100, 1040, 500)] == [0, 0, 60, 600]


def test_the_wait_for_the_first_step_does_not_make_a_trainer_look_slow(swarm, monkeypatch):
    wall, published = SimpleNamespace(now=0.0), []
    monkeypatch.setattr("hivetrain.trainer.reporter.PauseClock", lambda manager: PauseClock(manager, lambda: wall.now))
    trainer, ignored = swarm.add(target_batch_size=8), Mock()
    reporter = Reporter(trainer.opt, SimpleNamespace(publish=published.append), ignored, ignored, ignored)
    for seconds in (3600, 100):
        wall.now += seconds
        one_round([trainer])
        reporter.add(1.0, MicroBatch(8, 8, 1.0, None))
    first, second = (each.samples_per_second for each in published)
    assert first > 8 / 60
    assert second == pytest.approx(8 / 100, rel=0.01)
