"""Where a coordinator's model comes from: the task that its settings describe, or its caller."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hivetrain.config.arguments import CacheSettings, CoordinatorArguments
from hivetrain.coordinator.saved_model import SavedModel, TaskModel
from hivetrain.data.shards import SHARD_SUFFIX
from hivetrain.devices import pick_device
from hivetrain.errors import MismatchError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.dataset import Dataset
from hivetrain.protocol.manifest import FileRef
from hivetrain.swarm import Peer
from hivetrain.tasks import LoadedTask, load_task, prepare_job
from hivetrain.tasks.fetch import FetchedFiles, fetch_task
from hivetrain.tasks.pretrained import warn_if_volunteers_need_a_login
from hivetrain.tasks.schedules import Ends
from hivetrain.tasks.text import TextTask

logger = logging.getLogger(__name__)


class ModelSource(ABC):
    """A founder calls `prepare` before `build`, and a standby calls `fetch`."""

    dataset: Dataset | None = None

    def prepare(self, folder: Path) -> dict[str, Any]:
        """Prepare the run's files in `folder`, and return its job for the manifest."""
        return {}

    def share(self, peer: Peer) -> dict[str, FileRef]:
        """Serve what was prepared, and name it for the manifest."""
        return {}

    @abstractmethod
    def fetch(self, peer: Peer, folder: Path, stack: ExitStack) -> None: ...

    @abstractmethod
    def build(self, ends: Callable[[], Ends], initial_weights: bool) -> SavedModel: ...


class OwnModelSource(ModelSource):
    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    def fetch(self, peer: Peer, folder: Path, stack: ExitStack) -> None:
        if peer.run is not None and peer.run.manifest.job:
            raise MismatchError("this run trains a task; stand by for it with `hivetrain coordinator --standby`")

    def build(self, ends: Callable[[], Ends], initial_weights: bool) -> SavedModel:
        if self._saved.replica.step:
            self._saved.forget_training(Head(step=0, hash=bytes(32)))
        return self._saved


class TaskModelSource(ModelSource):
    _task: LoadedTask

    def __init__(self, arguments: CoordinatorArguments) -> None:
        self._arguments, self._settings = arguments, arguments.job_settings()
        self._device = pick_device(arguments.replica_device, "--replica_device")

    def prepare(self, folder: Path) -> dict[str, Any]:
        job, self._files = prepare_job(self._settings, folder, self._arguments.run_settings().most_samples)
        self._task = load_task(job, self._files, self._settings.task, self._settings.rewards)
        self.dataset = self._task.dataset
        if self._task.job.keeps_base and (base := self._task.job.pretrained) is not None:
            warn_if_volunteers_need_a_login(base)
        return job

    def share(self, peer: Peer) -> dict[str, FileRef]:
        for folder in self._files.shard_folders:
            peer.files.share_folder(folder, SHARD_SUFFIX)
        return {label: peer.files.share(path) for label, path in self._files.paths.items()}

    def fetch(self, peer: Peer, folder: Path, stack: ExitStack) -> None:
        """Fetch the task and all its data, since trainers will have nobody else to ask if this standby takes over."""
        assert peer.run is not None
        if not peer.run.manifest.job:
            raise MismatchError("this run trains its founder's own model; stand by for it with hivetrain.Coordinator")
        files = FetchedFiles(peer, folder, CacheSettings.model_construct(cache_gb=math.inf, use_hub_login=True))
        stack.callback(files.cache.close)
        task = self._task = fetch_task(peer, files, self._settings.task, self._settings.rewards)
        for label in files.labels:
            files.path(label)
        if isinstance(task, TextTask):
            refs = [task.index.held_out, *task.index.shards]
            if len(refs) > 2:
                logger.info("Keeping a copy of the run's data: %.2f GB", sum(ref.size for ref in refs) / 1e9)
            for ref in refs:
                files.shard(ref)

    def build(self, ends: Callable[[], Ends], initial_weights: bool) -> SavedModel:
        return TaskModel(self._task, ends, initial_weights, self._device)
