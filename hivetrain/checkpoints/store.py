"""The folder of a run's checkpoints: adds them atomically, finds the newest whole one, and prunes."""

import contextlib
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from hivetrain.checkpoints.header import Checkpoint, DamagedCheckpointError, Header, Progress, open_checkpoint
from hivetrain.durable import set_aside, sync
from hivetrain.errors import CheckpointError

if TYPE_CHECKING:
    from torch import nn

    from hivetrain.checkpoints.contents import Saveable

logger = logging.getLogger(__name__)

_NAME = re.compile(r"step-(0|[1-9][0-9]*)")
# A folder has this name while it is written or deleted, so a `step-N` is always whole.
_SCRATCH = ".partial"


class CheckpointStore:
    """Keeps the last `keep` checkpoints and the best one. For one thread of one process."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self._keep = keep
        self._checked: dict[int, Checkpoint | None] = {}  # None: damaged
        # The held-out loss by step. None means that the step is still being evaluated.
        self.held_out_losses: dict[int, float | None] = {}

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones are passed over with a warning, and stay on the disk."""
        return next(self._whole(), None)

    def whole(self) -> list[Checkpoint]:
        """Every whole checkpoint, newest first."""
        return list(self._whole())

    def save(
        self,
        model: "nn.Module",
        tokenizer: "Saveable | None",
        training_state: dict[str, Any],
        progress: Progress,
    ) -> Checkpoint:
        """Add a checkpoint. On CheckpointError, or a kill, the folder holds what it held before."""
        # Imported late: nothing else here needs torch or transformers.
        from hivetrain.checkpoints.contents import write_contents

        return self._add(
            progress.step, lambda folder: write_contents(folder, model, tokenizer, training_state, progress)
        )

    def adopt(self, checkpoint: Checkpoint) -> Checkpoint:
        """Add a copy of a checkpoint from elsewhere, as safely as `save`, unless it is here already."""
        return self._own_copy(checkpoint) or self._add(checkpoint.progress.step, lambda to: _copy(checkpoint, to))

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Rename a checkpoint of an abandoned history to `replaced-step-N`, which is never loaded or pruned.

        Does nothing if it is no longer here, even if another has taken its step.
        """
        if (own := self._own_copy(checkpoint)) is not None:
            try:
                self._move_aside(own.progress.step)
                sync(self.folder)
            except OSError as error:
                raise CheckpointError(f"cannot rename {own.folder} ({error.strerror}): check its permissions") from None

    def _own_copy(self, checkpoint: Checkpoint) -> Checkpoint | None:
        step = checkpoint.progress.step
        own = self._at(step) if self._path(step).exists() else None
        return own if own is not None and own.header == checkpoint.header else None

    def _add(self, step: int, fill: Callable[[Path], Header]) -> Checkpoint:
        target, scratch = self._path(step), self.folder / _SCRATCH
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            header = fill(scratch)
            if target.exists():
                self._move_aside(step)
            scratch.rename(target)
            sync(self.folder)
        except Exception as error:
            # Each writer reports a full disk in its own way; tokenizers raises a bare Exception.
            if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
                raise
            raise CheckpointError(f"cannot write {target} ({error}): check the disk's space and permissions") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        checkpoint = self._checked[step] = Checkpoint(target, header)
        return checkpoint

    def _move_aside(self, step: int) -> None:
        path = self._path(step)
        logger.warning("Moved the old %s to %s", path, set_aside(path, f"replaced-{path.name}"))
        self._checked.pop(step, None)

    def best(self) -> Checkpoint | None:
        """Return the checkpoint with the lowest held-out loss or, if none has one, the lowest training loss."""
        whole = self.whole()
        for losses in (
            [self.held_out_losses.get(each.progress.step) for each in whole],
            [each.progress.loss for each in whole],
        ):
            if scored := [(loss, place) for place, loss in enumerate(losses) if loss is not None]:
                return whole[min(scored)[1]]
        return None

    def prune(self, spare: Collection[Path] = ()) -> None:
        """Delete the whole checkpoints that are not recent, not the best, and not in `spare`."""
        best = self.best()
        for checkpoint in self.whole()[self._keep :]:
            is_being_measured = self.held_out_losses.get(checkpoint.progress.step, 0) is None
            if checkpoint != best and checkpoint.folder not in spare and not is_being_measured:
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
            if checkpoint := self._at(step):
                yield checkpoint

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _at(self, step: int) -> Checkpoint | None:
        if step not in self._checked:
            self._checked[step] = self._check(step)
        return self._checked[step]

    def _check(self, step: int) -> Checkpoint | None:
        try:
            checkpoint = open_checkpoint(self._path(step))
        except DamagedCheckpointError as error:
            logger.warning("%s; skipping it", error)
            return None
        if checkpoint.progress.step != step:
            logger.warning("%s holds step %d; skipping it", checkpoint.folder, checkpoint.progress.step)
            return None
        return checkpoint


def _copy(checkpoint: Checkpoint, folder: Path) -> Header:
    # The source may be a live run's, which prunes it or writes over it.
    with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
        for name in checkpoint.file_names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)
        if open_checkpoint(folder).header == checkpoint.header:
            for path in [*folder.rglob("*"), folder]:
                sync(path)
            return checkpoint.header
    raise CheckpointError(f"{checkpoint.folder} changed while it was copied: stop whatever writes there, and try again")
