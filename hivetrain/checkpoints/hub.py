"""One Hugging Face Hub repository: one commit and one tag for a checkpoint, however often a push is tried."""

import logging
import shlex
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from hivetrain.checkpoints.card import METADATA_KEY, card_stamp, model_card
from hivetrain.checkpoints.header import Checkpoint, Progress
from hivetrain.checkpoints.hub_errors import LOG_IN, HubError, limit_silence
from hivetrain.checkpoints.hub_pruning import checkpoint_files, prune
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
# transformers would load these in place of newer weights that have other names.
_SHADOWING_FILES = {"adapter_config.json", "adapter_model.safetensors", "model.safetensors.index.json"}


class HubRepo:
    """A Hub repository to which checkpoints are pushed.

    With `keep`, each push deletes all but that many of the run's checkpoints, and calls `on_deleted` with the address
    of each one's page.
    """

    place = "the Hub"

    def __init__(
        self,
        repo_id: str,
        silence_timeout: float = 60.0,
        public: bool = False,
        keep: int | None = None,
        on_deleted: Callable[[str], None] = lambda url: None,
    ) -> None:
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise ConfigError(f"--hub_repo {repo_id!r} is not a repository's name: write it as OWNER/NAME") from None
        self.repo_id, self._public, self._keep, self._on_deleted = repo_id, public, keep, on_deleted
        # The run's current rollback count, which may be higher than its older checkpoints show.
        self.rollbacks = 0
        self._own_lineage: str | None = None
        # The run's own lineage, and those of the runs that it continues.
        self._lineages: set[str] = set()
        self._api = HfApi(library_name="hivetrain")
        self._exists = False
        self._tagged: dict[str, Any] | None = None
        self._untagged: set[str] = set()
        self._not_prunable: set[str] = set()
        limit_silence(silence_timeout)

    @property
    def name(self) -> str:
        return self.repo_id

    def url_of(self, step: int) -> str:
        """The page of a checkpoint that has been pushed."""
        return self._url_of_tag(f"step-{step}")

    def _url_of_tag(self, tag: str) -> str:
        return f"{self._api.endpoint}/{self.repo_id}/tree/{tag}"

    def check_access(self) -> None:
        """Create the repository if it is missing. A refusal is a ConfigError; an outage is only a warning."""
        if get_token() is None:
            raise ConfigError(f"--hub_repo {self.repo_id} needs a Hugging Face token: {LOG_IN}")
        try:
            self._create()
            self._api.auth_check(self.repo_id, write=True)
            is_private = self._api.model_info(self.repo_id).private
        except Exception as cause:  # noqa: BLE001 - the client raises many kinds, and any of them may quote the token
            error = HubError(cause)
            if error.denied:
                raise ConfigError(f"the Hub refuses writes to {self.repo_id} with {error}") from None
            logger.warning("Cannot check write access to %s (%s); pushes will be tried anyway", self.repo_id, error)
        else:
            level = logging.INFO if bool(is_private) != self._public else logging.WARNING
            logger.log(level, "Checkpoints go to %s, which is %s", self.repo_id, "private" if is_private else "public")

    def require_own(self, lineage: str, earlier: Iterable[str | None] = ()) -> None:
        """Raise ConfigError if the repository holds another run's model. If the Hub is down, each push checks again."""
        self._own_lineage = lineage
        self._lineages.update(filter(None, (lineage, *earlier)))
        try:
            head = self._api.model_info(self.repo_id)
        except Exception:  # noqa: BLE001 - as above
            return
        self._require_own(head)

    def _require_own(self, head: ModelInfo) -> None:
        has_weights = any(file.rfilename.endswith(_WEIGHTS_SUFFIXES) for file in head.siblings or ())
        if has_weights and (_stamp_of(head) or {}).get("lineage") not in self._lineages:
            raise ConfigError(
                f"{self.repo_id} holds another run's model; name a new --hub_repo or, to go on from that model, "
                f"pass --resume_from hf://{self.repo_id} with a new --output_dir"
            )

    def way_to_push(self, checkpoint: Checkpoint) -> str:
        words = ["hivetrain", "push", str(checkpoint.folder), "--hub_repo", self.repo_id]
        earlier = sorted(self._lineages - {checkpoint.progress.lineage})[:1]
        words += ["--hub_public"] * self._public + [f"--continues={lineage}" for lineage in earlier]
        return f"push it later with: {shlex.join(words)}"

    def holds(self, checkpoint: Checkpoint) -> bool:
        """Whether the repository's newest commit is this checkpoint. False if the Hub does not answer."""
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
            self._lineages.add(checkpoint.progress.lineage)
            self._require_own(head)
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
                self._tag(wanted, self._commit(checkpoint, head))
        except Exception as cause:  # noqa: BLE001 - as above
            raise HubError(cause) from None
        # The first push may be another run's checkpoint that this one began from, so prune by this run's lineage.
        self._prune(self._own_lineage or checkpoint.progress.lineage)
        return True

    def _prune(self, lineage: str) -> None:
        try:
            if self._keep is not None:
                for tag in prune(self._api, self.repo_id, lineage, self._keep, self._untagged, self._not_prunable):
                    self._on_deleted(self._url_of_tag(tag))
            self._untagged.clear()
        except Exception as cause:  # noqa: BLE001 - as above
            logger.warning(
                "Cannot delete old checkpoints from %s (%s); the next push tries", self.name, HubError(cause)
            )

    def _is_later(self, stamp: dict[str, Any], own: Progress) -> bool:
        """Whether the Hub's checkpoint is later in this run, as when another coordinator led it further."""
        if not own.lineage or stamp.get("lineage") != own.lineage or not isinstance(stamp.get("rollbacks"), int):
            return False
        return (stamp["rollbacks"], stamp["step"]) > (max(self.rollbacks, own.rollbacks), own.step)

    def _create(self) -> None:
        if not self._exists:
            # The reply has the owner's name, which the user may have left out.
            self.repo_id = self._api.create_repo(self.repo_id, private=not self._public, exist_ok=True).repo_id
            self._exists = True

    def _commit(self, checkpoint: Checkpoint, head: ModelInfo) -> str:
        files = [CommitOperationAdd(name, checkpoint.folder / name) for name in checkpoint.file_names]
        # One by one: given several, the client starts a thread pool, which would hold up the process's exit.
        for file in files:
            self._api.preupload_lfs_files(self.repo_id, [file], free_memory=False)
        text = model_card(checkpoint.progress, checkpoint.file_names, is_prunable=self._keep is not None)
        stale = {file.rfilename for file in head.siblings or ()}.difference(checkpoint.file_names)
        if stale := stale - {"README.md", ".gitattributes"}:
            stale &= checkpoint_files(self.repo_id, str(head.sha)) | _SHADOWING_FILES
        changes: list[CommitOperation] = [*files, CommitOperationAdd("README.md", text.encode())]
        changes += map(CommitOperationDelete, sorted(stale))
        # Name the parent, so that this try and a stalled one that lands late cannot both succeed.
        return self._api.create_commit(
            self.repo_id, changes, commit_message=f"Step {checkpoint.progress.step}", parent_commit=head.sha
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
                self._untagged.add(str(tagged.sha))
                self._api.delete_tag(self.repo_id, tag=tag)
                self._api.create_tag(self.repo_id, tag=tag, revision=revision)
        self._tagged = stamp


def _stamp_of(revision: ModelInfo) -> dict[str, Any] | None:
    stamp = revision.card_data.get(METADATA_KEY) if revision.card_data else None
    return stamp if isinstance(stamp, dict) and isinstance(stamp.get("step"), int) else None
