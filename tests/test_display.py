import io
import logging
import sys

import pytest

from hivetrain.display import StepDisplay, table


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


def test_a_table_sets_numbers_to_the_right_and_lines_up_wide_characters():
    rows = [["山田太郎", "1,000", "now"], ["Al", "5", ""], ["👩\u200d🔬", "", "2 s ago"]]
    assert table(("name", "samples", "seen"), rows).splitlines() == [
        "name      samples  seen",
        "山田太郎    1,000  now",
        "Al              5",
        "👩\u200d🔬                 2 s ago",
    ]


def test_a_table_without_rows_has_its_headings():
    assert table(("name", "peer"), []) == "name  peer"


@pytest.mark.parametrize("text", ["[bold]Al[/]", "[/nothing]", ":smile:", "a long name " * 40 + "ends"])
def test_a_cell_is_shown_as_it_was_written_on_any_terminal(text, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert table([text], [[text]]) == f"{text}\n{text}"


def test_a_cell_cannot_break_its_line_or_steer_the_terminal():
    assert table(["name"], [["a\nb\x1b[2J"]]) == "name\na?b?[2J"
