"""Gets a run's task from its peers, and each of its files when it is first needed."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from hivetrain.config.arguments import CacheSettings
from hivetrain.config.base import quote
from hivetrain.data.files import RunFiles
from hivetrain.data.shards import SHARD_SUFFIX
from hivetrain.display import DownloadDisplay
from hivetrain.errors import ConfigError
from hivetrain.hashing import hash_files
from hivetrain.protocol.manifest import FileRef
from hivetrain.swarm import Peer
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.loading import load_task


def fetch_task(
    peer: Peer, files: "FetchedFiles", allowed: str | None = None, rewards: Collection[str] | None = None
) -> LoadedTask:
    """The task of the run that `peer` has found."""
    assert peer.run is not None
    peer.run.manifest.require_rounds()
    return load_task(peer.run.manifest.job, files, allowed, rewards)


class FetchedFiles(RunFiles):
    """Files that are downloaded from peers into `folder`, from where this peer serves them to others."""

    def __init__(self, peer: Peer, folder: Path, settings: CacheSettings) -> None:
        assert peer.run is not None
        super().__init__(folder, settings.cache_gb * 1e9, settings.use_hub_login)
        self._time_limit = peer.settings.leader_timeout
        self._shared, self._folder, self._refs = peer.files, folder, peer.run.manifest.files
        self._paths: dict[str, Path] = {}
        self._shared.share_folder(folder, SHARD_SUFFIX)
        self._delete_those_of_other_runs()

    def _delete_those_of_other_runs(self) -> None:
        """Delete earlier downloads that this run does not list. Shards are left to the cache, which has a budget."""
        wanted = {ref.hash for ref in self._refs.values()}
        for path in self._folder.glob("*"):
            name = re.match(r"\.?([0-9a-f]{64})(\.|$)", path.name)
            if not name or name[1] in wanted or SHARD_SUFFIX in path.suffixes or not path.is_file():
                continue
            # Only its hash shows that a file with such a name is a download of ours, and not the user's own.
            if path.suffix == ".partial" or hash_files(path) == name[1]:
                path.unlink(missing_ok=True)

    @property
    def labels(self) -> Collection[str]:
        return self._refs.keys()

    def path(self, label: str) -> Path:
        if label not in self._paths:
            ref = self._refs[label]
            # A task may tell a file's format by its suffix.
            path = self._folder / (ref.hash + "".join(re.findall(r"\.\w{1,12}", label, re.ASCII)[-2:]))
            self._require_room(ref, path)
            with DownloadDisplay(f"the run's {quote(label)} file", ref.size) as download:
                self._shared.fetch(ref, path, download.show)
            self._paths[label] = path
        return self._paths[label]

    def shard(self, ref: FileRef) -> Path:
        def fill(path: Path) -> None:
            self._require_room(ref, path)
            self._shared.fetch(ref, path, time_limit=self._time_limit)

        return self.cache.get(f"{ref.hash}{SHARD_SUFFIX}", fill)

    def _require_room(self, ref: FileRef, path: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if ref.size > (free := shutil.disk_usage(self._folder).free) and not path.exists():
            raise ConfigError(
                f"the run has a file of {ref.size / 1e9:.1f} GB and {quote(self._folder)} has {free / 1e9:.1f} GB "
                "free; make room, or lower --cache_gb"
            )
