import signal

import pytest

from hivetrain.cli.signals import StopSignals


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_unwinds_the_block_and_its_echo_spares_the_clean_up(stop):
    events, before = [], signal.getsignal(stop)
    with StopSignals() as signals:
        try:
            signal.raise_signal(stop)
            events.append("went on")
        finally:
            signal.raise_signal(signal.SIGTERM)
            events.append("cleaned up")
    assert (events, signals.received, signal.getsignal(stop)) == (["cleaned up"], stop, before)


def test_an_error_without_a_signal_passes_through():
    with pytest.raises(ZeroDivisionError), StopSignals():
        raise ZeroDivisionError
