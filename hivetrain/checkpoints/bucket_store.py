"""Checkpoints in a bucket: `checkpoints/LINEAGE/step-N-HASH/`, beside an index of the whole ones, newest first."""

import json
import logging
import re
import shutil
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from hivetrain.checkpoints.header import (
    HEADER_FILE,
    Checkpoint,
    DamagedCheckpointError,
    FileDigest,
    Progress,
    digest_file,
    read_header,
)
from hivetrain.config.base import quote
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.transport.object_store.bucket import Bucket, BucketError, MissingObjectError, RefusedByBucketError

logger = logging.getLogger(__name__)

INDEX_VERSION = 1
INDEX_FILE = "index.json"

_ROOT = "checkpoints"
_NAME = r"step-[0-9]+-[0-9a-f]{8}"
_MAX_HEADER_BYTES = 64 << 20
_BLOCK = 16 << 20


class _Index(BaseModel):
    version: int = INDEX_VERSION
    # The rollback count and step of the newest checkpoint.
    rollbacks: int = 0
    step: int = 0
    kept: list[Annotated[str, Field(pattern=f"^{_NAME}$")]] = []


def _read_index(bucket: Bucket, folder: str) -> _Index | None:
    try:
        fields = json.loads(bucket.read(f"{folder}{INDEX_FILE}", 0, _MAX_HEADER_BYTES))
        if fields["version"] > INDEX_VERSION:
            raise CheckpointError(f"{bucket.location}/{folder}{INDEX_FILE} has a newer format; upgrade hivetrain")
        return _Index.model_validate(fields)
    except MissingObjectError:
        return None
    except (ValueError, LookupError, TypeError):
        # The index is damaged, so rebuild it from the checkpoints whose headers are there.
        names = bucket.names(folder.rstrip("/"))
        whole = [name.partition("/")[0] for name in names if re.fullmatch(f"{_NAME}/{HEADER_FILE}", name)]
        return _Index(kept=sorted(whole, key=lambda name: -_step_of(name)))


def _name_of(progress: Progress) -> str:
    return f"step-{progress.step}-{progress.commit_hash[:8]}"


def _step_of(name: str) -> int:
    return int(name.split("-")[1])


class BucketStore:
    """Where an `Uploader` puts checkpoints. It keeps the last `keep`."""

    place = "the bucket"

    def __init__(self, location: str, keep: int, lineage: str) -> None:
        self.name = location
        # The run's current rollback count, which may be higher than its older checkpoints show.
        self.rollbacks = 0
        self._bucket = Bucket(location)
        self._keep = keep
        # Use the run's lineage, so that a checkpoint that it began from is not written into the old run's folder.
        self._folder = f"{_ROOT}/{lineage}/"

    def way_to_push(self, checkpoint: Checkpoint) -> str:
        return "run the same command again to copy it"

    def holds(self, checkpoint: Checkpoint) -> bool:
        try:
            return _name_of(checkpoint.progress) in (_read_index(self._bucket, self._folder) or _Index()).kept
        except (BucketError, CheckpointError):
            return False

    def push(self, checkpoint: Checkpoint) -> bool:
        """Upload the checkpoint, or return False if the bucket has a later one. Raises CheckpointError."""
        try:
            return self._push(checkpoint)
        except BucketError as error:
            raise CheckpointError(str(error)) from None

    def _push(self, checkpoint: Checkpoint) -> bool:
        bucket, folder, step = self._bucket, self._folder, checkpoint.progress.step
        name, rollbacks = _name_of(checkpoint.progress), max(self.rollbacks, checkpoint.progress.rollbacks)
        index = _read_index(bucket, folder) or _Index()
        if name not in index.kept and (index.rollbacks, index.step) <= (rollbacks, step):
            for file in checkpoint.file_names:
                bucket.upload(f"{folder}{name}/{file}", checkpoint.folder / file)
            # Another coordinator may have taken over meanwhile.
            index = _read_index(bucket, folder) or _Index()
        if (index.rollbacks, index.step) > (rollbacks, step):
            logger.warning("Step %d is not pushed, since the bucket has step %d of this run", step, index.step)
            return False
        # Any other checkpoint at this step or later is from an abandoned branch.
        kept = [name, *(other for other in index.kept if _step_of(other) < step)][: self._keep]
        text = _Index(rollbacks=rollbacks, step=step, kept=kept).model_dump_json()
        bucket.write(f"{folder}{INDEX_FILE}", [text.encode()])

        def is_spent(other: str) -> bool:
            """Whether to delete a checkpoint. A later one that is not in the index may be another coordinator's
            upload.
            """
            return (
                bool(re.fullmatch(_NAME, other))
                and other not in kept
                and (other in index.kept or _step_of(other) < step)
            )

        files = bucket.names(folder.rstrip("/"))
        bucket.delete(folder.rstrip("/"), [file for file in files if is_spent(file.partition("/")[0])])
        return True


