"""The organiser's side: turns settings into a job and files that mean the same on every machine."""

import logging
import math
from pathlib import Path
from typing import Any

from hivetrain.config.base import quote
from hivetrain.config.compatibility import for_other_releases
from hivetrain.config.data import BYTE_TOKENIZER
from hivetrain.config.job import JobSettings, Recipe
from hivetrain.config.post_training import CHAT_TASKS
from hivetrain.data.files import INDEX_FILE, OwnFiles
from hivetrain.data.images import pack_images
from hivetrain.data.prepared import open_prepared
from hivetrain.data.sharding import Enough, Reader, TextReader, read_held_out, shard_unless_done
from hivetrain.data.shards import Index, write_shard
from hivetrain.data.sources import DOWNLOAD_FOLDER, find_sources
from hivetrain.data.tokenizers import TokenizerSpec, find_tokenizer
from hivetrain.durable import writing_to
from hivetrain.errors import ConfigError
from hivetrain.tasks import base_precision
from hivetrain.tasks.chat import preparing as chat
from hivetrain.tasks.images import NetSettings
from hivetrain.tasks.job import (
    BASE_FILES,
    IMAGES_FILE,
    JOB_VERSION,
    OWN_DATA_FILE,
    SAVED_FILES,
    TOKENIZER_FILE,
    Job,
    Pretrained,
)
from hivetrain.tasks.loading import TEXT_CLASSES
from hivetrain.tasks.model_source import (
    adapter_settings,
    find_file,
    find_model,
    fit_to_tokenizer,
    resolve,
    with_balancing_loss,
)
from hivetrain.tasks.own import find_task
from hivetrain.tasks.pretrained import WEIGHT_FILES
from hivetrain.tasks.saved_files import GENERATION_CONFIG, pack_files

logger = logging.getLogger(__name__)

# Read at least this many tokens from the Hub, so that a short run's text is not all from the start of one file.
_LEAST_HUB_TOKENS = 2**27


def prepare_job(
    settings: JobSettings, folder: Path, run_samples: int | None = None, copies_base: bool = True
) -> tuple[dict[str, Any], OwnFiles]:
    """Resolve `settings` to plain JSON, and put the files that trainers need into `folder`.

    The same settings and sources give the same result. `run_samples` limits what is read of a data set on the Hub.
    Without `copies_base`, the job can be sized but not trained.
    """
    files = OwnFiles(folder)
    if settings.task in TEXT_CLASSES:
        job, tokenizer = _prepare_model(settings, files)
        # Check the model before preparing the data, which may take long.
        (task := TEXT_CLASSES[job.task](job, files)).check_fit()
        index = task.counted(_index_of(settings, tokenizer, files, run_samples))
        if copies_base:
            _copy_base(job, files)
        if left_out := index.dataset.left_out:
            advice = "lower max_completion_length, or " * (job.task == "grpo") + "raise sequence_length"
            logger.warning(
                "Left out %d of the records, with no answer to learn or no room for it; for room, %s", left_out, advice
            )
        if index.is_partial and (run_samples or math.inf) > sum(index.samples):
            logger.warning("This run read only the start of its data, for a shorter run, and will repeat that")
        files.keep(INDEX_FILE, index.model_dump_json().encode(), ".json")
    else:
        job = _job(
            settings, (_prepare_images if settings.task == "image_classification" else _prepare_own)(settings, files)
        )
    return for_other_releases(job), files


def job_without_data(settings: JobSettings, files: OwnFiles, images: dict[str, Any]) -> Job:
    """Make a job that can only build the model. `images` gives the `shape` and `classes` that the data would have."""
    if settings.task in TEXT_CLASSES:
        return _prepare_model(settings, files)[0]
    return _job(settings, {"model": _net_of(settings).model_dump() | images})


def _job(settings: JobSettings, fields: dict[str, Any]) -> Job:
    return Job(**{name: getattr(settings, name) for name in Recipe.model_fields} | fields, version=JOB_VERSION)


