"""The organiser's side: turns settings into a job and files that mean the same on every machine."""

from pathlib import Path
from typing import Any

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER, hub_name
from hivetrain.config.job import JobSettings, Recipe
from hivetrain.data.files import INDEX_FILE, OwnFiles
from hivetrain.data.images import pack_images
from hivetrain.data.prepared import Prepared, open_prepared
from hivetrain.data.sharding import shard_unless_done
from hivetrain.data.shards import Index
from hivetrain.data.sources import local_sources
from hivetrain.data.tokenizers import TokenizerSpec, find_tokenizer
from hivetrain.errors import ConfigError
from hivetrain.tasks.images import NetSettings
from hivetrain.tasks.job import BASE_FILES, IMAGES_FILE, JOB_VERSION, OWN_DATA_FILE, TOKENIZER_FILE, Job, Pretrained
from hivetrain.tasks.loading import TEXT_CLASSES
from hivetrain.tasks.model_source import find_model, fit_to_tokenizer, resolve
from hivetrain.tasks.own import find_task
from hivetrain.tasks.pretrained import WEIGHT_FILES


def prepare_job(settings: JobSettings, folder: Path, cache_bytes: float = 10e9) -> tuple[dict[str, Any], OwnFiles]:
    """Resolve `settings` to plain JSON, and put the files that trainers need into `folder`.

    The same settings and sources give the same result.
    """
    files = OwnFiles(folder, cache_bytes)
    if settings.task in TEXT_CLASSES:
        fields = _prepare_text(settings, files)
    else:
        fields = (_prepare_images if settings.task == "image_classification" else _prepare_own)(settings, files)
    return _job(settings, fields).model_dump(mode="json"), files


def job_without_data(settings: JobSettings, files: OwnFiles, images: dict[str, Any]) -> Job:
    """Enough to build the model. `images` gives the `shape` and `classes` that the data would have."""
    if settings.task in TEXT_CLASSES:
        return _job(settings, _prepare_text(settings, files, with_data=False))
    return _job(settings, {"model": _net_of(settings).model_dump() | images})


def _job(settings: JobSettings, fields: dict[str, Any]) -> Job:
    return Job(**{name: getattr(settings, name) for name in Recipe.model_fields}, version=JOB_VERSION, **fields)


def _prepare_text(settings: JobSettings, files: OwnFiles, with_data: bool = True) -> dict[str, Any]:
    kind, prepared = TEXT_CLASSES[settings.task], open_prepared(settings.data)
    values, pretrained = find_model(settings, kind.head)
    tokenizer = _choose_tokenizer(settings, pretrained, prepared)
    if pretrained is None:
        values = fit_to_tokenizer(values, kind.head, kind.complete(tokenizer).open())
        values |= {} if settings.tie_embeddings is None else {"tie_word_embeddings": settings.tie_embeddings}
    elif settings.lora_rank and pretrained.is_folder:
        for path in (path for pattern in WEIGHT_FILES for path in Path(pretrained.name).glob(pattern)):
            files.keep_copy(f"{BASE_FILES}{path.name}", path)
    # Before the data, which may take long.
    model = resolve(values, kind.head)
    if tokenizer.description is not None:
        files.keep(TOKENIZER_FILE, tokenizer.description.encode(), ".json")
    if with_data:
        files.keep(INDEX_FILE, _index_of(settings, tokenizer, prepared, files).model_dump_json().encode(), ".json")
    return {
        "model": model,
        "pretrained": pretrained,
        "tokenizer": "bytes" if tokenizer.description is None else "file",
        "special_tokens": tokenizer.special_tokens,
    }


def _choose_tokenizer(settings: JobSettings, pretrained: Pretrained | None, prepared: Prepared | None) -> TokenizerSpec:
    name = settings.tokenizer or (pretrained and pretrained.name)
    if not name:
        return prepared.tokenizer if prepared else find_tokenizer(BYTE_TOKENIZER)
    is_pinned = pretrained is not None and name == pretrained.name and not pretrained.is_folder
    tokenizer = find_tokenizer(name, pretrained.revision if pretrained and is_pinned else None)
    if prepared and prepared.tokenizer.open().get_vocab() != tokenizer.open().get_vocab():
        raise ConfigError(
            f"{quote(prepared.folder)} was prepared with another tokenizer than {quote(name)}; prepare it again"
        )
    return tokenizer


def _index_of(settings: JobSettings, tokenizer: TokenizerSpec, prepared: Prepared | None, files: OwnFiles) -> Index:
    if prepared is not None:
        files.shard_folder = prepared.folder
        return prepared.index
    if settings.data is not None and hub_name(settings.data):
        from hivetrain.data.hub import HubDataset

        return HubDataset(settings).index(tokenizer, files.folder)
    return shard_unless_done(local_sources(settings.data), settings, tokenizer, files.folder)


def _net_of(settings: JobSettings) -> NetSettings:
    if isinstance(settings.model, str) or settings.model_config_path:
        raise ConfigError("image_classification builds its own net; give model its hidden_sizes, or leave it out")
    return NetSettings.parse(settings.model or {}, {name: f"model: {quote(name)}" for name in settings.model or ()})


def _prepare_images(settings: JobSettings, files: OwnFiles) -> dict[str, Any]:
    net, images = _net_of(settings), pack_images(settings)
    files.keep(IMAGES_FILE, images.content, ".safetensors")
    return {"model": net.model_dump() | {"shape": images.shape, "classes": images.classes}}


def _prepare_own(settings: JobSettings, files: OwnFiles) -> dict[str, Any]:
    find_task(settings.task, allowed=settings.task)
    if settings.data is not None:
        if not (path := Path(settings.data)).is_file():
            raise ConfigError("a task of your own takes one file as --data; name other sources in task_options")
        files.keep_copy(OWN_DATA_FILE + "".join(path.suffixes[-2:]), path)
    return {}
