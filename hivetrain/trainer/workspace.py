"""Where a trainer keeps its identity, the peers that it has seen, and the run's files."""

import fcntl
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hivetrain.config.addresses import without_secret
from hivetrain.config.arguments import JoinerArguments, ValidatorArguments
from hivetrain.config.base import quote
from hivetrain.durable import cure_for
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

_OTHER_RUNS_KEPT = 2


class Workspace(NamedTuple):
    files: Path
    identity: Path
    peer_cache: Path
    checkpoints: Path

    @property
    def folder(self) -> Path:
        return self.identity.parent

    @property
    def commitment(self) -> Path:
        return self.folder / "commitment.json"

    @property
    def local_state(self) -> Path:
        return self.folder / "local_state.safetensors"


@contextmanager
def open_workspace(arguments: JoinerArguments) -> Iterator[Workspace]:
    """A folder for this trainer alone: `output_dir`, or else the one that the same command had before."""
    with ExitStack() as stack:
        if (folder := arguments.output_dir) is None:
            yield _default_workspace(_default_name(arguments), stack)
            return
        try:
            workspace = _claim(folder, stack)
        except BlockingIOError:
            raise ConfigError(
                f"another trainer is using {quote(folder)} and the identity in it; give each its own --output_dir"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot use --output_dir {quote(folder)}: {error.strerror}; {cure_for(error)}") from None
        yield workspace


def _default_name(arguments: JoinerArguments) -> str:
    if arguments.netuid is None:
        assert arguments.initial_peers is not None
        return without_secret(arguments.initial_peers[0]).rpartition("/")[2][-12:]
    # A peer stays with one hotkey. A validator has a folder of its own, so that it never takes a miner's identity.
    role = "validator" if isinstance(arguments, ValidatorArguments) else "miner"
    return re.sub(r"[^\w.-]", "_", f"subnet{arguments.netuid}-{role}-{arguments.wallet_name}-{arguments.wallet_hotkey}")


def _default_workspace(name: str, stack: ExitStack) -> Workspace:
    """Trainers that are started with the same command take the first free folder each."""
    try:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        for number in itertools.count(1):
            with suppress(BlockingIOError):
                workspace = _claim(folder := home / "hivetrain" / f"{name}-{number}", stack)
                logger.info("This trainer keeps its identity and the run's files in %s", folder)
                _delete_old_downloads(folder.parent, name)
                return workspace
    except (OSError, RuntimeError) as error:
        logger.warning("This trainer cannot keep its identity (%s); to have it kept, pass --output_dir", error)
    return _claim(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hivetrain-"))), stack)


def _delete_old_downloads(home: Path, own_run: str) -> None:
    """Delete the downloads of other runs that no trainer is using, except the last few. Keys and final models stay."""
    with suppress(OSError):
        locks = [lock for lock in home.glob("*/trainer.lock") if not lock.parent.name.startswith(own_run)]
        for lock in sorted(locks, key=lambda lock: lock.stat().st_mtime)[:-_OTHER_RUNS_KEPT]:
            with lock.open("a") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.with_name("downloads"), ignore_errors=True)


def _claim(folder: Path, stack: ExitStack) -> Workspace:
    # The names differ from the coordinator's, so that an organiser can train from the run's own folder.
    workspace = Workspace(folder / "downloads", folder / "trainer.key", folder / "peers.json", folder / "final")
    workspace.files.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context((folder / "trainer.lock").open("a"))
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.utime(lock.fileno())
    return workspace
