"""The dashboard's own folder. Nothing in it is needed for training, so no failure here is an error."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from hivetrain.durable import replace_bytes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FORMAT_FILE = "format.json"


class Storage:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_warned = False
        self._is_foreign = False
        with contextlib.suppress(ValueError, KeyError, TypeError):
            self._is_foreign = json.loads(self.read(_FORMAT_FILE))["format_version"] > FORMAT_VERSION
        if self._is_foreign:
            logger.warning("%s is from a later hivetrain, so new events are not saved; upgrade to use it", folder)

    def read(self, name: str) -> bytes:
        """Return a file's content, which is empty if it is missing or unreadable."""
        try:
            return b"" if self._is_foreign else (self._folder / name).read_bytes()
        except OSError:
            return b""

    def replace(self, name: str, content: bytes) -> bool:
        """Replace a file, and return whether that worked."""
        if not self._is_foreign:
            with self._writing():
                self._prepare()
                replace_bytes(self._folder / name, content)
                return True
        return False

    def append(self, name: str, content: bytes) -> bool:
        """Append to a file, and return whether that worked. If not, part of `content` may have been written."""
        if not self._is_foreign:
            with self._writing():
                self._prepare()
                with (self._folder / name).open("ab") as file:
                    file.write(content)
                return True
        return False

    def _prepare(self) -> None:
        if not (marker := self._folder / _FORMAT_FILE).exists():
            self._folder.mkdir(exist_ok=True)
            marker.write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Cannot write to %s (%s); the dashboard keeps its events in memory until that works",
                    *(self._folder, error.strerror),
                )
