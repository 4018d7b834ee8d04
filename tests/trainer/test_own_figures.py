"""What a trainer says of its own speed and of the work that it gave."""

from types import SimpleNamespace

from hivetrain.swarm.stats import WorkStats
from hivetrain.trainer.pause_clock import PauseClock
from tests.support.swarm import wait_until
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
