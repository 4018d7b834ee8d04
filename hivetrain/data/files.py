"""A run's files as a task sees them: those that its manifest lists by label, and the data that those lead to."""

import math
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path

from blake3 import blake3

from hivetrain.data.cache import Cache
from hivetrain.data.patience import USUAL_PATIENCE, patiently
from hivetrain.data.shards import SHARD_SUFFIX, shard_path
from hivetrain.durable import replace_bytes, writing_to
from hivetrain.hashing import hash_files
from hivetrain.protocol.manifest import FileRef

INDEX_FILE = "index"
_PAGE_SUFFIX = ".page"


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
                content = patiently(make, self.patience, self.cache.closed)
                with writing_to(path.parent):
                    replace_bytes(path, content)

        return self.cache.get(f"{self.path(INDEX_FILE).stem[-32:]}-{number}{_PAGE_SUFFIX}", fill)


class OwnFiles(RunFiles):
    """The organiser's. Copies are named by their hashes, so none replaces another."""

    def __init__(self, folder: Path, cache_bytes: float = math.inf) -> None:
        super().__init__(folder / "cache", cache_bytes, use_hub_login=True, patience=USUAL_PATIENCE)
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
        name = hash_files(source)[:32]
        path = self.paths[label] = self.folder / f"{label}-{name}{''.join(source.suffixes)}"
        with writing_to(self.folder):
            if not path.is_file() or hash_files(path)[:32] != name:
                os.replace(shutil.copyfile(source, self.folder / ".partial"), path)
