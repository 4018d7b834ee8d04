"""The folder that `hivetrain prepare` writes: shards, their index, and the tokenizer that made them."""

import json
from dataclasses import dataclass
from pathlib import Path

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER, DataSettings, hub_name
from hivetrain.data.sharding import shard_corpus
from hivetrain.data.shards import Index, shard_path
from hivetrain.data.sources import local_sources
from hivetrain.data.tokenizers import TokenizerSpec, find_tokenizer
from hivetrain.durable import replace_text, writing_to
from hivetrain.errors import ConfigError

_INDEX_FILE = "hivetrain-data.json"
_TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    index: Index
    tokenizer: TokenizerSpec


def prepare_folder(settings: DataSettings, folder: Path) -> Index:
    """The index is written last, so a folder that has one is whole."""
    if (folder / _INDEX_FILE).exists():
        raise ConfigError(f"{quote(folder)} holds prepared data already; delete it, or choose another --output_dir")
    if settings.data is not None and (Path(settings.data) / _INDEX_FILE).exists():
        raise ConfigError(f"{quote(settings.data)} is prepared already; give it to the coordinator as --data")
    tokenizer = find_tokenizer(settings.tokenizer or BYTE_TOKENIZER)
    if (kept := folder / _TOKENIZER_FILE).exists() and kept.read_text(errors="replace") != tokenizer.description:
        raise ConfigError(f"{quote(folder)} holds another {_TOKENIZER_FILE}; choose another --output_dir")
    if settings.data is not None and hub_name(settings.data):
        from hivetrain.data.hub import HubDataset

        sources = HubDataset(settings).sources()
    else:
        sources = local_sources(settings.data)
    index = shard_corpus(sources, settings, tokenizer, folder)
    fields = index.model_dump(mode="json", exclude={"hub"})
    fields |= {"tokenizer": "file" if tokenizer.description else "bytes", "special_tokens": tokenizer.special_tokens}
    with writing_to(folder):
        if tokenizer.description:
            replace_text(folder / _TOKENIZER_FILE, tokenizer.description)
        replace_text(folder / _INDEX_FILE, json.dumps(fields) + "\n")
    return index


def open_prepared(data: str | None) -> Prepared | None:
    """None if `data` is anything else."""
    if data is None or not (path := (folder := Path(data)) / _INDEX_FILE).is_file():
        return None
    index = Index.read(path)
    try:
        fields = json.loads(path.read_bytes())
        description = (folder / _TOKENIZER_FILE).read_text(encoding="utf-8") if fields["tokenizer"] == "file" else None
        tokenizer = TokenizerSpec(description, dict(fields["special_tokens"]))
        for ref in (*index.shards, index.held_out):
            if shard_path(folder, ref).stat().st_size != ref.size:
                raise ValueError(f"{shard_path(folder, ref).name} has the wrong size")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"the prepared data in {quote(folder)} is not whole ({error}); copy or prepare it again"
        ) from None
    return Prepared(folder, index, tokenizer)
