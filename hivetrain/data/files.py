"""A run's files as a task sees them: those that its manifest lists by label, and the data that those lead to."""

import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from blake3 import blake3

from hivetrain.data.cache import Cache
from hivetrain.data.shards import SHARD_SUFFIX, shard_path
from hivetrain.durable import replace_bytes, replacing, writing_to
from hivetrain.hashing import hash_files
from hivetrain.protocol.manifest import FileRef

INDEX_FILE = "index"


class RunFiles(ABC):
    def __init__(self, cache_folder: Path, cache_bytes: float, use_hub_login: bool) -> None:
        self.cache = Cache(cache_folder, cache_bytes, SHARD_SUFFIX)
        self.use_hub_login = use_hub_login

    @property
    @abstractmethod
    def labels(self) -> Collection[str]: ...

    @abstractmethod
    def path(self, label: str) -> Path: ...

    @abstractmethod
    def shard(self, ref: FileRef) -> Path: ...


class OwnFiles(RunFiles):
    """The files on the organiser's own machine. Copies are named by their hashes, so none replaces another."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "cache", math.inf, use_hub_login=True)
        self.folder = folder
        # A prepared folder's shards stay where they are.
        self.shard_folders = [folder]
        self.paths: dict[str, Path] = {}

    @property
    def labels(self) -> Collection[str]:
        return self.paths.keys()

    def path(self, label: str) -> Path:
        return self.paths[label]

    def shard(self, ref: FileRef) -> Path:
        paths = [shard_path(folder, ref) for folder in self.shard_folders]
        return next(filter(Path.exists, paths), paths[0])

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
                with replacing(path, flush=False) as partial:
                    shutil.copyfile(source, partial)
