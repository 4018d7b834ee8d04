"""The job as it travels in a run's manifest."""

from collections.abc import Mapping
from typing import Any, Literal

from hivetrain.config.base import Settings, quote
from hivetrain.config.job import Recipe
from hivetrain.errors import ConfigError, MismatchError

JOB_VERSION = 1
TEXT_FILE = "text"
TOKENIZER_FILE = "tokenizer"


class Pretrained(Settings):
    """Where the coordinator finds the initial weights. A trainer never looks."""

    name: str
    revision: str  # a commit on the Hub, or the hash of a folder's weights


class Job(Recipe):
    version: int
    model: dict[str, Any]
    pretrained: Pretrained | None
    tokenizer: Literal["bytes", "file"]
    special_tokens: dict[str, str]

    @property
    def file_labels(self) -> list[str]:
        return [TEXT_FILE, TOKENIZER_FILE] if self.tokenizer == "file" else [TEXT_FILE]


def read_job(job: Mapping[str, Any], files: Mapping[str, object]) -> Job:
    """Validate a stranger's job, and that the run has the files that it needs."""
    if not job:
        raise MismatchError("this run trains its founder's own model and names no task; join it with their script")
    if job.get("version") != JOB_VERSION:
        raise MismatchError(
            f"the run's job has version {quote(job.get('version'))} and this hivetrain reads {JOB_VERSION}; "
            "install the version of hivetrain that the organiser uses"
        )
    try:
        parsed = Job.parse(job)
    except ConfigError as error:
        raise MismatchError(f"cannot read the run's job ({error}); install the organiser's hivetrain") from None
    for label in parsed.file_labels:
        if label not in files:
            raise MismatchError(f"the run offers no {label} file; tell its organiser")
    return parsed
