import signal

import pytest

from hivetrain import signals
from hivetrain.signals import DeferredStop


@pytest.fixture
def events():
    events = []
    stops = (signal.SIGINT, signal.SIGTERM)
    before = {stop: signal.signal(stop, lambda number, _: events.append(number)) for stop in stops}
    yield events
    for stop, handler in before.items():
        signal.signal(stop, handler)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_and_its_echo_arrive_once_after_the_block(events, number, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 60)
    with DeferredStop() as stop:
        assert not stop.requested
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert stop.requested
        events.append("saved")
    assert events == ["saved", number]


def test_a_second_ctrl_c_does_not_wait(events, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    with DeferredStop():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("saved")
    assert events == [signal.SIGINT, "saved"]
