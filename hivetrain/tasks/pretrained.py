"""Loads a job's pretrained weights. Their name may be a stranger's choice, so nothing but safetensors is read."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from hivetrain.config.base import quote
from hivetrain.data.files import RunFiles
from hivetrain.errors import ConfigError
from hivetrain.tasks import base_precision
from hivetrain.tasks.job import BASE_FILES, Pretrained
from hivetrain.tasks.model_config import Head, blaming_the_model

logger = logging.getLogger(__name__)

_INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", _INDEX_FILE)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# By default, transformers would download kernels from the Hub when the model moves to a card.
NO_CODE: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
_WEIGHT_FILE = re.compile(r"[\w.-]+\.safetensors", re.ASCII)


def load_pretrained(
    source: Pretrained,
    config: PreTrainedConfig,
    head: Head,
    files: RunFiles,
    is_base: bool,
    precision: str | None = None,
) -> PreTrainedModel:
    """Load the weights. A local folder that `is_base`, which all peers need, comes from the run's files."""
    advice = "it needs safetensors weights" + ("" if files.use_hub_login else ", and --use_hub_login if it is gated")
    with (
        tempfile.TemporaryDirectory(prefix="hivetrain-") as scratch,
        blaming_the_model(f"cannot load the weights of {quote(source.name)}", advice),
    ):
        if not source.is_folder:
            folder = _download(source, files.use_hub_login, [*WEIGHT_FILES, "config.json"])
        else:
            folder = _link_run_files(files, config, Path(scratch)) if is_base else Path(source.name)
        _check_index(folder / _INDEX_FILE)
        model = head.auto_class.from_pretrained(
            folder,
            config=config,
            **NO_CODE,
            **base_precision.loading_options(precision),
        )
    base_precision.keep_quantized_layout(model)
    if model.can_generate():
        # Use a plain one, since `save_pretrained` refuses many that load well. Checkpoints get the original as a file.
        model.generation_config = GenerationConfig.from_model_config(config)
    return model


def warn_if_volunteers_need_a_login(base: Pretrained) -> None:
    """Warn if a base model, which each peer downloads from the Hub, is gated or private."""
    if base.is_folder:
        return
    try:
        HfApi(token=False).auth_check(base.name)
    except Exception as error:  # noqa: BLE001 - the client raises many kinds, and an outage says nothing either way
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            logger.warning(
                "%s is gated or private, so each volunteer needs access to it, and --use_hub_login; "
                "to have the run serve it instead, download it and name the folder as --model",
                quote(base.name),
            )


def adapter_folder(source: Pretrained) -> Path:
    folder = Path(source.name) if source.is_folder else _download(source, True, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ValueError(f"it has no {ADAPTER_WEIGHTS}")
    return folder


def _check_index(path: Path) -> None:
    """Refuse an index that names anything but safetensors files, since transformers would unpickle those."""
    if path.exists() and not all(map(_WEIGHT_FILE.fullmatch, json.loads(path.read_bytes())["weight_map"].values())):
        raise ValueError(f"{path.name} names other files")


def _download(source: Pretrained, use_login: bool, names: list[str]) -> Path:
    if not re.fullmatch(r"[0-9a-f]{40}", source.revision):
        raise ConfigError(f"the run does not pin {quote(source.name)} to a commit; tell its organiser")
    token = None if use_login else False
    return Path(snapshot_download(source.name, revision=source.revision, token=token, allow_patterns=names))


def _link_run_files(files: RunFiles, config: PreTrainedConfig, folder: Path) -> Path:
    config.to_json_file(folder / "config.json")
    for label in files.labels:
        name = label.removeprefix(BASE_FILES)
        if name != label and (name == _INDEX_FILE or _WEIGHT_FILE.fullmatch(name)):
            (folder / name).symlink_to(files.path(label).resolve())
    return folder
