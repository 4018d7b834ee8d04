"""Each trainer's speed, as the leader measures it."""

import pytest

from benchmarks.dashboard import entry_after
from hivetrain.protocol.commit import Head, RoundTimes
from hivetrain.protocol.speeds import Speeds


class Run(Speeds):
    step = 0

    def take(self, steps, samples, seconds=1, idle=0, also_here=()):
        for _ in range(steps):
            commit = entry_after(Head(step=self.step, hash=bytes(32)), samples).commit
            times, self.step = RoundTimes(1000 * idle, 1000 * seconds, 0, 0), commit.step
            self.count(commit.model_copy(update={"times": times}), [*samples, *also_here])


def test_a_newcomer_has_its_true_speed_at_once_and_the_others_within_ten_seconds():
    (run := Run()).take(100, {"first": 60})
    run.take(1, {"first": 55, "new": 5})
    assert run.speed_of("new") == 5
    run.take(1, {"first": 36, "new": 36})
    assert run.speed_of("new") == 36
    run.take(9, {"first": 36, "new": 36})
    assert (run.speed_of("first"), run.speed_of("new"), run.speed_of("nobody")) == (36, 36, 0)


def test_neither_a_pause_nor_an_absence_slows_a_trainer():
    (run := Run()).take(3, {"a": 8, "b": 8})
    run.take(3, {"a": 8}, idle=600)
    run.take(2, {"a": 8, "b": 8})
    assert (run.speed_of("a"), run.speed_of("b"), run.seconds_per_step) == (8, 8, 1)


def test_a_trainer_that_stays_and_misses_long_steps_is_slower_for_it():
    run = Run()
    for _ in range(3):
        run.take(1, {"a": 600, "b": 600}, seconds=60)
        run.take(1, {"a": 600}, seconds=60, also_here=["b"])
    assert (run.speed_of("a"), run.speed_of("b")) == pytest.approx((10, 5))
