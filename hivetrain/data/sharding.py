"""Tokenises a corpus once, into shards."""

import io
import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from blake3 import blake3

from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings
from hivetrain.config.text_files import unreadable
from hivetrain.data.documents import Chunk, read_documents
from hivetrain.data.shards import DATA_VERSION, Index, shard_path, write_shard
from hivetrain.data.source import Source
from hivetrain.data.sources import Splits
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.data.tokens import Encoder, Tokens
from hivetrain.display import ByteDisplay
from hivetrain.durable import replace_text, writing_to
from hivetrain.errors import ConfigError
from hivetrain.hashing import hash_files
from hivetrain.protocol.dataset import MAX_LISTED_FILES, Dataset
from hivetrain.protocol.manifest import FileRef

HELD_OUT_PERCENT = 5
# Shards grow with the corpus, so that the index of a trillion tokens has under 40,000.
_SHARDS_OF_ONE_SIZE, _MOST_DOUBLINGS = 2048, 4


class Enough(NamedTuple):
    """As much of a data set on the Hub as a run can train on. No more of it is read."""

    tokens: int
    documents: int


class Reader(Protocol):
    """Turns files into the values that shards hold."""

    # Whatever decides those values, beside the files and the data settings.
    recipe: list[Any]

    def read(self, file: io.BufferedReader, name: str) -> Iterator[Any]: ...

    def encode(self, documents: Iterable[Any], /) -> Iterator[Tokens]: ...


class TextReader:
    def __init__(self, settings: DataSettings, tokenizer: TokenizerSpec) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self.recipe: list[Any] = [tokenizer.description, tokenizer.special_tokens]

    def read(self, file: io.BufferedReader, name: str) -> Iterator[Chunk]:
        return read_documents(file, name, self._settings)

    def encode(self, chunks: Iterable[Chunk]) -> Iterator[Tokens]:
        return Encoder(self._tokenizer).encode(chunks)


def shard_corpus(
    splits: Splits, settings: DataSettings, reader: Reader, folder: Path, enough: Enough | None = None
) -> Index:
    writer, opened = _ShardWriter(settings.shard_tokens, folder), list[Source]()
    held_out = read_held_out(splits.held_out, settings, reader) if splits.held_out else None
    may_stop, is_partial = enough is not None and all(source.origin for source in splits.training), False
    with writing_to(folder), closing(_documents(splits.training, reader, opened)) as documents:
        for tokens in reader.encode(documents):
            writer.add(tokens)
            if is_partial := bool(may_stop and enough and writer.has(enough)):
                break
        if not writer.tokens:
            raise ConfigError(f"{quote(splits.training[0].name)} has no text; check --data and --text_column")
        held_out = held_out or writer.cut_held_out()
        names = tuple(quote(os.path.basename(source.name)).strip("'") for source in opened[:MAX_LISTED_FILES])
        made_of = {"files": len(opened), "first_files": names, "has_eval_data": bool(splits.held_out)}
        return Index(
            shards=writer.finish(),
            held_out=write_shard(held_out, folder),
            dataset=Dataset.model_validate({"id": "", "tokens": writer.tokens, **made_of}),
            is_partial=is_partial,
        )


def read_held_out(sources: Sequence[Source], settings: DataSettings, reader: Reader) -> Tokens:
    """Tokenise the text to evaluate on, up to about one shard's worth."""
    parts, most = [], settings.shard_tokens
    with closing(_documents(sources, reader, [])) as documents:
        for part in reader.encode(documents):
            parts.append(part)
            if sum(len(each.ids) for each in parts) > 2 * most:
                break
    if not len((tokens := Tokens.join(parts)).ids):
        raise ConfigError(f"{quote(sources[0].name)} has no text to evaluate on; check --eval_data and --text_column")
    return tokens.between(0, _cut_near(tokens, most) or len(tokens.ids))


def _cut_near(tokens: Tokens, place: int) -> int | None:
    """Choose where to cut near `place`: at a document's start if one is near, and never inside a record.

    Returns None if there is no such place in these tokens.
    """
    if place >= len(tokens.ids):
        return None
    before, after = np.split(tokens.starts, [np.searchsorted(tokens.starts, place, "right")])
    if len(before) and before[-1] > place // 2:
        return int(before[-1])
    return place if not tokens.ends_in_a_record else int(after[0]) if len(after) else None


