"""Decides whether a run that starts from another run's checkpoint goes on as that one would, or begins a new phase."""

import logging
import math
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from hivetrain.checkpoints.header import Checkpoint
from hivetrain.data.tokenizers import TOKENIZER_JSON
from hivetrain.errors import MismatchError
from hivetrain.protocol.dataset import DataProgress, Dataset, PhaseStart
from hivetrain.replica.replica import Replica
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.schedules import Ends

logger = logging.getLogger(__name__)


class SavedSchedule(NamedTuple):
    next_rate: float
    # None in a checkpoint of the first release.
    settings: dict[str, Any] | None

    def is_continued_by(self, replica: Replica) -> bool:
        is_alike = self.settings in (None, getattr(replica.schedule.scheduler, "settings", None))
        return is_alike and math.isclose(replica.optimizer.param_groups[0]["lr"], self.next_rate, rel_tol=1e-6)


def require_same_tokenizer(checkpoint: Checkpoint, task: LoadedTask) -> None:
    path = checkpoint.folder / TOKENIZER_JSON
    if task.tokenizer is None or not path.exists():
        return
    if Tokenizer.from_file(str(path)).get_vocab() != task.tokenizer.get_vocab():
        raise MismatchError(
            f"{checkpoint.folder} was trained with another tokenizer, so its weights would not fit these tokens; "
            "name the checkpoint as --tokenizer"
        )


def require_same_reference(checkpoint: Checkpoint, task: LoadedTask, data: DataProgress | None) -> None:
    """dpo compares the model with the run's base, which another run's checkpoint has moved away from."""
    if task.job.task == "dpo" and (data is None or data.dataset != task.dataset.id):
        raise MismatchError(
            f"{checkpoint.folder} is not of dpo on this data, so it would not be the reference model; "
            "run `hivetrain export` on it, and name the result as --model"
        )


def begin_phase_if_new(
    replica: Replica, checkpoint: Checkpoint, dataset: Dataset, saved: SavedSchedule, ends: Ends
) -> None:
    """Restart the schedule if the data or schedule differ from the checkpoint's. Call it once both are loaded."""
    samples = sum(checkpoint.progress.contributors.values())
    data = replica.data or DataProgress(samples=samples, tokens=samples * (ends.tokens_per_sample or 0))
    has_other_data = data.dataset not in ("", dataset.id)
    if not has_other_data and saved.is_continued_by(replica):
        return
    if data.dataset != dataset.id:
        data = DataProgress(dataset=dataset.id, tokens=data.tokens)
    elif ends.max_samples and dataset.samples and data.used:
        # A phase that is measured in epochs starts at the beginning of an epoch.
        next_epoch = math.ceil(data.used[-1][1] / dataset.samples) * dataset.samples
        data = DataProgress(dataset=dataset.id, tokens=data.tokens, used=((0, next_epoch),))
    replica.set_data(data.model_copy(update={"phase": PhaseStart(replica.step, data.samples, data.tokens)}))
    what = "data" if has_other_data else "schedule"
    logger.info("The %s is not the checkpoint's, so the schedule and its warm-up begin at step %d", what, replica.step)
