"""Takes each checkpoint to where the organiser wants it: the run's folder, `--repo_path`, the Hub and a bucket."""

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any, Self

from torch import nn

from hivetrain.checkpoints.bucket_store import BucketStore
from hivetrain.checkpoints.contents import Saveable
from hivetrain.checkpoints.header import Checkpoint, Progress
from hivetrain.checkpoints.hub import HubRepo
from hivetrain.checkpoints.mirror import Mirror
from hivetrain.checkpoints.progress import lineage_of
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.checkpoints.uploader import Uploader
from hivetrain.config.output import OutputSettings
from hivetrain.dashboard import Dashboard
from hivetrain.durable import replacing
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.protocol.manifest import Manifest

logger = logging.getLogger(__name__)


class Publisher:
    """Checks every destination when it is made, so that a mistake shows before any training.

    Until `start_publishing` is called it only saves locally, so that two coordinators never publish at once.
    """

    def __init__(self, settings: OutputSettings, checkpoints_dir: Path, dashboard: Dashboard | None = None) -> None:
        self.store = CheckpointStore(checkpoints_dir, settings.keep_checkpoints)
        self._settings = settings
        self._dashboard = dashboard
        self._mirror: Mirror | None = None
        self._uploaders: list[Uploader] = []
        self._has_pruned = False
        self.is_publishing = False
        if settings.repo_path:
            if settings.repo_path.resolve().is_relative_to(checkpoints_dir.resolve()):
                raise ConfigError(f"--repo_path is inside {checkpoints_dir}, which gets pruned: name another folder")
            self._mirror = Mirror(settings.repo_path)
        if settings.hub_repo:
            keep = settings.keep_hub_checkpoints or None
            repo = HubRepo(settings.hub_repo, public=settings.hub_public, keep=keep, on_deleted=self._tell_of_deletion)
            repo.check_access()
            on_pushed = functools.partial(self._tell_of_push, repo)
            self._uploaders.append(Uploader(repo, settings.upload_interval, on_pushed=on_pushed))

    def _tell_of_push(self, repo: HubRepo, step: int) -> None:
        if self._dashboard:
            self._dashboard.pushed(step, repo.url_of(step))

    def _tell_of_deletion(self, url: str) -> None:
        if self._dashboard:
            self._dashboard.deleted_from_hub(url)

    def require_own_repository(self, manifest: Manifest) -> None:
        """Refuse a Hub repository that holds another run's model, unless this run began from that run's checkpoint."""
        newest = self.store.newest()
        for uploader in self._uploaders:
            if isinstance(uploader.destination, HubRepo):
                uploader.destination.require_own(
                    lineage_of(manifest), [manifest.continues, newest.progress.lineage if newest else None]
                )

    def copy_to_bucket(self, location: str, lineage: str) -> None:
        """Also upload checkpoints to the bucket. Call it once the run is known and the peer has tested the bucket."""
        if self._settings.bucket_checkpoints and not any(
            isinstance(each.destination, BucketStore) for each in self._uploaders
        ):
            self._uploaders.append(Uploader(BucketStore(location, self._settings.keep_checkpoints, lineage)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        failures = [uploader.failure() for uploader in self._uploaders if not uploader.close()]
        # A checkpoint that was spared for its upload can go now.
        if self._uploaders and not failures and self._has_pruned:
            self.store.prune()
        # An upload failure does not replace an error in flight. It does replace an interrupt, so the exit shows it.
        raised = failures.pop(0) if failures and kind in (None, KeyboardInterrupt) else None
        for failure in failures:
            logger.error("%s", failure)
        if raised is not None:
            raise raised

    def save(self, model: nn.Module, tokenizer: Saveable | None, state: dict[str, Any], progress: Progress) -> None:
        """Raises CheckpointError only if the checkpoint did not reach the run's folder."""
        checkpoint = self.store.save(model, tokenizer, state, progress)
        logger.info("Saved %s", checkpoint.folder)
        if self._dashboard:
            self._dashboard.saved(progress.step)
        if self.is_publishing:
            self._publish(checkpoint)
        self.tidy()

    def tidy(self) -> None:
        """Point `best` at the best checkpoint, and prune."""
        link = self.store.folder.with_name("best")
        if (best := self.store.best()) is not None and (link.is_symlink() or not link.exists()):
            # Some file systems have no links.
            with contextlib.suppress(OSError), replacing(link, flush=False) as partial:
                partial.symlink_to(best.folder.relative_to(link.parent), target_is_directory=True)
        self.store.prune(spare={folder for uploader in self._uploaders for folder in uploader.folders_in_use()})
        self._has_pruned = True

    def start_publishing(self, rollbacks: int) -> None:
        """Start publishing, beginning with the newest checkpoint, whose publishing a kill may have cut short."""
        self.is_publishing = True
        for uploader in self._uploaders:
            uploader.destination.rollbacks = rollbacks
        if (newest := self.store.newest()) is not None:
            self._publish(newest)

    def push_final_checkpoint(self) -> None:
        """At the run's end, have a standby push the last checkpoint if the leader does not, since it may have died."""
        if self._uploaders and not self.is_publishing and (newest := self.store.newest()) is not None:
            for uploader in self._uploaders:
                uploader.submit_if_nobody_does(newest)

    def stop_publishing(self) -> None:
        self.is_publishing = False
        for uploader in self._uploaders:
            uploader.withdraw()

    def _publish(self, checkpoint: Checkpoint) -> None:
        for uploader in self._uploaders:
            uploader.submit(checkpoint)
        if self._mirror:
            try:
                self._mirror.update(checkpoint)
            except CheckpointError as error:
                logger.warning("%s", error)