def download_checkpoint(location: str, scratch: Path) -> Checkpoint:
    """The newest whole checkpoint at `location`: a bucket, one run's folder in it, or one checkpoint's."""
    bucket, damage = Bucket(location), None
    try:
        for folder in _candidates(bucket):
            try:
                return _download(bucket, folder, scratch)
            except DamagedCheckpointError as error:
                logger.warning("%s", damage := f"{location}/{folder} is damaged: {error}")
    except RefusedByBucketError as error:
        raise ConfigError(
            f"cannot read --resume_from {quote(location)} ({error}); "
            "check its name, AWS_ENDPOINT_URL and your AWS credentials"
        ) from None
    except BucketError as error:
        raise CheckpointError(
            f"cannot download {quote(location)} ({error}): "
            "run the same command later, and it goes on from where it stopped"
        ) from None
    except OSError as error:
        raise CheckpointError(
            f"cannot write in {scratch} ({error.strerror}): check the disk's space and permissions"
        ) from None
    if damage is not None:
        raise CheckpointError(f"every checkpoint in {quote(location)} is damaged; resume from another copy")
    raise ConfigError(f"--resume_from {quote(location)} holds no checkpoint; give the coordinator's --bucket")


def _candidates(bucket: Bucket) -> list[str]:
    if re.search(f"/{_NAME}$", bucket.location):
        return [""]
    if (index := _read_index(bucket, "")) is not None:
        return [f"{name}/" for name in index.kept]
    runs = [name.removesuffix(INDEX_FILE) for name in bucket.names(_ROOT) if re.fullmatch(rf"\w+/{INDEX_FILE}", name)]
    if len(runs) > 1:
        choices = ", ".join(f"{bucket.location}/{_ROOT}/{run[:-1]}" for run in sorted(runs)[:8])
        raise ConfigError(f"--resume_from {quote(bucket.location)} holds {len(runs)} runs; name one, as in {choices}")
    if runs and (index := _read_index(bucket, f"{_ROOT}/{runs[0]}")) is not None:
        return [f"{_ROOT}/{runs[0]}{name}/" for name in index.kept]
    try:
        return [""] if bucket.read(HEADER_FILE, 0, 1) else []
    except MissingObjectError as error:
        if "bucket" in str(error):
            raise
        return []


def _download(bucket: Bucket, source: str, scratch: Path) -> Checkpoint:
    try:
        text = bucket.read(f"{source}{HEADER_FILE}", 0, _MAX_HEADER_BYTES)
    except MissingObjectError:
        raise DamagedCheckpointError(f"{HEADER_FILE} is missing") from None
    folder = scratch / "bucket"
    if not ((folder / HEADER_FILE).is_file() and (folder / HEADER_FILE).read_bytes() == text):
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / HEADER_FILE).write_bytes(text)
    try:
        checkpoint = Checkpoint(folder, read_header(folder))
    except DamagedCheckpointError:
        raise DamagedCheckpointError(f"{HEADER_FILE} is unreadable") from None
    step, megabytes = checkpoint.progress.step, checkpoint.size / 1e6
    logger.info("Downloading step %d from %s: %.1f MB", step, bucket.location, megabytes)
    for name, expected in checkpoint.header.files.items():
        try:
            _download_file(bucket, f"{source}{name}", folder / name, expected)
        except (MissingObjectError, DamagedCheckpointError) as error:
            raise DamagedCheckpointError(f"{name}: {error}") from None
    return checkpoint


def _download_file(bucket: Bucket, name: str, path: Path, expected: FileDigest) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Bytes from an earlier process may have been corrupted locally, so a resumed file gets a second try.
    for _ in range(2 if path.exists() else 1):
        with path.open("ab") as file:
            while (left := expected.size - file.tell()) > 0 and file.write(
                bucket.read(name, file.tell(), min(left, _BLOCK))
            ):
                file.flush()
        if digest_file(path) == expected:
            return
        path.unlink()
    raise DamagedCheckpointError("it does not match its hash")