def _prepare_model(settings: JobSettings, files: OwnFiles) -> tuple[Job, TokenizerSpec]:
    kind, fields = TEXT_CLASSES[settings.task], dict[str, Any]()
    values, pretrained = find_model(settings, kind.head)
    tokenizer = chat.with_chosen_template(_choose_tokenizer(settings, pretrained), settings)
    saved = dict(tokenizer.files)
    if pretrained is None:
        values = with_balancing_loss(fit_to_tokenizer(values, kind.head, kind.complete(tokenizer).open()), kind.head)
        values |= {} if settings.tie_embeddings is None else {"tie_word_embeddings": settings.tie_embeddings}
    else:
        found = (find_file(each.name, GENERATION_CONFIG, each.revision) for each in _sources(pretrained))
        if (generation := next(filter(None, found), None)) is not None:
            saved[GENERATION_CONFIG] = generation.read_bytes()
        if settings.lora_rank and pretrained.adapter:
            fields = adapter_settings(settings, pretrained.adapter)
    if settings.task in CHAT_TASKS:
        chat.check_start(settings, pretrained)
        fields["stop_tokens"], saved[GENERATION_CONFIG] = chat.stopping(tokenizer, saved.get(GENERATION_CONFIG))
        if settings.lora_rank:
            fields["base_precision"] = settings.base_precision or base_precision.as_published(values)
    if tokenizer.description is not None:
        files.keep(TOKENIZER_FILE, tokenizer.description.encode(), ".json")
    if saved:
        files.keep(SAVED_FILES, pack_files(saved), ".msgpack")
    fields |= {
        "model": resolve(values, kind.head),
        "pretrained": pretrained,
        "special_tokens": tokenizer.special_tokens,
    }
    return _job(settings, fields | {"tokenizer": "bytes" if tokenizer.description is None else "file"}), tokenizer


def _copy_base(job: Job, files: OwnFiles) -> None:
    """Add a base that is on this machine alone to the run's files."""
    if job.keeps_base and job.pretrained is not None and job.pretrained.is_folder:
        for path in (path for pattern in WEIGHT_FILES for path in Path(job.pretrained.name).glob(pattern)):
            files.keep_copy(f"{BASE_FILES}{path.name}", path)


def _sources(pretrained: Pretrained) -> list[Pretrained]:
    """An adapter's files come before its base's."""
    return [pretrained.adapter, pretrained] if pretrained.adapter else [pretrained]


def _choose_tokenizer(settings: JobSettings, pretrained: Pretrained | None) -> TokenizerSpec:
    name, revision, prepared = settings.tokenizer, None, open_prepared(settings.data)
    if pretrained is not None and name in (None, settings.model):
        own = (each for each in _sources(pretrained) if find_file(each.name, "tokenizer_config.json", each.revision))
        source = next(own, pretrained)
        name, revision = source.name, None if source.is_folder else source.revision
    if name is None and prepared is not None and not settings.special_tokens:
        return prepared.tokenizer
    tokenizer = find_tokenizer(name or BYTE_TOKENIZER, settings.special_tokens, revision)
    if prepared and prepared.tokenizer.open().get_vocab() != tokenizer.open().get_vocab():
        raise ConfigError(
            f"{quote(prepared.folder)} was prepared with another tokenizer than {quote(name)}; prepare it again"
        )
    return tokenizer


def _index_of(settings: JobSettings, tokenizer: TokenizerSpec, files: OwnFiles, run_samples: int | None) -> Index:
    downloads = files.folder / DOWNLOAD_FOLDER
    reader: Reader = (chat.reader if settings.task in CHAT_TASKS else TextReader)(settings, tokenizer)
    if (prepared := open_prepared(settings.data)) is None:
        tokens = max(_LEAST_HUB_TOKENS, (run_samples or 0) * settings.sequence_length)
        enough = Enough(tokens, 0 if settings.packing else run_samples) if run_samples else None
        return shard_unless_done(find_sources(settings, downloads), settings, reader, files.folder, enough)
    files.shard_folders.append(prepared.folder)
    if not settings.eval_data:
        return prepared.index
    sources = find_sources(settings.model_copy(update={"data": None}), downloads).held_out
    with writing_to(files.folder):
        held_out = write_shard(read_held_out(sources, settings, reader), files.folder)
    dataset = prepared.index.dataset.model_copy(update={"has_eval_data": True})
    return prepared.index.model_copy(update={"held_out": held_out, "dataset": dataset})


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
    if settings.eval_data:
        raise ConfigError("a task of your own evaluates itself, and reads no eval_data; name that in task_options")
    if settings.data is not None:
        if len(settings.data) > 1 or not (path := Path(settings.data[0])).is_file():
            raise ConfigError("a task of your own takes one file as --data; name other sources in task_options")
        files.keep_copy(OWN_DATA_FILE + "".join(path.suffixes[-2:]), path)
    return {}