class _ShardWriter:
    def __init__(self, shard_tokens: int, folder: Path) -> None:
        self.tokens = self._documents = 0
        self._shard_tokens, self._folder = shard_tokens, folder
        self._shards: list[FileRef] = []
        self._rest = Tokens.join([])

    def has(self, enough: Enough) -> bool:
        return self.tokens >= enough.tokens + self._shard_tokens and self._documents >= enough.documents

    def add(self, tokens: Tokens) -> None:
        self.tokens, self._documents = self.tokens + len(tokens.ids), self._documents + len(tokens.starts)
        self._rest = Tokens.join([self._rest, tokens])
        while True:
            size = self._shard_tokens << min(len(self._shards) // _SHARDS_OF_ONE_SIZE, _MOST_DOUBLINGS)
            # Half a shard stays behind, so that the held-out tokens can be cut from the end.
            if (cut := _cut_near(self._rest, size)) is None or len(self._rest.ids) - cut < size // 2:
                return
            self._shards.append(write_shard(self._rest.between(0, cut), self._folder))
            self._rest = self._rest.between(cut, len(self._rest.ids))

    def cut_held_out(self) -> Tokens:
        """Hold out the last 5% of the corpus, up to a quarter of a shard, in whole records. A lone record gives
        none.
        """
        rest, count = self._rest, len(self._rest.ids)
        wanted = min(self.tokens * HELD_OUT_PERCENT // 100, self._shard_tokens // 4)
        starts = rest.starts if self._shards else rest.starts[1:]
        cut = int(starts[np.abs(count - starts - wanted).argmin()]) if len(starts) else count
        if not rest.ends_in_a_record and abs(count - cut - wanted) > wanted // 2:
            cut = count - wanted
        self._rest, self.tokens, held_out = rest.between(0, cut), self.tokens - count + cut, rest.between(cut, count)
        return held_out._replace(starts=np.union1d(held_out.starts, [0])) if cut < count else held_out

    def finish(self) -> list[FileRef]:
        return self._shards + ([write_shard(self._rest, self._folder)] if len(self._rest.ids) else [])


def _documents(sources: Sequence[Source], reader: Reader, opened: list[Source]) -> Generator[Any, None, None]:
    done = 0
    with ByteDisplay("Tokenising the text", sum(source.size for source in sources)) as display:
        for source in sources:
            opened.append(source)
            try:
                with source.open() as file:
                    for number, chunk in enumerate(reader.read(file, source.name)):
                        yield chunk
                        is_long = isinstance(chunk, Chunk) and not chunk.is_record
                        if (number % 256 == 0 or is_long) and file.seekable():
                            display.show(done + min(file.tell(), source.size - 1))
            except OSError as error:
                raise unreadable(source.name, error) from None
            done += source.size
        display.show(done)


def shard_unless_done(
    splits: Splits, settings: DataSettings, reader: Reader, folder: Path, enough: Enough | None
) -> Index:
    """Shard the corpus, unless an earlier start has already made shards of the same files and settings."""
    if not all(source.origin or Path(source.name).is_file() for sources in splits for source in sources):
        return shard_corpus(splits, settings, reader, folder, enough)
    reading = settings.model_dump(include={"text_column", "split_text", "encoding", "shard_tokens"})
    contents = [[(Path(s.name).name, s.origin or _hash_of(Path(s.name))) for s in sources] for sources in splits]
    key = [DATA_VERSION, reading, contents, *reader.recipe]
    note = folder / f"made-from-{blake3(json.dumps(key, sort_keys=True).encode()).hexdigest(length=16)}.json"
    with suppress(ConfigError):
        index = Index.read(note)
        if all(_hash_of(shard_path(folder, ref)) == ref.hash for ref in (*index.shards, index.held_out)):
            return index
    index = shard_corpus(splits, settings, reader, folder, enough)
    with writing_to(folder):
        replace_text(note, index.model_dump_json())
    return index


def _hash_of(path: Path) -> str:
    try:
        return hash_files(path)
    except OSError as error:
        raise unreadable(path, error) from None
