"""Where a trainer keeps its identity and the run's files."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError


class Workspace(NamedTuple):
    files: Path
    identity: Path | None  # None: a new identity, which is not kept


@contextmanager
def open_workspace(output_dir: Path | None) -> Iterator[Workspace]:
    """`output_dir`, for this trainer alone; or without one, a temporary folder."""
    with ExitStack() as stack:
        if output_dir is None:
            yield Workspace(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hivetrain-"))), None)
            return
        # The names differ from the coordinator's, so that an organiser can train from the run's own folder.
        files = output_dir / "downloads"
        try:
            files.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((output_dir / "trainer.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another trainer is using {quote(output_dir)} and the identity in it; give each its own --output_dir"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"cannot use {quote(output_dir)}: {error.strerror}; choose another --output_dir"
            ) from None
        yield Workspace(files, output_dir / "trainer.key")
