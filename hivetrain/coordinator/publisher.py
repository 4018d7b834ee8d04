"""Takes each checkpoint to where the organiser wants it: the run's folder, `--repo_path` and the Hub."""

import logging
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hivetrain.checkpoints.header import Checkpoint, Progress
from hivetrain.checkpoints.hub import HubRepo
from hivetrain.checkpoints.mirror import Mirror
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.checkpoints.uploader import Uploader
from hivetrain.config.arguments import OutputSettings
from hivetrain.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)


class Publisher:
    """Checks every destination when it is made, so that a mistake shows before any training."""

    def __init__(self, settings: OutputSettings, checkpoints_dir: Path) -> None:
        self.store = CheckpointStore(checkpoints_dir, settings.keep_checkpoints)
        self._mirror: Mirror | None = None
        self._uploader: Uploader | None = None
        self._has_pruned = False
        if settings.repo_path:
            if settings.repo_path.resolve().is_relative_to(checkpoints_dir.resolve()):
                raise ConfigError(f"--repo_path is inside {checkpoints_dir}, which gets pruned: name another folder")
            self._mirror = Mirror(settings.repo_path)
        if settings.hub_repo:
            repo = HubRepo(settings.hub_repo)
            repo.check_access()
            self._uploader = Uploader(repo, settings.upload_interval)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A checkpoint that was spared for its upload can go now.
        if self._uploader and self._uploader.close() and self._has_pruned:
            self.store.prune()

    def save(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, state: dict[str, Any], progress: Progress
    ) -> None:
        """Raises CheckpointError only if the checkpoint did not reach the run's folder."""
        checkpoint = self.store.save(model, tokenizer, state, progress)
        logger.info("Saved %s", checkpoint.folder)
        self.publish(checkpoint)
        self.store.prune(spare=self._uploader.folders_in_use() if self._uploader else ())
        self._has_pruned = True

    def publish(self, checkpoint: Checkpoint) -> None:
        if self._uploader:
            self._uploader.submit(checkpoint)
        if self._mirror:
            try:
                self._mirror.update(checkpoint)
            except CheckpointError as error:
                logger.warning("%s", error)
