"""Asks again for data that the network did not bring."""

import io
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TypeVar

from hivetrain.errors import NetworkError

logger = logging.getLogger(__name__)

T = TypeVar("T")

USUAL_PATIENCE = 600.0
_LONGEST_PAUSE_SECONDS = 60.0


def patiently(attempt: Callable[[], T], seconds: float, give_up: threading.Event | None = None) -> T:
    deadline, pause = time.monotonic() + seconds, 1.0
    while True:
        try:
            return attempt()
        except NetworkError as error:
            if time.monotonic() > deadline:
                raise
            logger.warning("Waiting %.0f s, because %s", pause, str(error).rpartition(";")[0])
            if (give_up or threading.Event()).wait(pause):
                raise
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class PatientFile(io.RawIOBase):
    """A remote file whose reads go on from where one failed. `asking` turns such a failure into a NetworkError."""

    def __init__(self, open_file: Callable[[], BinaryIO], asking: Callable[[], AbstractContextManager[None]]) -> None:
        self._asking = asking
        self._file = self._ask(open_file)

    def _ask(self, attempt: Callable[[], T]) -> T:
        def explained() -> T:
            with self._asking():
                return attempt()

        return patiently(explained, USUAL_PATIENCE)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()

        def read() -> bytes:
            self._file.seek(start)
            return self._file.read(len(buffer))

        content = self._ask(read)
        buffer[: len(content)] = content
        return len(content)
