"""What a run knows of its data, and how far through it the run has come."""

from typing import Annotated, NamedTuple

from pydantic import Field

from hivetrain.protocol.wire import Count, IfAny, Record, Text

MAX_LISTED_FILES = 5


class Dataset(Record):
    """The training data of a run whose leader deals out the samples. Its indices run on through the epochs."""

    # The id changes whenever the same index would mean a different sample.
    id: Annotated[str, Field(max_length=64)]
    # The samples in one epoch. None if the task generates its samples and never repeats one.
    samples: Annotated[int, Field(gt=0, lt=2**50)] | None = None
    # The tokens in one epoch, without padding.
    tokens: Count | None = None
    # The number of documents that were truncated to fit a sample, and the tokens that they lost.
    cut_samples: Count = 0
    cut_tokens: Count = 0
    # The records of chat data that are not trained on, since no answer fits in a sample.
    left_out: Annotated[Count, IfAny] = 0
    files: Count = 0
    first_files: Annotated[tuple[Text, ...], Field(max_length=MAX_LISTED_FILES)] = ()
    # Whether the organiser gave data to evaluate on, in place of a cut from the training data.
    has_eval_data: bool = False
    # The hash of the text that is evaluated on.
    held_out: Annotated[str, Field(max_length=64)] = ""

    def describe(self) -> str:
        more = f" and {self.files - len(self.first_files):,} more" if self.files > len(self.first_files) else ""
        parts = [f"{self.files:,} file{'s' * (self.files != 1)} ({', '.join(self.first_files)}{more})"] * bool(
            self.files
        )
        if self.tokens is not None:
            parts.append(f"{self.tokens:,} tokens")
        if self.samples is not None:
            parts.append(f"{self.samples:,} samples an epoch")
        if self.cut_samples:
            parts.append(f"of which {self.cut_samples:,} are cut short and lose {self.cut_tokens:,} tokens")
        if self.left_out:
            parts.append(f"without {self.left_out:,} record{'s' * (self.left_out != 1)} with no answer that fits")
        return ", ".join(parts)


class PhaseStart(NamedTuple):
    """Where the learning rate's schedule began."""

    step: Count = 0
    samples: Count = 0
    tokens: Count = 0


class DataProgress(Record):
    """How much data the run has used. Commits, snapshots and checkpoints carry it, so any leader can continue."""

    dataset: Annotated[str, Field(max_length=64)] = ""
    # The samples of that data set that have been trained on.
    samples: Count = 0
    # The tokens trained on in the whole run, without padding.
    tokens: Count = 0
    # The indices that have been trained on or skipped, as ranges [start, stop).
    used: tuple[tuple[Count, Count], ...] = ()
    phase: Annotated[PhaseStart | None, IfAny] = None
