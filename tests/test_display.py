import io
import logging
import sys

import pytest

from hivetrain.display import StepDisplay


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show_steps():
    with StepDisplay(max_steps=lambda: 3) as display:
        for step in (1, 2, 3):
            display.show(step, 1 / step, own_samples=16 * step, peers=2, speed=40.0)


@pytest.fixture(autouse=True)
def info_level(caplog):
    caplog.set_level(logging.INFO, "hivetrain")


def test_a_log_gets_plain_lines_now_and_then(caplog):
    show_steps()
    assert caplog.messages == [
        "step 1/3, loss 1.000, own 16, peers 2, 40.0 samples/s",
        "step 3/3, loss 0.333, own 48, peers 2, 40.0 samples/s",
    ]


def test_a_terminal_gets_a_bar(monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", Terminal())
    show_steps()
    last = sys.stderr.getvalue().split("\r")[-1]
    assert last.startswith("step 3/3 |") and "loss 0.333, own 48, peers 2" in last
    assert caplog.messages == []
