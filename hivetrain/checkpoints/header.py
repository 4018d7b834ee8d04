"""`checkpoint.json`: what a checkpoint holds, and the check that all of it is there."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints

from hivetrain.errors import CheckpointError
from hivetrain.hashing import hash_files
from hivetrain.protocol.commit import Head
from hivetrain.protocol.ledger import Account, Accounts
from hivetrain.protocol.verdicts import TrackRecord
from hivetrain.protocol.wire import IfAny, Name, digest

FORMAT_VERSION = 1
HEADER_FILE = "checkpoint.json"

# A header's names become paths, so none may lead out of the folder.
_SEGMENT = r"[\w-][\w.-]*"
FileName = Annotated[str, StringConstraints(pattern=rf"^{_SEGMENT}(/{_SEGMENT})*$")]


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were written."""


class FileDigest(BaseModel):
    model_config = ConfigDict(frozen=True)

    blake3: str
    size: int


class Progress(BaseModel):
    """Where a run stood when a checkpoint was taken."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run_id: str
    lineage: str = ""  # random, and the same in all checkpoints of one run, whatever other runs are called
    step: int = Field(ge=0)
    rollbacks: int = Field(default=0, ge=0)  # a history with more of them outranks any step
    commit_hash: str
    loss: float | None  # the mean since the previous checkpoint
    contributors: dict[str, Annotated[int, Field(ge=0, lt=2**60)]]  # each peer's samples in the whole run
    positions: dict[str, Annotated[int, Field(ge=0, lt=2**60)]] = {}  # the index of each peer's next sample
    records: Annotated[dict[str, TrackRecord], IfAny] = {}  # validators' track records of the peers
    names: Annotated[dict[str, Name], IfAny] = {}  # the contributors' display names

    @property
    def head(self) -> Head:
        return Head(step=self.step, hash=bytes.fromhex(self.commit_hash))

    @property
    def accounts(self) -> Accounts:
        return {
            peer: Account(samples, self.positions.get(peer, samples), self.records.get(peer), self.names.get(peer, ""))
            for peer, samples in self.contributors.items()
        }

    @property
    def checksum(self) -> str:
        return digest(self.model_dump_json().encode()).hex()


class Header(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: PositiveInt
    progress: Progress
    # lets the audit check `progress`, since the log cannot vouch for every name and position
    progress_checksum: Annotated[str, IfAny] = ""
    files: dict[FileName, FileDigest] = Field(min_length=1)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    header: Header

    @property
    def progress(self) -> Progress:
        return self.header.progress

    @property
    def file_names(self) -> list[str]:
        """Every file, with the header last: copied in this order, a checkpoint is never whole too early."""
        return [*self.header.files, HEADER_FILE]

    @property
    def size(self) -> int:
        return sum(digest.size for digest in self.header.files.values())


def digest_file(path: Path) -> FileDigest:
    return FileDigest(blake3=hash_files(path), size=path.stat().st_size)


def read_header(folder: Path) -> Header:
    """Raises DamagedCheckpointError if it is unreadable, and CheckpointError if its format is a newer one."""
    try:
        fields = json.loads((folder / HEADER_FILE).read_bytes())
        version = fields["format_version"]
        if version <= FORMAT_VERSION:
            return Header.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedCheckpointError(f"{folder} is damaged: {HEADER_FILE} is missing or unreadable") from None
    raise CheckpointError(
        f"{folder} has checkpoint format {version}, and this hivetrain reads up to {FORMAT_VERSION}: upgrade hivetrain"
    )


def open_checkpoint(folder: Path) -> Checkpoint:
    """Read the header and check every file against it."""
    header = read_header(folder)
    for name, expected in header.files.items():
        try:
            found = digest_file(folder / name)
        except OSError as error:
            raise DamagedCheckpointError(f"{folder} is damaged: cannot read {name} ({error.strerror})") from None
        if found != expected:
            raise DamagedCheckpointError(f"{folder} is damaged: {name} does not match its hash")
    return Checkpoint(folder, header)
