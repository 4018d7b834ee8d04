"""Nameless files on a peer's disk, for what is too large for its memory. They vanish even if the process is killed."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

# A scratch file leaves this much free, or its own size if that is less, so that the peer can still write its log.
_SPARE_BYTES = 1 << 30


def open_scratch_file(folder: Path | None, size: int) -> BinaryIO:
    """Open a file for `size` bytes in the peer's `folder`, if it has one. Raises OSError, which names the folder."""
    folder = folder or _default_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        needed, free = size + min(size, _SPARE_BYTES), shutil.disk_usage(folder).free
        if free < needed:
            raise OSError(errno.ENOSPC, f"{needed / 1e6:,.0f} MB must be free, and {free / 1e6:,.0f} MB are")
        return tempfile.TemporaryFile(buffering=0, dir=folder, prefix=".scratch-")
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, in {folder}") from None


def _default_folder() -> Path:
    """The system's temporary folder is the last resort, since it is often held in memory."""
    try:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "hivetrain"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return Path(tempfile.gettempdir())
