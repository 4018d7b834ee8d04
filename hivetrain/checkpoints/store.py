"""The folder of a run's checkpoints: adds them atomically, finds the newest whole one, and prunes."""

import logging
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hivetrain.checkpoints.contents import write_contents
from hivetrain.checkpoints.durable import set_aside, sync
from hivetrain.checkpoints.header import Checkpoint, DamagedCheckpointError, Progress, open_checkpoint
from hivetrain.errors import CheckpointError

logger = logging.getLogger(__name__)

_NAME = re.compile(r"step-(0|[1-9][0-9]*)")
# A folder has this name while it is written or deleted, so a `step-N` is always whole.
_SCRATCH = ".partial"


class CheckpointStore:
    """Keeps the last `keep` checkpoints and the one with the lowest loss. For one thread of one process."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self._keep = keep
        self._checked: dict[int, Checkpoint | None] = {}  # None: damaged

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones are passed over with a warning, and stay on the disk."""
        return next(self._whole(), None)

    def save(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        training_state: dict[str, Any],
        progress: Progress,
    ) -> Checkpoint:
        """Add a checkpoint. On CheckpointError, or a kill, the folder holds what it held before."""
        target, scratch = self.folder / f"step-{progress.step}", self.folder / _SCRATCH
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            header = write_contents(scratch, model, tokenizer, training_state, progress)
            if target.exists():
                logger.warning("Moved the old %s to %s", target, set_aside(target, f"replaced-{target.name}"))
            scratch.rename(target)
            sync(self.folder)
        except Exception as error:
            # Each writer reports a full disk in its own way; tokenizers raises a bare Exception.
            if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
                raise
            raise CheckpointError(f"cannot write {target} ({error}): check the disk's space and permissions") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        checkpoint = self._checked[progress.step] = Checkpoint(target, header)
        return checkpoint

    def prune(self, spare: Collection[Path] = ()) -> None:
        """Delete the whole checkpoints that are not recent, not the best, and not in `spare`."""
        whole = list(self._whole())
        scored = [(each.progress.loss, each.folder) for each in whole if each.progress.loss is not None]
        best = min(scored, key=lambda pair: pair[0])[1] if scored else None
        for checkpoint in whole[self._keep :]:
            if checkpoint.folder != best and checkpoint.folder not in spare:
                self._delete(checkpoint)

    def _delete(self, checkpoint: Checkpoint) -> None:
        scratch = self.folder / _SCRATCH
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            checkpoint.folder.rename(scratch)
            del self._checked[checkpoint.progress.step]
            shutil.rmtree(scratch)
        except OSError as error:
            logger.warning("Cannot delete the old checkpoint %s: %s", checkpoint.folder, error)

    def _whole(self) -> Iterator[Checkpoint]:
        """Newest first. Each is hashed once, and only when it is reached."""
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        for step in sorted((int(name[1]) for name in names if name), reverse=True):
            if step not in self._checked:
                self._checked[step] = self._check(step)
            if checkpoint := self._checked[step]:
                yield checkpoint

    def _check(self, step: int) -> Checkpoint | None:
        try:
            checkpoint = open_checkpoint(self.folder / f"step-{step}")
        except DamagedCheckpointError as error:
            logger.warning("%s; skipping it", error)
            return None
        if checkpoint.progress.step != step:
            logger.warning("%s holds step %d; skipping it", checkpoint.folder, checkpoint.progress.step)
            return None
        return checkpoint
