"""The folder that `hivetrain prepare` writes: shards, their index, and the tokenizer that made them."""

import json
from dataclasses import dataclass
from pathlib import Path

from hivetrain.config.base import quote
from hivetrain.config.data import BYTE_TOKENIZER, DataSettings
from hivetrain.data.sharding import TextReader, shard_corpus
from hivetrain.data.shards import Index, shard_path
from hivetrain.data.sources import DOWNLOAD_FOLDER, find_sources
from hivetrain.data.tokenizers import TOKENIZER_JSON, TokenizerSpec, find_tokenizer, read_saved_files
from hivetrain.durable import replace_bytes, replace_text, writing_to
from hivetrain.errors import ConfigError

_INDEX_FILE = "hivetrain-data.json"
_TOKENIZER_FOLDER = "tokenizer-files"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    index: Index
    tokenizer: TokenizerSpec


def prepare_folder(settings: DataSettings, folder: Path) -> Index:
    """Tokenise the data into `folder`. The index is written last, so a folder that has one is complete."""
    if (folder / _INDEX_FILE).exists():
        raise ConfigError(f"{quote(folder)} holds prepared data already; delete it, or choose another --output_dir")
    if (prepared := open_prepared(settings.data)) is not None:
        raise ConfigError(f"{quote(prepared.folder)} is prepared already; give it to the coordinator as --data")
    tokenizer = find_tokenizer(settings.tokenizer or BYTE_TOKENIZER, settings.special_tokens)
    if (kept := folder / TOKENIZER_JSON).exists() and kept.read_text(errors="replace") != tokenizer.description:
        raise ConfigError(f"{quote(folder)} holds another {TOKENIZER_JSON}; choose another --output_dir")
    splits = find_sources(settings, folder / DOWNLOAD_FOLDER)
    index = shard_corpus(splits, settings, TextReader(settings, tokenizer), folder)
    fields = index.model_dump(mode="json", exclude={"samples", "is_partial"})
    fields |= {"tokenizer": "file" if tokenizer.description else "bytes", "special_tokens": tokenizer.special_tokens}
    with writing_to(folder):
        if tokenizer.description:
            replace_text(folder / TOKENIZER_JSON, tokenizer.description)
        for name, content in tokenizer.files.items():
            (path := folder / _TOKENIZER_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
            replace_bytes(path, content)
        replace_text(folder / _INDEX_FILE, json.dumps(fields) + "\n")
    return index


def open_prepared(data: list[str] | None) -> Prepared | None:
    """Open the prepared folder that `data` names, or return None if it names anything else."""
    if (folder := next((Path(each) for each in data or () if Path(each, _INDEX_FILE).is_file()), None)) is None:
        return None
    if len(data or ()) > 1:
        raise ConfigError(f"{quote(folder)} is prepared, and cannot be joined to other data; prepare them together")
    path = folder / _INDEX_FILE
    index = Index.read(path)
    try:
        fields = json.loads(path.read_bytes())
        description = (folder / TOKENIZER_JSON).read_text(encoding="utf-8") if fields["tokenizer"] == "file" else None
        tokenizer = TokenizerSpec(
            description, dict(fields["special_tokens"]), read_saved_files(folder / _TOKENIZER_FOLDER)
        )
        for ref in (*index.shards, index.held_out):
            if shard_path(folder, ref).stat().st_size != ref.size:
                raise ValueError(f"{shard_path(folder, ref).name} has the wrong size")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"the prepared data in {quote(folder)} is not whole ({error}); copy or prepare it again"
        ) from None
    return Prepared(folder, index, tokenizer)
