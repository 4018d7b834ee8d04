"""The leader's quotas, with trainers that are only a speed and a virtual clock."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

import pytest

from hivetrain.protocol import timing
from hivetrain.protocol.leader.scheduler import LATE_SHARE, Demand, Scheduler
from hivetrain.protocol.messages import Notice, Quota, Speed, Status


@dataclass
class Worker:
    seconds_a_sample: float
    batch: int = 16
    # The smallest micro-batch that it can make.
    least: int = 16
    # What it tells the leader, if not the truth.
    claimed_seconds: float | None = None
    # What it tells the leader until it has made this many micro-batches.
    claims_until: float = float("inf")
    sets_options: bool = False
    # It stops computing for good after this many micro-batches.
    lifetime: float = float("inf")
    quota: Quota = field(default_factory=lambda: Quota(samples=0))
    samples: int = 0
    late_samples: int = 0
    batches: int = 0
    is_busy: bool = False
    computing: float = 0.0
    notices: list = field(default_factory=list)


class Run:
    """Messages take no time, and neither does a round."""

    def __init__(self, workers, target, jitter=0.0):
        self.workers, self.target, self.jitter = dict(enumerate(workers)), target, jitter
        self.scheduler, self.now, self.steps, self.late = Scheduler(), 0.0, [], []
        self._events, self._order, self._chance = [], itertools.count(), random.Random(0)
        for name, worker in self.workers.items():
            self._report(name)
            self._start(name, worker.batch)
        self._tick()

    def train(self, steps):
        while len(self.steps) < steps:
            self.now, _, event, arguments = heapq.heappop(self._events)
            assert self.now < 1e4, "the run is stuck"
            event(*arguments)
            self._advance()
        return self

    def total(self, name):
        return sum(step[name] for step in self.steps)

    def _after(self, seconds, event, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event, arguments))

    def _is_full(self):
        return sum(worker.samples for worker in self.workers.values()) >= self.target

    def _tick(self):
        self.scheduler.tick(self._is_full(), 60, self.now)
        self._after(0.25, self._tick)

    def _start(self, name, samples):
        worker = self.workers[name]
        worker.is_busy = True
        seconds = samples * worker.seconds_a_sample * self._chance.uniform(1 - self.jitter, 1 + self.jitter)
        if worker.batches < worker.lifetime:
            self._after(seconds, self._finish, name, samples, len(self.steps), seconds)

    def _finish(self, name, samples, step, seconds):
        worker = self.workers[name]
        worker.is_busy, worker.batches = False, worker.batches + 1
        if worker.quota.may_be_late or step + 1 >= len(self.steps):
            worker.samples += samples
            worker.late_samples += samples * (step < len(self.steps))
        worker.computing += seconds
        self._report(name)

    def _report(self, name):
        worker = self.workers[name]
        seconds = (worker.batches < worker.claims_until and worker.claimed_seconds) or worker.seconds_a_sample
        speed = Speed(
            batch_samples=worker.batch, least_samples=worker.least, seconds_a_sample=seconds, batches=worker.batches
        ).model_copy(update={"sets_options": worker.sets_options})
        status = Status(
            in_sync=True, applied_step=0, held_step=0, samples=0, base_step=0, sealed_round=0, speed=speed
        ).model_copy(update={"is_waiting": not worker.is_busy})
        self.scheduler.reported(name, status, worker.samples, self.now)

    def _advance(self):
        if self._is_full() and not self.scheduler.is_waiting:
            self.steps.append({name: worker.samples for name, worker in self.workers.items()})
            self.late.append(sum(worker.late_samples for worker in self.workers.values()))
            self.scheduler.round_opened(sum(self.steps[-1].values()))
            for worker in self.workers.values():
                worker.samples = worker.late_samples = 0
        if self.scheduler.is_plan_due(self.now):
            finished = {name: worker.samples for name, worker in self.workers.items()}
            demand = Demand(self.target, float("inf"), finished, uploaded=0, backed_off=(), most_steps_late=8, leader=0)
            for name, message in self.scheduler.plan(demand, False, self.now):
                if isinstance(message, Notice):
                    self.workers[name].notices.append(message.text)
                else:
                    self.workers[name].quota = message
        for name, worker in self.workers.items():
            if not worker.is_busy and (left := worker.quota.samples - worker.samples) > 0:
                self._start(name, min(worker.batch, -(-left // worker.least) * worker.least))


@pytest.mark.parametrize("jitter", [0, 0.2])
@pytest.mark.parametrize("target", [64, 512])
def test_equal_trainers_fill_each_step_exactly_and_none_is_late(target, jitter):
    run = Run([Worker(0.002), Worker(0.002)], target, jitter).train(50)
    assert {sum(step.values()) for step in run.steps} == {target}
    assert sum(run.late) == 0
    assert all(worker.computing > 0.9 * run.now for worker in run.workers.values())


def test_a_slow_trainer_that_can_cut_its_micro_batch_does_its_share_on_time():
    run = Run([Worker(0.002, least=1), Worker(0.002, least=1), Worker(0.02, least=1)], 64).train(50)
    assert {sum(step.values()) for step in run.steps} == {64}
    assert sum(run.late) == 0
    assert [step[2] for step in run.steps[2:]] == [3] * 48


def test_a_trainer_too_slow_for_a_step_works_late_in_a_small_share():
    run = Run([Worker(0.002), Worker(0.002), Worker(0.1)], 512).train(60)
    assert run.total(2) >= 10 * 16
    assert 0 < max(run.late) <= LATE_SHARE * 512
    assert run.now < 1.05 * 60 * 256 * 0.002 + 5


def test_a_trainer_whose_late_work_would_cost_loss_is_told_why_and_waited_for_now_and_then():
    run = Run([Worker(0.002), Worker(0.002), slow := Worker(0.02)], 64).train(700)
    assert sum(run.late) == 0
    assert sum(step[2] for step in run.steps[5:]) >= 2 * 16
    assert run.now < 1.05 * 700 * 32 * 0.002
    (notice,) = slow.notices
    assert "Its smallest micro-batch has 16 samples, and it needs 0.32 s" in notice


@pytest.mark.parametrize("lifetime", [0, 5])
def test_a_trainer_that_stops_computing_holds_up_one_step_briefly(lifetime):
    run = Run([Worker(0.002), Worker(0.002, lifetime=lifetime)], 64).train(20)
    assert run.now < 20 * 64 * 0.002 + timing.QUOTA_GRACE_SECONDS + 0.75


@pytest.mark.parametrize("claimed_seconds", [1e-9, 1e6])
def test_a_false_speed_cannot_hold_up_the_others(claimed_seconds):
    liar = Worker(1e3, claimed_seconds=claimed_seconds, batches=5)
    run = Run([Worker(0.002), liar], 64).train(20)
    assert run.now < 20 * 64 * 0.002 + timing.QUOTA_GRACE_SECONDS + 0.75


def test_a_crowd_larger_than_the_step_takes_turns():
    run = Run([Worker(0.002 * (1 + index / 100)) for index in range(12)], 64).train(90)
    assert {sum(step.values()) for step in run.steps[4:]} == {64}
    assert min(sum(step[name] for step in run.steps[4:]) for name in run.workers) >= 10 * 16


@pytest.mark.parametrize("first_timing", [0.01, 1.0])
def test_a_trainer_that_was_timed_during_a_pause_is_soon_timed_again(first_timing):
    run = Run([Worker(0.001), Worker(0.001, claimed_seconds=first_timing, claims_until=3)], 64).train(20)
    assert [step[1] for step in run.steps[10:]] == [32] * 10


def test_a_trainer_that_sat_out_once_on_a_bad_timing_is_not_told_that_it_is_slow():
    unlucky = Worker(0.001, claimed_seconds=0.0048, claims_until=8, batches=6)
    run = Run([Worker(0.001), unlucky], 48).train(80)
    assert "0" * 20 in "".join(str(min(1, step[1])) for step in run.steps)
    assert run.steps[-1][1] and not unlucky.notices


@pytest.mark.parametrize("setter", [0, 1], ids=["leader", "member"])
def test_only_a_leader_whose_loop_sets_the_rate_is_waited_for_in_every_step(setter):
    workers = [Worker(0.001), Worker(0.001)]
    workers[setter] = Worker(0.1, sets_options=True)
    run = Run(workers, 64).train(30)
    assert {step[setter] for step in run.steps[10:]} == {16 if setter == 0 else 0}
