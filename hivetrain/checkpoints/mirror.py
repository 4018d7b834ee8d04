"""`--repo_path`: a folder of the user's that always holds a copy of the newest checkpoint."""

import contextlib
import filecmp
import logging
import os
import shutil
from pathlib import Path

from hivetrain.checkpoints.header import HEADER_FILE, Checkpoint, DamagedCheckpointError, read_header
from hivetrain.durable import set_aside, sync
from hivetrain.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_SCRATCH = ".hivetrain-partial"


class Mirror:
    """Replaces only files that this run wrote. Any other file with a checkpoint file's name is renamed, once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            (folder / _SCRATCH).mkdir(parents=True, exist_ok=True)
            shutil.rmtree(folder / _SCRATCH)
        except OSError as error:
            raise ConfigError(
                f"cannot write in --repo_path {folder} ({error.strerror}): name a folder that you can write in"
            ) from None

    def update(self, checkpoint: Checkpoint) -> None:
        scratch = self.folder / _SCRATCH
        try:
            ours = self._written_before(checkpoint)
            # Everything is copied before anything is replaced, so a full disk leaves the last copy whole.
            for name in checkpoint.file_names:
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                sync(shutil.copyfile(checkpoint.folder / name, scratch / name))
            for name in ours.difference(checkpoint.file_names):
                (self.folder / name).unlink(missing_ok=True)
            for name in checkpoint.file_names:
                self._put(scratch / name, self.folder / name, may_overwrite=name in ours)
            sync(self.folder)
        except OSError as error:
            raise CheckpointError(
                f"cannot copy step {checkpoint.progress.step} to {self.folder} ({error}): "
                "check the disk's space and permissions"
            ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _written_before(self, checkpoint: Checkpoint) -> set[str]:
        with contextlib.suppress(DamagedCheckpointError):
            if (header := read_header(self.folder)).progress.lineage == checkpoint.progress.lineage:
                return {*header.files, HEADER_FILE}
        return set()

    def _put(self, source: Path, target: Path, may_overwrite: bool) -> None:
        if not may_overwrite and os.path.lexists(target) and not _same_bytes(source, target):
            logger.warning("Kept your %s as %s", target, set_aside(target, f"{target.name}.backup").name)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def _same_bytes(source: Path, target: Path) -> bool:
    return target.is_file() and filecmp.cmp(source, target, shallow=False)
