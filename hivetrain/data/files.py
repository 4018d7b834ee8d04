"""A run's files as a task sees them: those that its manifest lists by label, and the data that those lead to."""

import logging
import math
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path

from blake3 import blake3

from hivetrain.data.cache import Cache
from hivetrain.data.shards import SHARD_SUFFIX, shard_path
from hivetrain.durable import replace_bytes, writing_to
from hivetrain.errors import NetworkError
from hivetrain.protocol.manifest import FileRef

logger = logging.getLogger(__name__)

INDEX_FILE = "index"
_PAGE_SUFFIX = ".page"
_LONGEST_PAUSE_SECONDS = 60.0


class RunFiles(ABC):
    def __init__(self, cache_folder: Path, cache_bytes: float, use_hub_login: bool, patience: float) -> None:
        self.cache = Cache(cache_folder, cache_bytes, (SHARD_SUFFIX, _PAGE_SUFFIX))
        self.use_hub_login = use_hub_login
        # Seconds for which data that cannot be had is asked for again.
        self.patience = patience

    @property
    @abstractmethod
    def labels(self) -> Collection[str]: ...

    @abstractmethod
    def path(self, label: str) -> Path: ...

    @abstractmethod
    def shard(self, ref: FileRef) -> Path: ...

    def page(self, number: int, make: Callable[[], bytes]) -> Path:
        """One that this peer makes itself. The index's name is its hash, so runs that share a folder do not mix."""

        def fill(path: Path) -> None:
            if not path.exists():
                content = self._with_retries(make)
                with writing_to(path.parent):
                    replace_bytes(path, content)

        return self.cache.get(f"{self.path(INDEX_FILE).stem[-32:]}-{number}{_PAGE_SUFFIX}", fill)

    def _with_retries(self, make: Callable[[], bytes]) -> bytes:
        deadline, pause = time.monotonic() + self.patience, 1.0
        while True:
            try:
                return make()
            except NetworkError as error:
                if time.monotonic() > deadline:
                    raise
                logger.warning("Waiting %.0f s, because %s", pause, str(error).rpartition(";")[0])
                if self.cache.closed.wait(pause):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class OwnFiles(RunFiles):
    """The organiser's. Copies are named by their hashes, so none replaces another."""

    def __init__(self, folder: Path, cache_bytes: float = math.inf) -> None:
        super().__init__(folder / "cache", cache_bytes, use_hub_login=True, patience=600.0)
        self.folder = self.shard_folder = folder
        self.paths: dict[str, Path] = {}

    @property
    def labels(self) -> Collection[str]:
        return self.paths.keys()

    def path(self, label: str) -> Path:
        return self.paths[label]

    def shard(self, ref: FileRef) -> Path:
        return shard_path(self.shard_folder, ref)

    def keep(self, label: str, content: bytes, suffix: str) -> None:
        path = self.paths[label] = self.folder / f"{label}-{blake3(content).hexdigest(length=16)}{suffix}"
        with writing_to(self.folder):
            if not path.is_file() or path.read_bytes() != content:
                replace_bytes(path, content)

    def keep_copy(self, label: str, source: Path) -> None:
        name = blake3().update_mmap(source).hexdigest(length=16)
        path = self.paths[label] = self.folder / f"{label}-{name}{''.join(source.suffixes)}"
        with writing_to(self.folder):
            if not path.is_file() or blake3().update_mmap(path).hexdigest(length=16) != name:
                os.replace(shutil.copyfile(source, self.folder / ".partial"), path)
