from math import inf, nan

import pytest

from hivetrain.coordinator.aggregator import StepAggregator
from hivetrain.swarm.peer.dht_metrics import PeerMetrics


def record(step, loss=2.0, mini_steps=1, samples=8, speed=10.0):
    return PeerMetrics(
        step=step, samples_per_second=speed, samples_accumulated=samples, loss=loss, mini_steps=mini_steps
    )


def aggregate(*readings, last_step=None):
    aggregator = StepAggregator(last_step)
    return [metrics for reading in readings for metrics in aggregator.add(reading)]


def summary_of(**records):
    (metrics,) = aggregate(records, records)
    return metrics


def test_loss_is_a_mean_over_mini_steps_weighted_by_samples():
    metrics = summary_of(a=record(1, loss=8.0, mini_steps=4, samples=8), b=record(1, loss=6.0, samples=24, speed=5.0))
    assert metrics.loss == (2.0 * 8 + 6.0 * 24) / 32
    assert (metrics.samples, metrics.alive_peers, metrics.samples_per_second) == (32, 2, 15.0)


def test_steps_are_not_mixed_and_come_once():
    ahead = {"a": record(2, loss=1.0), "b": record(1, loss=5.0)}
    level = {"a": record(2, loss=1.0), "b": record(2, loss=2.0)}
    steps = aggregate({"a": record(1, loss=3.0)}, ahead, level, level, level)
    assert [(metrics.step, metrics.loss, metrics.alive_peers) for metrics in steps] == [(1, 4.0, 2), (2, 1.5, 2)]


@pytest.mark.parametrize("stuck_at", [1, 10**9], ids=["dead", "far ahead"])
def test_a_peer_that_stands_still_holds_nothing_up(stuck_at):
    aggregator = StepAggregator(last_step=1)
    readings = [{"live": record(step), "stuck": record(stuck_at)} for step in (2, 3, 4)]
    steps = [metrics for reading in readings for metrics in aggregator.add(reading)]
    assert [(metrics.step, metrics.alive_peers) for metrics in steps] == [(2, 1), (3, 1)]


def test_the_exit_reports_the_open_step_and_not_a_lone_claim():
    aggregator = StepAggregator()
    aggregator.add({"a": record(5), "b": record(5), "c": record(10**9)})
    assert [metrics.step for metrics in aggregator.flush()] == [5]
    assert aggregator.flush() == []


def test_zeros_are_not_divided_by():
    assert summary_of(a=record(0, loss=0.0, mini_steps=0, samples=0)).loss is None
    assert summary_of(a=record(1, loss=6.0, mini_steps=2, samples=0)).loss == 3.0


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_non_finite_values_are_left_out(value):
    metrics = summary_of(a=record(1), b=record(1, loss=value, speed=value))
    assert (metrics.loss, metrics.samples_per_second, metrics.alive_peers) == (2.0, 10.0, 2)


def test_sums_that_overflow_are_unknown_and_negative_counts_are_ignored():
    huge = record(1, loss=1e308, speed=1e308)
    metrics = summary_of(a=huge, b=huge, c=record(1, samples=-16))
    assert (metrics.loss, metrics.samples_per_second, metrics.samples) == (None, None, 16)


def test_a_restart_repeats_no_step_and_an_empty_reading_loses_none():
    steps = aggregate({"a": record(3)}, {"a": record(4)}, {}, {"a": record(5)}, last_step=3)
    assert [metrics.step for metrics in steps] == [4]
