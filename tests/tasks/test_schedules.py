import pytest
import torch

from hivetrain.config.schedule import ScheduleSettings
from hivetrain.protocol.commit import Outcome
from hivetrain.replica.lr_schedule import Schedule
from hivetrain.tasks.schedules import Ends, build_scheduler, rate_factor

# By the steps that are done, of 4 to warm up and then 60.
POINTS = {
    "linear": {4: 1, 34: 0.55, 63: 0.115, 64: 0.1},
    "cosine": {4: 1, 24: 0.775, 34: 0.55, 64: 0.1},
    "cosine_restarts": {4: 1, 14: 0.55, 23: 0.10554, 24: 1, 44: 1, 54: 0.55, 64: 0.1},
    "step": {4: 1, 23: 1, 24: 0.1**0.5, 43: 0.1**0.5, 44: 0.1, 64: 0.1},
    "wsd": {4: 1, 52: 1, 58: 0.55, 64: 0.1},
    "constant": {4: 1, 64: 1},
}
# A step is 8 samples of 10 tokens.
UNITS = {
    "steps": ({"warmup_steps": 4}, Ends(max_steps=64)),
    "tokens": ({"warmup_tokens": 320}, Ends(None, 5120, 10, 8)),
    "steps, then tokens": ({"warmup_steps": 4}, Ends(None, 5120, 10, 8)),
    "the nearer end": ({"warmup_tokens": 320}, Ends(64, 10**9, 10, 8)),
}


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("name", POINTS)
def test_end_points(name, unit):
    warmup, ends = UNITS[unit]
    wanted = {0: 0.25, 3: 1, **POINTS[name], 500: POINTS[name][64]}
    settings = ScheduleSettings(schedule=name, **warmup)
    assert {steps: rate_factor(settings, ends, steps, 8 * steps) for steps in wanted} == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("name", POINTS)
def test_a_run_with_no_end_does_not_decay(name):
    assert rate_factor(ScheduleSettings(schedule=name, warmup_steps=4), Ends(), 10**6, 10**7) == 1


def scheduled(ends):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    settings = ScheduleSettings(schedule="linear", min_lr_ratio=0)
    return Schedule(optimizer, build_scheduler(optimizer, settings, lambda: ends))


def test_a_token_schedule_follows_what_steps_really_had():
    schedule = scheduled(Ends(None, 1000, 10, 8))
    schedule.advance(Outcome(None, 25))
    assert schedule.options()[0]["lr"] == 0.75


def test_a_restart_follows_a_later_end():
    short, longer = scheduled(Ends(max_steps=2)), scheduled(Ends(max_steps=8))
    for step in (1, 2):
        short.advance(Outcome(None, step))
    longer.restore(2, short.scheduler.state_dict())
    assert (short.options()[0]["lr"], longer.options()[0]["lr"]) == (0, 0.75)
