"""What a check finds, and the report that prints it. It imports nothing that a broken installation may lack."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from hivetrain.config.base import without_tokens
from hivetrain.errors import HivetrainError

logger = logging.getLogger(__name__)

# With `warn` a trainer works, but less well than it could. With `FAIL` it does not.
Verdict = Literal["ok", "warn", "FAIL", "skip"]

_LONGEST_LINE = 600


class Finding(NamedTuple):
    verdict: Verdict
    # What was found and then, after a semicolon, the fix.
    text: str


class Report:
    """Prints each finding as it comes, since some take a while."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}

    @property
    def failed(self) -> list[str]:
        return [name for name, verdict in self.verdicts.items() if verdict == "FAIL"]

    def add(self, name: str, finding: Finding) -> None:
        self.verdicts[name] = finding.verdict
        print(f"{finding.verdict:<5} {name:<13} {one_line(finding.text)}", flush=True)

    def skip(self, why: str, *names: str) -> None:
        for name in names:
            if name not in self.verdicts:
                self.add(name, Finding("skip", why))

    @contextmanager
    def checking(self, name: str, verdict: Verdict = "FAIL") -> Iterator[None]:
        """An error in the block becomes that check's finding, so that the other checks go on."""
        try:
            yield
        except Exception as error:
            pass_on_interrupt(error)
            logger.debug("The %s check failed here", name, exc_info=True)
            is_explained = isinstance(error, HivetrainError)
            text = str(error) if is_explained else f"{describe_error(error)}; --log_level debug shows where"
            self.add(name, Finding(verdict, text))


def pass_on_interrupt(error: Exception) -> None:
    """Extension modules report an interrupt as a failure to import."""
    if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
        raise KeyboardInterrupt from error


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"


def one_line(text: str) -> str:
    """Make text safe to print on one line, since a finding may quote a run, a peer or a server."""
    words = " ".join(without_tokens(text).split())
    shown = "".join(character if character.isprintable() else "?" for character in words)
    # The fix comes last, so a long line is shortened in the middle.
    return shown if len(shown) <= _LONGEST_LINE else f"{shown[: _LONGEST_LINE // 2]} ... {shown[-_LONGEST_LINE // 2 :]}"


def size(count: float) -> str:
    """Format a number of bytes."""
    scale, unit = next((each for each in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{number(count / scale)} {unit}"


def number(value: float) -> str:
    """Format a number with no more digits than an estimate deserves."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
