"""What a leader keeps on disk, beside the commit log, to resume its run."""

import json
import logging
import os
import shutil
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hivetrain.errors import CheckpointError
from hivetrain.protocol.commit import Entry, Update
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.wire import digest

logger = logging.getLogger(__name__)

FOLDER_VERSION = 1
UPDATE_BUDGET_BYTES = 1 << 30
_MAX_KEPT_UPDATES = 10_000
_FREE_BYTES_TO_LEAVE = 1 << 30


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log_path = path / "commits.log"
        self._updates = path / "updates"
        try:
            self._updates.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot make {path} ({error.strerror}); choose another folder") from None
        kept = [file for file in self._updates.glob("*.bin") if file.stem.isdigit()]
        self._kept = deque(sorted(kept, key=lambda file: int(file.stem)))

    def read_run(self) -> tuple[Manifest, int] | None:
        """The stored manifest, and the term in which it was last led."""
        path = self.path / "run.json"
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > FOLDER_VERSION:
                raise CheckpointError(f"{path} has format {stored['version']}, which is too new; upgrade hivetrain")
            return Manifest.model_validate(stored["manifest"]), int(stored["term"])
        except (OSError, ValueError, LookupError, TypeError):
            raise CheckpointError(f"{path} is damaged; restore it, or move it away") from None

    def write_run(self, manifest: Manifest, term: int) -> None:
        try:
            self._write_json("run.json", term=term, manifest=manifest.model_dump())
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path} ({error.strerror}); free some space") from None

    def read_members(self) -> list[Contact]:
        try:
            members = json.loads((self.path / "members.json").read_bytes())["members"]
            return [Contact.model_validate(member) for member in members]
        except (OSError, ValueError, LookupError, TypeError):
            # Only a shortcut: members also come back by themselves.
            return []

    def write_members(self, members: Sequence[Contact]) -> None:
        try:
            self._write_json("members.json", members=[member.model_dump() for member in members])
        except OSError as error:
            logger.warning("Cannot note the run's members in %s: %s", self.path, error.strerror)

    def _write_json(self, name: str, **fields: Any) -> None:
        draft = self.path / f".{name}.draft"
        with draft.open("w") as file:
            json.dump({"version": FOLDER_VERSION, **fields}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    def keep_update(self, update: Update) -> None:
        """Store the parts end to end. A torn file does no harm, since it is read back against the commit's hashes."""
        while self._kept and len(self._kept) >= min(_MAX_KEPT_UPDATES, max(1, UPDATE_BUDGET_BYTES // update.size)):
            self._kept.popleft().unlink(missing_ok=True)
        path = self._updates / f"{update.entry.commit.step}.bin"
        try:
            # The checkpoints and the log need the space more.
            if shutil.disk_usage(self._updates).free > _FREE_BYTES_TO_LEAVE + update.size:
                self._kept.append(path)
                with path.open("wb") as file:
                    file.writelines(update.payloads)
        except OSError as error:
            logger.debug("Cannot keep %s: %s", path, error)

    def read_update(self, entry: Entry, sizes: Sequence[int]) -> Update | None:
        try:
            with (self._updates / f"{entry.commit.step}.bin").open("rb") as file:
                payloads = tuple(np.fromfile(file, np.uint8, size).data for size in sizes)
        except OSError:
            return None
        whole = [digest(payload) for payload in payloads] == [part.hash for part in entry.commit.parts]
        return Update(entry, payloads) if whole else None
