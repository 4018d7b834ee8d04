"""The job as it travels in a run's manifest."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from hivetrain.config.base import Settings, quote
from hivetrain.config.compatibility import UPGRADE, known_settings
from hivetrain.config.job import TEXT_TASKS, Recipe
from hivetrain.data.files import INDEX_FILE
from hivetrain.errors import ConfigError, MismatchError

JOB_VERSION = 3
# A version 2 job describes its model in the same way. Its data is prepared again before it is trained on.
_OLDEST_JOB_VERSION = 2
TOKENIZER_FILE = "tokenizer"
IMAGES_FILE = "images"
SAVED_FILES = "saved"
# These two are prefixes of labels, which continue with the file's own name or suffix.
BASE_FILES = "base-"
OWN_DATA_FILE = "data"


class Pretrained(Settings):
    """Where the initial weights are. Trainers load them only as a frozen base, which peers do not share."""

    name: str
    revision: str  # a commit on the Hub, or the hash of a folder's weights
    is_folder: bool = False
    # A LoRA adapter on those weights, from which the run starts.
    adapter: "Pretrained | None" = None


class Job(Recipe):
    version: int
    model: dict[str, Any] = Field(default={})
    pretrained: Pretrained | None = None
    tokenizer: Literal["bytes", "file"] = "bytes"
    special_tokens: dict[str, str] = Field(default={})
    # The tokens that end an answer of a chat task.
    stop_tokens: list[Annotated[int, Field(ge=0, lt=2**30)]] = Field(default=[], max_length=100)

    @property
    def file_labels(self) -> list[str]:
        if self.task in TEXT_TASKS:
            return [INDEX_FILE, TOKENIZER_FILE] if self.tokenizer == "file" else [INDEX_FILE]
        return [IMAGES_FILE] if self.task == "image_classification" else []


def read_job(job: Mapping[str, Any]) -> Job:
    """Validate a stranger's job."""
    if not job:
        raise MismatchError("this run trains its founder's own model and names no task; join it with their script")
    if job.get("version") not in range(_OLDEST_JOB_VERSION, JOB_VERSION + 1):
        raise MismatchError(
            f"the run's job has version {quote(job.get('version'))} and this hivetrain reads {JOB_VERSION}; "
            "install the version of hivetrain that the organiser uses"
        )
    try:
        return Job.parse(known_settings(Job, job))
    except ConfigError as error:
        raise MismatchError(f"cannot read the run's job ({error}); {UPGRADE}") from None


def require_files(job: Job, labels: Collection[str]) -> None:
    for label in job.file_labels:
        if label not in labels:
            raise MismatchError(f"the run offers no {label} file; tell its organiser")
