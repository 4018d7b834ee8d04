"""Logging for a command, and keeping other people's text from steering the terminal."""

import io
import logging
import os
import sys

from hivetrain.config.base import without_tokens


def printable(text: str) -> str:
    """`text` with every control character but the line break written as an escape."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(without_tokens(record.message))}"


def configure_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes characters that the locale may lack
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    # It adds a handler of its own, so its warnings would print twice.
    logging.getLogger("huggingface_hub").propagate = False


def set_log_level(level: str) -> None:
    """Set hivetrain's level. Libraries, which read these variables when imported, stay quiet unless it is debug."""
    logging.getLogger("hivetrain").setLevel(level.upper())
    if level != "debug":
        os.environ.setdefault("HIVEMIND_LOGLEVEL", "WARNING")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
