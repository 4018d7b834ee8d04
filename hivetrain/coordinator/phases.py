"""Decides whether a run that starts from another run's checkpoint goes on as that one would, or begins a new phase."""

import logging
import math

from tokenizers import Tokenizer

from hivetrain.checkpoints.header import Checkpoint
from hivetrain.data.tokenizers import TOKENIZER_JSON
from hivetrain.errors import MismatchError
from hivetrain.protocol.dataset import DataProgress, PhaseStart
from hivetrain.swarm.replica import Replica
from hivetrain.tasks.base import LoadedTask

logger = logging.getLogger(__name__)


def require_same_tokenizer(checkpoint: Checkpoint, task: LoadedTask) -> None:
    path = checkpoint.folder / TOKENIZER_JSON
    if task.tokenizer is None or not path.exists():
        return
    if Tokenizer.from_file(str(path)).get_vocab() != task.tokenizer.get_vocab():
        raise MismatchError(
            f"{checkpoint.folder} was trained with another tokenizer, so its weights would not fit these tokens; "
            "name the checkpoint as --tokenizer"
        )


def begin_phase_if_new(
    replica: Replica, checkpoint: Checkpoint, task: LoadedTask, saved_rate: float, tokens_per_sample: int | None
) -> None:
    """Call it once the replica has the checkpoint and this run's schedule. `saved_rate` is the checkpoint's next."""
    samples = sum(checkpoint.progress.contributors.values())
    data = replica.data or DataProgress(samples=samples, tokens=samples * (tokens_per_sample or 0))
    has_other_data = data.dataset not in ("", task.dataset.id)
    if not has_other_data and math.isclose(replica.optimizer.param_groups[0]["lr"], saved_rate, rel_tol=1e-6):
        return
    if data.dataset != task.dataset.id:
        data = DataProgress(dataset=task.dataset.id, tokens=data.tokens)
    replica.set_data(data.model_copy(update={"phase": PhaseStart(replica.step, data.samples, data.tokens)}))
    what = "data" if has_other_data else "schedule"
    logger.info("The %s is not the checkpoint's, so the schedule and its warm-up begin at step %d", what, replica.step)
