"""Turns a file of any of the formats into a stream of documents or records, in bounded memory."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TextIO

from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings
from hivetrain.config.text_files import open_text
from hivetrain.data import records, tables
from hivetrain.data.unpacking import COMPRESSED_SUFFIXES, unpacked
from hivetrain.errors import ConfigError

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
}


class Chunk(NamedTuple):
    """A document, or the next part of a long one."""

    text: str
    is_last: bool = True
    # False in a whole file of plain text, which may be of any length and may be cut anywhere.
    is_record: bool = True


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix)


def read_documents(file: io.BufferedReader, name: str, settings: DataSettings) -> Iterator[Chunk]:
    column = settings.text_column
    with unpacked(file, name) as stream:
        kind = format_of(name) or _format_by_content(stream.peek(), column)
        if kind == "parquet":
            yield from _of_records(records.from_parquet(stream, name, column))
            return
        # The csv module needs the original line ends, since cells may contain them.
        with open_text(stream, name, settings.encoding, newline="" if kind == "table" else None) as text:
            if kind == "text":
                yield from _of_text(text, name, settings.split_text)
            else:
                yield from _of_records((records.from_json if kind == "json" else tables.from_table)(text, name, column))


def read_records(
    file: io.BufferedReader, name: str, settings: DataSettings, columns: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """Yield whole records, each with its place. A table's header is known by any one of `columns`."""
    with unpacked(file, name) as stream:
        kind = format_of(name)
        # Chats are often saved as JSON under the suffix of plain text.
        kind = _format_by_content(stream.peek(), "" if kind is None else "text") if kind in (None, "text") else kind
        if kind == "text":
            raise ConfigError(f"{quote(name)} is plain text; give records with columns, or use --task causal_lm")
        if kind == "parquet":
            yield from records.parquet_records(stream, name)
            return
        with open_text(stream, name, settings.encoding, newline="" if kind == "table" else None) as text:
            found = records.json_records(text, name) if kind == "json" else tables.table_records(text, name, columns)
            yield from ((place, record) for place, record in found if record is not None)


def _format_by_content(start: bytes, column: str) -> str:
    """Guess the format from the first bytes, for a name such as `dump.zst` that does not show it."""
    if start.startswith(b"PAR1"):
        return "parquet"
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', start):
        return "json"
    return "text" if column == DataSettings.model_fields["text_column"].default else "table"


def _of_records(texts: Iterable[str]) -> Iterator[Chunk]:
    return (Chunk(text) for text in texts if text and not text.isspace())


def _of_text(text: TextIO, name: str, split: str) -> Iterator[Chunk]:
    if split == "lines":
        yield from _of_records(line.removesuffix("\n") for line in records.lines_of(text, name))
    elif split == "paragraphs":
        yield from (Chunk("") if line.isspace() else Chunk(line, False) for line in records.lines_of(text, name))
    else:
        yield from (Chunk(block, False, is_record=False) for block in iter(lambda: text.read(1 << 20), ""))
    yield Chunk("", is_record=split != "files")
