"""Downloads a checkpoint from one commit of a Hub repository, and goes on from wherever an earlier try ended.

`hf_hub_download` is no use here: it begins each file anew in each process, and takes as many bytes as it is sent.
It retries without `tenacity`, whose limits count from the first try and would end a download that is still advancing.
"""

import functools
import json
import logging
import re
import shutil
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, get_session, get_token, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, validate_repo_id
from tqdm import tqdm

from hivetrain.checkpoints.header import (
    HEADER_FILE,
    Checkpoint,
    DamagedCheckpointError,
    FileDigest,
    Header,
    digest_file,
    read_header,
)
from hivetrain.checkpoints.hub_errors import HubError
from hivetrain.config.base import quote
from hivetrain.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHA = re.compile(r"[0-9a-f]{40,64}")
_MAX_HEADER_BYTES = 64 << 20
_SILENCE_SECONDS = 30.0
# The pauses between consecutive tries that bring no new bytes.
_RETRY_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0)
_LONGEST_REQUESTED_DELAY = 600.0
_SECONDS_BETWEEN_LINES = 5.0


class HubDownload:
    def __init__(self, repo_id: str, tag: str | None) -> None:
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise ConfigError(f"--resume_from {quote(repo_id)} is no folder, nor a repository's OWNER/NAME") from None
        self._repo_id, self._tag = repo_id, tag
        self._name = f"{repo_id}@{tag}" if tag else repo_id
        self._commit = ""
        self._progress = _Progress(self._name, {}, 0)

    def into(self, scratch: Path) -> Checkpoint:
        """Download into a folder of `scratch`, and check every file. Raises ConfigError or CheckpointError."""
        self._commit = self._persist(self._find_commit)
        folder = scratch / f"hub-{self._commit}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for other in scratch.glob("hub-*"):
                if other != folder and _SHA.fullmatch(other.name.removeprefix("hub-")):
                    shutil.rmtree(other)
            checkpoint = Checkpoint(folder, self._fetch_header(folder))
            self._begin(checkpoint)
            for name, expected in checkpoint.header.files.items():
                self._fetch_checked(name, folder / name, expected)
        except OSError as error:
            raise CheckpointError(
                f"cannot write in {folder} ({error.strerror}): check the disk's space and permissions"
            ) from None
        return checkpoint

    def _find_commit(self) -> str:
        api = HfApi(library_name="hivetrain")
        try:
            sha = api.model_info(self._repo_id, revision=self._tag, timeout=_SILENCE_SECONDS).sha
        except (json.JSONDecodeError, UnicodeError, TypeError, KeyError):
            sha = None  # such as the login page of a hotel's network
        if not isinstance(sha, str) or not _SHA.fullmatch(sha):
            raise CheckpointError(f"the Hub named no commit for {self._name}: check HF_ENDPOINT, and any proxy")
        return sha

    def _fetch_header(self, folder: Path) -> Header:
        (folder / HEADER_FILE).unlink(missing_ok=True)
        self._persist(functools.partial(self._append, HEADER_FILE, folder / HEADER_FILE, _MAX_HEADER_BYTES))
        try:
            return read_header(folder)
        except DamagedCheckpointError:
            raise self._damaged(f"{HEADER_FILE} is unreadable") from None
        except CheckpointError as too_new:
            raise CheckpointError(str(too_new).replace(str(folder), self._name)) from None

    def _begin(self, checkpoint: Checkpoint) -> None:
        folder, files = checkpoint.folder, checkpoint.header.files
        if any(not 0 <= each.size < 2**63 for each in files.values()):
            raise self._damaged(f"{HEADER_FILE} states an impossible size")
        held = {name: min(_size_of(folder / name), each.size) for name, each in files.items()}
        needed, free = checkpoint.size - sum(held.values()), shutil.disk_usage(folder).free
        if needed > free:
            raise CheckpointError(
                f"{self._name} needs {needed / 1e9:.1f} GB more and {folder.parent} has {free / 1e9:.1f} GB free: "
                "make room, and run the same command again"
            )
        logger.info("Downloading step %d from %s: %.1f MB to go", checkpoint.progress.step, self._name, needed / 1e6)
        self._progress = _Progress(self._name, held, checkpoint.size)

    def _fetch_checked(self, name: str, path: Path, expected: FileDigest) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A power cut may have corrupted the bytes from an earlier process, so a resumed file gets a second try.
        for _ in range(2 if path.exists() else 1):
            self._persist(functools.partial(self._append, name, path, expected.size))
            if digest_file(path) == expected:
                return
            path.unlink()
        raise self._damaged(f"{name} does not match its hash")

    def _append(self, name: str, path: Path, limit: int) -> None:
        """Add the bytes that `path` lacks, and stop once it has more than `limit`."""
        with path.open("ab") as file:
            if file.tell() >= limit:
                return
            headers = {**build_hf_headers(library_name="hivetrain"), "Accept-Encoding": "identity"}
            if file.tell():
                headers["Range"] = f"bytes={file.tell()}-"
            url = hf_hub_url(self._repo_id, name, revision=self._commit, endpoint=HfApi().endpoint)
            with get_session().stream("GET", url, headers=headers, timeout=_SILENCE_SECONDS) as response:
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return
                try:
                    hf_raise_for_status(response)
                except RemoteEntryNotFoundError:
                    raise self._missing(name) from None
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    file.truncate(file.seek(0))
                for chunk in response.iter_bytes():
                    file.write(chunk[: limit + 1 - file.tell()])
                    file.flush()
                    self._progress.reached(name, file.tell())
                    if file.tell() > limit:
                        return

    def _persist(self, request: Callable[[], T]) -> T:
        """Try again after an outage, for as long as the tries bring new bytes."""
        pauses = iter(_RETRY_SECONDS)
        while True:
            done = self._progress.done
            try:
                return request()
            except OfflineModeIsEnabled:
                raise ConfigError(
                    f"{self._name} is no folder, and the Hub is switched off: unset HF_HUB_OFFLINE"
                ) from None
            except httpx.HTTPError as cause:
                error = HubError(cause)
                if error.status is not None and error.status < 500 and error.status not in (408, 429):
                    raise self._refusal(cause, error.status) from None
            # Show only the status, since the full message would quote a large file's signed URL.
            why = str(error) if error.status is None else f"HTTP {error.status}"
            if self._progress.done > done:
                pauses = iter(_RETRY_SECONDS)
            pause = next(pauses, None)
            if pause is None or error.retry_after > _LONGEST_REQUESTED_DELAY:
                raise CheckpointError(
                    f"cannot download {self._name} from the Hub ({why}): "
                    "run the same command later, and it goes on from where it stopped"
                )
            pause = max(pause, error.retry_after)
            logger.warning("Cannot download %s (%s); trying again in %.0f s", self._name, why, pause)
            time.sleep(pause)

    def _refusal(self, cause: Exception, status: int | None) -> ConfigError | CheckpointError:
        repo = self._repo_id
        if isinstance(cause, RevisionNotFoundError):
            return ConfigError(
                f"{repo} has no tag {quote(self._tag)}: give one of its step-N tags, or none for the newest checkpoint"
            )
        if isinstance(cause, GatedRepoError):
            return ConfigError(f"{repo} is gated: ask for access on its page, then run `hf auth login`")
        # Without a token, the Hub gives the same answer for a private repository as for a missing one.
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND) and get_token() is None:
            return ConfigError(
                f"{repo} is no folder, nor a public repository on the Hub: "
                "check the name, and if it is private run `hf auth login` or set HF_TOKEN"
            )
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return ConfigError(
                f"the Hub refuses to let this machine read {repo} (HTTP {status}): "
                "run `hf auth login`, or set HF_TOKEN, with a token that may read there"
            )
        if status == HTTPStatus.NOT_FOUND:
            return ConfigError(f"{repo} is no folder, nor a repository that your token can see: check the name")
        return CheckpointError(f"the Hub refuses to send {self._name} (HTTP {status}): check its page there")

    def _missing(self, name: str) -> ConfigError | CheckpointError:
        if name != HEADER_FILE:
            return self._damaged(f"{name} is missing")
        return ConfigError(
            f"{self._name} is not a hivetrain checkpoint (it has no {HEADER_FILE}); "
            "to start a new run from its weights, give it as --model"
        )

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self._name} is damaged on the Hub: {how}; resume from another of its step-N tags")


class _Progress:
    """Counts the furthest byte of each file, so that fetching the same bytes again is no progress."""

    def __init__(self, what: str, held: dict[str, int], total: int) -> None:
        self._what, self._held, self._total = what, held, total
        self.done = self._done_at_start = sum(held.values())
        self._started = self._last_line = time.monotonic()

    def reached(self, name: str, size: int) -> None:
        if size <= self._held.get(name, 0):
            return
        self.done += size - self._held.get(name, 0)
        self._held[name] = size
        now = time.monotonic()
        if now - self._last_line >= _SECONDS_BETWEEN_LINES and self.done < self._total:
            self._last_line = now
            left = tqdm.format_interval(
                (now - self._started) * (self._total - self.done) / (self.done - self._done_at_start)
            )
            logger.info(
                "Downloading %s: %.1f of %.1f MB, %s left", self._what, self.done / 1e6, self._total / 1e6, left
            )


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
