"""`--resume_from`: finds the checkpoint that a folder, a bucket or a Hub repository's name stands for."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from hivetrain.checkpoints.header import HEADER_FILE, Checkpoint, DamagedCheckpointError, open_checkpoint
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.config.base import quote
from hivetrain.config.bucket import is_web, read_location
from hivetrain.errors import CheckpointError, ConfigError

_REPO = r"(?!datasets/|spaces/)(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_NAME = re.compile(rf"(?P<scheme>hf://(?:models/)?)?{_REPO}(?:[@:](?P<tag>[!-~]+))?/?", re.ASCII)
_PAGE = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/{_REPO}(?:/(?:tree|commit)/(?P<tag>[\w.%+-]+))?/?(?:[?#].*)?",
    re.ASCII,
)
_FORMS = (
    "give a checkpoint's or a run's folder, a bucket, or a Hub repository as hf://OWNER/NAME or hf://OWNER/NAME@TAG"
)
_BUCKET_INDEXES = ("checkpoints/*/index.json", "index.json")


def fetch_checkpoint(source: str, scratch: Path) -> Checkpoint:
    """The checkpoint that `source` names, or its newest whole one. Raises ConfigError or CheckpointError.

    A local one stays where it is. Any other is downloaded into a folder in `scratch`, and a later call with the
    same `scratch` goes on from the bytes that are there.
    """
    source = source.strip().strip("'\"")
    if not source:
        raise ConfigError(f"--resume_from is empty (an unset shell variable?); {_FORMS}")
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        try:
            if any(any(path.glob(pattern)) for pattern in _BUCKET_INDEXES):
                return _from_bucket(source, scratch)
            return _open_local(path)
        except OSError as error:
            raise ConfigError(
                f"cannot read --resume_from {quote(path)} ({error.strerror}); check its permissions"
            ) from None
    if "://" in source and not (is_web(source.lower()) or source.lower().startswith("hf://")):
        return _from_bucket(source, scratch)
    # Imported late: a folder needs no Hub client.
    from hivetrain.checkpoints.download import HubDownload

    return HubDownload(*_repo_and_tag(source)).into(scratch)


def _from_bucket(source: str, scratch: Path) -> Checkpoint:
    # Imported late, like the Hub's client.
    from hivetrain.checkpoints.bucket_store import download_checkpoint

    try:
        location = read_location(source)
    except ValueError as error:
        raise ConfigError(f"--resume_from: {error}") from None
    return download_checkpoint(location, scratch)


def _repo_and_tag(source: str) -> tuple[str, str | None]:
    if page := _PAGE.fullmatch(source):
        return page["repo"], page["tag"] and unquote(page["tag"])
    name = _NAME.fullmatch(source)
    # A typo such as `run/chekpoints` must not fetch a stranger's repository of that name.
    if name and (name["scheme"] or name["tag"] or not os.path.isdir(source.partition("/")[0])):
        return name["repo"], name["tag"]
    if "://" in source:
        # Not quoted, since a URL may hold a token.
        raise ConfigError(f"--resume_from is a URL, but not that of a model on the Hugging Face Hub; {_FORMS}")
    raise ConfigError(f"--resume_from {quote(source)}: there is no such folder; {_FORMS}")


def _open_local(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise ConfigError(f"--resume_from {quote(path)} is a file; give the folder that holds {HEADER_FILE}")
    names = set(os.listdir(path))
    for folder in (path / "checkpoints", path):
        if any(folder.glob("step-[0-9]*")):
            if newest := CheckpointStore(folder, keep=1).newest():
                return newest
            raise CheckpointError(f"every checkpoint in {quote(folder)} is damaged; resume from another copy")
    if names & {HEADER_FILE, "training_state.json"}:
        try:
            return open_checkpoint(path)
        except DamagedCheckpointError as error:
            raise CheckpointError(f"{error}; resume from another step or another copy") from None
    if "config.json" in names:
        raise ConfigError(
            f"{quote(path)} is a model but not a hivetrain checkpoint (it has no {HEADER_FILE}); "
            "to start a new run from its weights, give it as --model"
        )
    raise ConfigError(f"--resume_from {quote(path)} holds no checkpoint; {_FORMS}")
