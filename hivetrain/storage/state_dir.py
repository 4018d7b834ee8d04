"""What a coordinator keeps on disk, beside the commit log, to resume its run."""

import json
import logging
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hivetrain.durable import cure_for, replace_bytes, replace_text, writing_to
from hivetrain.errors import CheckpointError, ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Entry, Term, Update
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.ranges import Ranges, Spans
from hivetrain.protocol.run import Run
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import digest

logger = logging.getLogger(__name__)

FOLDER_VERSION = 1
_ACCESS_LIST_MAGIC = b"hivetrain register 1\n"
UPDATE_BUDGET_BYTES = 10**9
_MAX_KEPT_UPDATES = 10_000
_FREE_BYTES_TO_LEAVE = 1 << 30


class StateDir:
    def __init__(self, path: Path, update_budget: int = UPDATE_BUDGET_BYTES, create: bool = True) -> None:
        self.path = path
        self.peer_cache_path = path / "members.json"
        self._update_budget = update_budget
        self.log_path = path / "commits.log"
        self._access_list_path = path / "register.bin"
        self._skipped_path = path / "skipped.json"
        self._updates = path / "updates"
        try:
            if create:
                self._updates.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot make {path} ({error.strerror}); {cure_for(error)}") from None
        kept = [file for file in self._updates.glob("*.bin") if file.stem.isdigit()]
        self._kept = deque(sorted(kept, key=lambda file: int(file.stem)))
        # Earlier manifests that named other leaders or validators. An audit needs them to check older commits.
        self.earlier_runs: list[Run] = []
        self._stored = self._read()

    def read_run(self) -> Run | None:
        """The stored run, without anyone's address."""
        return self._stored[0] if self._stored else None

    def read_term(self) -> Term:
        """Return the last term that this peer led."""
        return self._stored[1] if self._stored else Term()

    def write_manifest(self, signed: Signed) -> None:
        if self._stored is None or self._stored[0].signed != signed:
            run = Run.open(signed, ())
            if self._stored is not None and _roles(self._stored[0]) not in map(_roles, [run, *self.earlier_runs]):
                self.earlier_runs.append(self._stored[0])
            self._write(run, self.read_term())

    def write_term(self, term: Term) -> None:
        assert self._stored is not None
        self._write(self._stored[0], term)

    def _read(self) -> tuple[Run, Term] | None:
        path = self.path / "run.json"
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > FOLDER_VERSION:
                raise CheckpointError(f"{path} has format {stored['version']}, which is too new; upgrade hivetrain")
            key = bytes.fromhex(stored["founder_key"])
            run, *self.earlier_runs = (_run_of(each, key) for each in [stored, *stored.get("earlier", ())])
            return run, Term.model_validate(stored["term"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ProtocolError):
            raise CheckpointError(f"{path} is damaged; restore it, or move it away") from None

    def _write(self, run: Run, term: Term) -> None:
        fields = {"version": FOLDER_VERSION, "term": term.model_dump(), **_fields_of(run)}
        fields |= {"founder_key": run.signed.key.hex(), "earlier": [_fields_of(each) for each in self.earlier_runs]}
        try:
            replace_text(self.path / "run.json", json.dumps(fields))
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path} ({error.strerror}); free some space") from None
        self._stored = run, term

    def skip_samples(self, data: DataProgress | None, rollbacks_before: int, rollbacks: int) -> None:
        """Record the samples used so far, so that the run skips them after a rollback. Call it before the rollback."""
        if data is not None:
            used = Ranges(data.used) | Ranges(self.read_skipped(rollbacks_before))
            fields = {"version": FOLDER_VERSION, "rollbacks": rollbacks, "used": used.spans}
            with writing_to(self.path):
                replace_text(self._skipped_path, json.dumps(fields))

    def read_skipped(self, rollbacks: int) -> Spans:
        """The samples to skip in the history that has that many rollbacks."""
        try:
            stored = json.loads(self._skipped_path.read_bytes())
            return DataProgress(used=stored["used"]).used if stored["rollbacks"] == rollbacks else ()
        except FileNotFoundError:
            return ()
        except (OSError, ValueError, LookupError, TypeError):
            raise CheckpointError(f"{self._skipped_path} is damaged; restore it, or move it away") from None

    def read_access_list(self) -> AccessEntries:
        """Read the access list. A damaged one is an error, since going on without it would lift every ban."""
        path = self._access_list_path
        try:
            content = path.read_bytes()
            body, checksum = content[len(_ACCESS_LIST_MAGIC) : -32], content[-32:]
            if content.startswith(_ACCESS_LIST_MAGIC) and digest(body) == checksum:
                return AccessEntries.from_bytes(body)
        except FileNotFoundError:
            return AccessEntries()
        except (OSError, ProtocolError):
            pass
        raise CheckpointError(
            f"{path} is damaged, or of a newer hivetrain; restore it, or move it away to forget invitations and bans"
        )

    def write_access_list(self, entries: AccessEntries) -> None:
        try:
            replace_bytes(self._access_list_path, _ACCESS_LIST_MAGIC + (body := entries.to_bytes()) + digest(body))
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path} ({error.strerror}); free some space") from None

    def has_update(self, step: int) -> bool:
        return self.update_path(step).exists()

    def update_path(self, step: int) -> Path:
        return self._updates / f"{step}.bin"

    def keep_update(self, update: Update) -> None:
        """Store the parts end to end. It is not flushed, since it is read back against the commit's hashes."""
        while self._kept and int(self._kept[-1].stem) >= update.entry.commit.step:
            # That stored update is from an abandoned branch.
            self._kept.pop().unlink(missing_ok=True)
        while self._kept and len(self._kept) >= min(_MAX_KEPT_UPDATES, max(1, self._update_budget // update.size)):
            self._kept.popleft().unlink(missing_ok=True)
        path = self.update_path(update.entry.commit.step)
        try:
            # Leave free space for the checkpoints and the log, which matter more.
            if shutil.disk_usage(self._updates).free > _FREE_BYTES_TO_LEAVE + update.size:
                with (draft := self._updates / ".partial").open("wb") as file:
                    file.writelines(update.payloads)
                self._kept.append(draft.replace(path))
        except OSError as error:
            logger.debug("Cannot keep %s: %s", path, error)

    def drop_updates(self, is_foreign: Callable[[int], bool]) -> None:
        for path in [path for path in self._kept if is_foreign(int(path.stem))]:
            self._kept.remove(path)
            path.unlink(missing_ok=True)

    def read_update(self, entry: Entry, sizes: Sequence[int]) -> Update | None:
        try:
            with self.update_path(entry.commit.step).open("rb") as file:
                payloads = tuple(np.fromfile(file, np.uint8, size).data for size in sizes)
        except OSError:
            return None
        whole = [digest(payload) for payload in payloads] == [part.hash for part in entry.commit.parts]
        return Update(entry, payloads) if whole else None


def _fields_of(run: Run) -> dict[str, str]:
    return {"manifest": run.signed.body.decode(), "signature": run.signed.signature.hex()}


def _run_of(fields: dict[str, str], key: bytes) -> Run:
    return Run.open(Signed(body=fields["manifest"].encode(), signature=bytes.fromhex(fields["signature"]), key=key), ())


def _roles(run: Run) -> tuple[object, ...]:
    settings = run.manifest.settings
    return settings.standbys, settings.validators, settings.admission, settings.allowed_peers
