"""Turns a run's job into its task."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from hivetrain.config.job import BUILT_IN_TASKS
from hivetrain.data.files import RunFiles
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.causal_lm import CausalLM
from hivetrain.tasks.chat.dpo import Dpo
from hivetrain.tasks.chat.grpo import Grpo
from hivetrain.tasks.chat.sft import Sft
from hivetrain.tasks.images import ImageClassification
from hivetrain.tasks.job import Job, read_job, require_files
from hivetrain.tasks.masked_lm import Albert, MaskedLM
from hivetrain.tasks.own import OwnTask, find_task
from hivetrain.tasks.text import TextTask

logger = logging.getLogger(__name__)

TEXT_CLASSES: dict[str, type[TextTask]] = {
    "causal_lm": CausalLM,
    "masked_lm": MaskedLM,
    "albert": Albert,
    "sft": Sft,
    "dpo": Dpo,
    "grpo": Grpo,
}


def load_task(
    job: Mapping[str, Any], files: RunFiles, allowed: str | None = None, rewards: Collection[str] | None = None
) -> LoadedTask:
    """The task that `prepare_job` described. Only the user's own `--task` (`allowed`) and `--rewards` are trusted."""
    parsed = read_job(job)
    require_files(parsed, files.labels)
    if allowed not in (None, *BUILT_IN_TASKS) and parsed.task in BUILT_IN_TASKS:
        logger.warning("This run trains %s, so --task is not used", parsed.task)
    task = make_task(parsed, files, allowed, rewards)
    task.open_data()
    return task


def make_task(job: Job, files: RunFiles, allowed: str | None, rewards: Collection[str] | None = None) -> LoadedTask:
    if job.task == "grpo":
        return Grpo(job, files, rewards or ())
    if job.task in TEXT_CLASSES:
        return TEXT_CLASSES[job.task](job, files)
    if job.task == "image_classification":
        return ImageClassification(job, files)
    return OwnTask(job, files, find_task(job.task, None if allowed in BUILT_IN_TASKS else allowed))
