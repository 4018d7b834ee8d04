"""Nameless files on a peer's disk, for what is too large for its memory. They vanish even if the process is killed."""

import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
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


class Spool:
    """Moves bytes to mapped scratch files, whose pages the system can drop. A file goes with the last view of it."""

    def __init__(self, folder: Path | None, file_bytes: int) -> None:
        self._folder, self._file_bytes = folder, file_bytes
        self._file: BinaryIO | None = None
        self._room = memoryview(b"")

    def store(self, pieces: Sequence[memoryview]) -> tuple[memoryview, ...]:
        """Return views of copies of the pieces. Raises OSError if the disk has no room."""
        try:
            size = sum(map(_aligned_size, pieces))
            if self._file is None or size > self._room.nbytes:
                self.release()
                self._file = open_scratch_file(self._folder, size := max(size, self._file_bytes))
                self._file.truncate(size)
                self._room = memoryview(mmap.mmap(self._file.fileno(), size))
            return tuple(self._append(self._file, piece) for piece in pieces)
        except OSError:
            self.release()
            raise

    def _append(self, file: BinaryIO, piece: memoryview) -> memoryview:
        # A write through the mapping would kill the process if the disk were full.
        if file.write(piece) != piece.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.seek(_aligned_size(piece) - piece.nbytes, os.SEEK_CUR)
        view, self._room = self._room[: piece.nbytes], self._room[_aligned_size(piece) :]
        return view

    def release(self) -> None:
        """Stop filling the current file. Its views stay valid."""
        if self._file is not None:
            self._file.close()
        self._file, self._room = None, memoryview(b"")


def _aligned_size(piece: memoryview) -> int:
    """Codecs are promised payloads that begin at a multiple of 8 bytes."""
    return piece.nbytes + -piece.nbytes % 8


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
