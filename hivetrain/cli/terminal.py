"""Logging for a command, and keeping other people's text from steering the terminal."""

import io
import logging
import logging.handlers
import os
import sys

from hivetrain.config.addresses import hiding_secrets
from hivetrain.config.base import is_plain, quote, without_tokens
from hivetrain.config.loggers import LogFileSettings
from hivetrain.errors import ConfigError


def printable(text: str) -> str:
    """`text` with every control character but the line break written as an escape."""
    return "".join(char if is_plain(char) or char == "\n" else ascii(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        text = printable(hiding_secrets(without_tokens(record.message)))
        return f"{self.formatTime(record, self.datefmt)} {level}{text}"


def configure_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes characters that the locale may lack
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(datefmt="%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    # It adds a handler of its own, so its warnings would print twice.
    logging.getLogger("huggingface_hub").propagate = False


class _LogFile(logging.handlers.RotatingFileHandler):
    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        """Once, and not a traceback for every line while the disk is full."""
        if not self._has_failed:
            self._has_failed = True
            print(printable(f"warning: cannot write {self.baseFilename} ({sys.exception()})"), file=sys.stderr)


def log_to_file(settings: LogFileSettings) -> None:
    if (path := settings.log_file) is None:
        return
    if (rank := os.environ.get("RANK", "0")) != "0":
        # Two processes cannot rotate one file.
        path = path.with_name(f"{path.stem}-rank{rank}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _LogFile(path, "a", int(settings.log_file_mb * 1e6), settings.log_files_kept, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write --log_file {quote(path)} ({error.strerror}); name another file") from None
    handler.setFormatter(_Formatter(datefmt="%Y-%m-%d %H:%M:%S"))
    logging.getLogger().addHandler(handler)


def log_error(line: str) -> None:
    """To the log file alone, since the terminal gets it in a form of its own."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, _LogFile):
            handler.handle(logging.LogRecord("hivetrain", logging.ERROR, "", 0, line, None, None))


def set_log_level(level: str) -> None:
    """Set hivetrain's level. Libraries, which read these variables when imported, stay quiet unless it is debug."""
    logging.getLogger("hivetrain").setLevel(level.upper())
    if level != "debug":
        os.environ.setdefault("HIVEMIND_LOGLEVEL", "WARNING")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
