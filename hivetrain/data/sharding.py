"""Tokenises a corpus once, into shards."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings
from hivetrain.config.text_files import unreadable
from hivetrain.data.documents import Reading, read_documents
from hivetrain.data.shards import DATA_VERSION, Index, shard_path, write_shard
from hivetrain.data.sources import Source
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.data.tokens import Encoder, Tokens
from hivetrain.display import ByteDisplay
from hivetrain.durable import replace_text, writing_to
from hivetrain.errors import ConfigError
from hivetrain.hashing import hash_files

logger = logging.getLogger(__name__)

HELD_OUT_PERCENT = 5


def reading_of(settings: DataSettings) -> Reading:
    return Reading(settings.text_column, settings.split_text)


def most_held_out(settings: DataSettings) -> int:
    return settings.shard_tokens // 4


def shard_corpus(sources: Sequence[Source], settings: DataSettings, tokenizer: TokenizerSpec, folder: Path) -> Index:
    """Holds out the corpus's end: 5% of it, up to a quarter of a shard."""
    size, shards, documents = settings.shard_tokens, [], 0
    waiting: list[Tokens] = []
    count = 0
    with writing_to(folder), ByteDisplay("Tokenising the text", sum(source.size for source in sources)) as display:
        for tokens in _tokens_of(sources, reading_of(settings), Encoder(tokenizer), display):
            waiting.append(tokens)
            count, documents = count + len(tokens.ids), documents + len(tokens.starts)
            # Half a shard stays behind, so that the last has something left beside the held-out tokens.
            while 2 * count >= 3 * size:
                joined = Tokens.join(waiting) if len(waiting) > 1 else waiting[0]
                shards.append(write_shard(joined.between(0, size), folder))
                waiting, count = [joined.between(size, count)], count - size
        if not (total := len(shards) * size + count):
            raise ConfigError(f"{quote(settings.data)} has no text; check --data and --text_column")
        rest, split = Tokens.join(waiting), count - min(total * HELD_OUT_PERCENT // 100, most_held_out(settings))
        return Index(
            page_tokens=size,
            last_page_tokens=split,
            document_tokens=max(1.0, total / documents),
            held_out=write_shard(rest.between(split, count), folder),
            held_out_tokens=count - split,
            shards=[*shards, write_shard(rest.between(0, split), folder)],
        )


def _tokens_of(sources: Iterable[Source], reading: Reading, encoder: Encoder, display: ByteDisplay) -> Iterator[Tokens]:
    done = 0
    for source in sources:
        try:
            with source.open() as file:
                for tokens in encoder.encode(read_documents(file, source.name, reading)):
                    yield tokens
                    # A pipe has no place, and a decompressor may have closed its file.
                    with suppress(OSError, ValueError):
                        display.show(done + min(file.tell(), source.size - 1))
        except OSError as error:
            raise unreadable(source.name, error) from None
        done += source.size
    display.show(done)


def shard_unless_done(
    sources: Sequence[Source], settings: DataSettings, tokenizer: TokenizerSpec, folder: Path
) -> Index:
    """A coordinator's restart finds the shards that its first start made of the same files."""
    if not all(Path(source.name).is_file() for source in sources):
        return shard_corpus(sources, settings, tokenizer, folder)
    options = [
        DATA_VERSION,
        reading_of(settings),
        settings.shard_tokens,
        tokenizer.description,
        tokenizer.special_tokens,
    ]
    key = blake3(json.dumps(options, sort_keys=True).encode())
    for source in sources:
        key.update("".join(Path(source.name).suffixes).encode() + _hash_of(Path(source.name)).encode())
    note = folder / f"made-from-{key.hexdigest(length=16)}.json"
    with suppress(ConfigError):
        index = Index.read(note)
        if all(_hash_of(shard_path(folder, ref)) == ref.hash for ref in (*index.shards, index.held_out)):
            return index
    index = shard_corpus(sources, settings, tokenizer, folder)
    with writing_to(folder):
        replace_text(note, index.model_dump_json())
    return index


def _hash_of(path: Path) -> str:
    try:
        return hash_files(path)
    except OSError as error:
        raise unreadable(path, error) from None
