"""Gets a run's task from its peers."""

import shutil
from pathlib import Path

from hivetrain.config.base import quote
from hivetrain.display import DownloadDisplay
from hivetrain.errors import ConfigError
from hivetrain.protocol.manifest import FileRef
from hivetrain.swarm.peer import Peer
from hivetrain.tasks.causal_lm import Task, load_task
from hivetrain.tasks.job import read_job


def fetch_task(peer: Peer, folder: Path) -> Task:
    """The task of the run that `peer` has found. Its files go into `folder`, from where the peer serves them."""
    assert peer.run is not None
    manifest, files = peer.run.manifest, {}
    folder.mkdir(parents=True, exist_ok=True)
    for label in read_job(manifest.job, manifest.files).file_labels:
        files[label] = _place_for(manifest.files[label], folder)
        with DownloadDisplay(f"the {label}", manifest.files[label].size) as download:
            peer.fetch_file(manifest.files[label], files[label], on_progress=download.show)
    return load_task(manifest.job, files)


def _place_for(file: FileRef, folder: Path) -> Path:
    path, free = folder / file.hash, shutil.disk_usage(folder).free
    if file.size > free and not path.exists():
        raise ConfigError(
            f"the run has a file of {file.size / 1e9:.1f} GB and {quote(folder)} has {free / 1e9:.1f} GB free; "
            "make room, or choose another --output_dir"
        )
    return path
