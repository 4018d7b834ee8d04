"""One Hugging Face Hub repository: one commit and one tag for a checkpoint, however often a push is tried."""

import logging
from http import HTTPStatus
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, ModelInfo, get_session, get_token, set_client_factory
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx, parse_ratelimit_headers, validate_repo_id

from hivetrain.checkpoints.card import METADATA_KEY, card_stamp, model_card
from hivetrain.checkpoints.header import Checkpoint, Progress
from hivetrain.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that may write there"


class HubError(CheckpointError):
    """A request to the Hub failed. Its message is free of the token."""

    def __init__(self, cause: Exception) -> None:
        response = _response_behind(cause)
        self.status = status = None if response is None else response.status_code
        self.denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        self.retry_after = 0.0 if response is None else _requested_delay(response)
        if self.denied:
            super().__init__(f"HTTP {status}: {_LOG_IN}")
        else:
            super().__init__(_one_safe_line(f"{type(cause).__name__}: {cause}"))


class HubRepo:
    place = "the Hub"

    def __init__(self, repo_id: str, silence_timeout: float = 60.0) -> None:
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise ConfigError(f"--hub_repo {repo_id!r} is not a repository's name: write it as OWNER/NAME") from None
        self.repo_id = repo_id
        # Those of the history that the run is in now, which its older checkpoints do not show.
        self.rollbacks = 0
        self._api = HfApi(library_name="hivetrain")
        self._exists = False
        self._tagged: dict[str, Any] | None = None
        _limit_silence(silence_timeout)

    @property
    def name(self) -> str:
        return self.repo_id

    def url_of(self, step: int) -> str:
        """The page of a checkpoint that has been pushed."""
        return f"{self._api.endpoint}/{self.repo_id}/tree/step-{step}"

    def check_access(self) -> None:
        """Create the repository if it is missing. A refusal is a ConfigError; an outage is only a warning."""
        if get_token() is None:
            raise ConfigError(f"--hub_repo {self.repo_id} needs a Hugging Face token: {_LOG_IN}")
        try:
            self._create()
            self._api.auth_check(self.repo_id, write=True)
        except Exception as cause:  # noqa: BLE001 - the client raises many kinds, and any of them may quote the token
            error = HubError(cause)
            if error.denied:
                raise ConfigError(f"the Hub refuses writes to {self.repo_id} with {error}") from None
            logger.warning("Cannot check write access to %s (%s); pushes will be tried anyway", self.repo_id, error)

    def holds(self, checkpoint: Checkpoint) -> bool:
        """False also if the Hub does not answer."""
        try:
            self._create()
            return _stamp_of(self._api.model_info(self.repo_id)) == card_stamp(checkpoint.progress)
        except Exception:  # noqa: BLE001 - as above
            return False

    def push(self, checkpoint: Checkpoint) -> bool:
        """Commit and tag `checkpoint`, unless an earlier try did. False if the Hub has a later one. Raises HubError."""
        try:
            self._create()
            head = self._api.model_info(self.repo_id)
            found, wanted = _stamp_of(head), card_stamp(checkpoint.progress)
            # A lost reply, or a kill, leaves a commit without its tag.
            if found is not None and found != self._tagged:
                self._tag(found, head.sha)
            if found is not None and self._is_later(found, checkpoint.progress):
                logger.warning(
                    "Step %d is not pushed, since the Hub has step %d of this run; to go on from there, use "
                    "--resume_from hf://%s with a new --output_dir",
                    *(checkpoint.progress.step, found["step"], self.repo_id),
                )
                return False
            if found != wanted:
                self._tag(wanted, self._commit(checkpoint, parent=head.sha))
        except Exception as cause:  # noqa: BLE001 - as above
            raise HubError(cause) from None
        return True

    def _is_later(self, stamp: dict[str, Any], own: Progress) -> bool:
        """As when another coordinator led the run further, and has gone."""
        if not own.lineage or stamp.get("lineage") != own.lineage or not isinstance(stamp.get("rollbacks"), int):
            return False
        return (stamp["rollbacks"], stamp["step"]) > (max(self.rollbacks, own.rollbacks), own.step)

    def _create(self) -> None:
        if not self._exists:
            # The reply has the owner's name, which the user may have left out.
            self.repo_id = self._api.create_repo(self.repo_id, exist_ok=True).repo_id
            self._exists = True

    def _commit(self, checkpoint: Checkpoint, parent: str | None) -> str:
        files = [CommitOperationAdd(name, checkpoint.folder / name) for name in checkpoint.file_names]
        # One by one: given several, the client starts a thread pool, which would hold up the process's exit.
        for file in files:
            self._api.preupload_lfs_files(self.repo_id, [file], free_memory=False)
        card = CommitOperationAdd("README.md", model_card(checkpoint.progress, checkpoint.file_names).encode())
        # With the parent named, a stalled try that lands late and this one cannot both succeed.
        return self._api.create_commit(
            self.repo_id, [*files, card], commit_message=f"Step {checkpoint.progress.step}", parent_commit=parent
        ).oid

    def _tag(self, stamp: dict[str, Any], revision: str | None) -> None:
        tag = f"step-{stamp['step']}"
        try:
            self._api.create_tag(self.repo_id, tag=tag, revision=revision)
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.CONFLICT:
                raise
            tagged = self._api.model_info(self.repo_id, revision=tag)
            if _stamp_of(tagged) != stamp:
                logger.warning("Moving the tag %s off %s, which is not in this run's history", tag, tagged.sha)
                self._api.delete_tag(self.repo_id, tag=tag)
                self._api.create_tag(self.repo_id, tag=tag, revision=revision)
        self._tagged = stamp


def _stamp_of(revision: ModelInfo) -> dict[str, Any] | None:
    stamp = revision.card_data.get(METADATA_KEY) if revision.card_data else None
    return stamp if isinstance(stamp, dict) and isinstance(stamp.get("step"), int) else None


class _SilenceLimit:
    """A request hook. A timeout on the client is not enough, since some calls pass `timeout=None`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __call__(self, request: httpx.Request) -> None:
        asked = httpx.Timeout(None).as_dict() | request.extensions.get("timeout", {})
        request.extensions["timeout"] = {kind: min(own or self._seconds, self._seconds) for kind, own in asked.items()}


def _limit_silence(seconds: float) -> None:
    """Make a stalled request fail. A slow transfer that keeps moving is left alone."""
    hooks = [hook for hook in get_session().event_hooks["request"] if not isinstance(hook, _SilenceLimit)]
    hooks.append(_SilenceLimit(seconds))
    set_client_factory(lambda: httpx.Client(event_hooks={"request": hooks}, follow_redirects=True, timeout=None))


def _response_behind(error: BaseException | None) -> httpx.Response | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return None if error is None else error.response


def _requested_delay(response: httpx.Response) -> float:
    limit = parse_ratelimit_headers(response.headers)
    if limit is not None and limit.remaining == 0:
        return limit.reset_in_seconds
    delay = response.headers.get("Retry-After", "")
    return float(delay) if delay.isdecimal() else 0.0


def _one_safe_line(text: str) -> str:
    if token := get_token():
        text = text.replace(token, "[token]")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]
