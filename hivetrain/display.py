"""Progress as bars on a terminal, and as a plain line now and then anywhere else; and tables."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from hivetrain.config.base import is_plain

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


class _Display:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._bar: tqdm | None = None
        self._next_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()
        self._bar = None

    def _open_bar(self, **options: Any) -> tqdm | None:
        """The bar, made on first use; or None where plain lines are wanted."""
        if self._bar is None and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            self._stack.enter_context(logging_redirect_tqdm())
            self._bar = self._stack.enter_context(tqdm(dynamic_ncols=True, miniters=0, **options))
        return self._bar

    def _line(self, text: str, is_last: bool) -> None:
        if is_last or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            logger.info("%s", text)


class StepDisplay(_Display):
    """`max_steps` is asked for at each step, because a restarted coordinator can change it."""

    def __init__(self, max_steps: Callable[[], int | None]) -> None:
        super().__init__()
        self._max_steps = max_steps

    def show(self, step: int, loss: float | None, own_samples: int, peers: int, speed: float) -> None:
        last = self._max_steps()
        shown_loss = "-" if loss is None else f"{loss:.3f}"
        details = f"loss {shown_loss}, own {own_samples}, peers {peers}, {speed:.1f} samples/s"
        layout = "step {n}/{total} |{bar}| {remaining}{postfix}" if last else "step {n}{postfix}"
        bar = self._open_bar(total=last, initial=step, bar_format=layout, postfix=details)
        if bar is None:
            self._line(f"step {step}/{last}, {details}" if last else f"step {step}, {details}", step == last)
        else:
            bar.total, bar.bar_format = last, layout
            bar.set_postfix_str(details, refresh=False)
            bar.update(step - bar.n)


class ByteDisplay(_Display):
    def __init__(self, what: str, total: int = 0) -> None:
        super().__init__()
        self._what, self._total = what, total
        self._started: float | None = None

    def show(self, done: int, total: int | None = None) -> None:
        total = self._total if total is None else total
        if self._started is None:
            self._started = time.monotonic()
            self._next_line = self._started + _SECONDS_BETWEEN_LINES  # quick work needs no line
        bar = self._open_bar(desc=self._what, total=total, unit="B", unit_scale=True, leave=False)
        if bar is not None:
            bar.update(done - bar.n)
        elif 0 < done < total:
            left = tqdm.format_interval((time.monotonic() - self._started) * (total - done) / done)
            self._line(f"{self._what}: {done / 1e6:.1f} of {total / 1e6:.1f} MB, {left} left", False)
        if done >= total:
            # It may be used again much later, as after a rollback.
            self._started = None
            self.close()


class DownloadDisplay(ByteDisplay):
    def __init__(self, what: str, total: int = 0) -> None:
        super().__init__(f"Downloading {what}", total)


def duration(seconds: float) -> str:
    """In its two largest units, such as `3 h 20 min`."""
    minutes, rest = divmod(round(seconds), 60)
    counts = (minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "min"), (rest, "s")
    first = next((index for index, (count, _) in enumerate(counts) if count), len(counts) - 1)
    return " ".join(f"{count} {unit}" for count, unit in counts[first : first + 2] if count) or "0 s"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Numbers are set to the right. A cell stays on its line, whoever wrote it."""
    cells = [["".join(c if is_plain(c) else "?" for c in cell) for cell in row] for row in rows]
    grid = Table(box=None, pad_edge=False)
    for column, heading in enumerate(headings):
        is_numeric = all(re.fullmatch(r"[0-9.,%]*", row[column]) for row in cells)
        grid.add_column(Text(heading), justify="right" if is_numeric else "left")
    for row in cells:
        # Rich would read a plain string, such as a peer's name, as markup.
        grid.add_row(*map(Text, row))
    console = Console()
    # The terminal's width is ignored, so that a peer id is never cut short or split over two lines.
    lines = console.render_lines(grid, console.options.update_width(sys.maxsize), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def as_cell(value: object) -> object:
    """For a CSV file, so that no spreadsheet takes somebody's text for a formula."""
    if not isinstance(value, str):
        return value
    text = "".join(character if is_plain(character) else " " for character in value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
