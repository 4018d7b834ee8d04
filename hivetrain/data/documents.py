"""Turns a file of any of the formats into a stream of documents, in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

from hivetrain.config.text_files import text_blocks, unix_lines
from hivetrain.data import records, tables
from hivetrain.data.unpacking import COMPRESSED_SUFFIXES, first_bytes, unpacked

# Text, or None where a document ends.
Pieces = Iterator[str | None]

# Part of the data's format: where a text is cut can change its tokens.
_PIECE_LENGTH = 1 << 16
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}


class Reading(NamedTuple):
    text_column: str = "text"
    split_text: str = "files"


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix)


def read_documents(file: BinaryIO, name: str, reading: Reading, row_group: int | None = None) -> Pieces:
    """`row_group` picks one of a Parquet file's, counting round and round."""
    kind = format_of(name)
    if kind == "parquet" or (kind is None and first_bytes(file).startswith(b"PAR1")):
        yield from _of_records(records.from_parquet(file, name, reading.text_column, row_group))
        return
    with unpacked(file, name) as stream:
        blocks = text_blocks(stream, name)
        if kind in ("jsonl", "csv"):
            read = records.from_json_lines if kind == "jsonl" else tables.from_csv
            yield from _of_records(read(blocks, name, reading.text_column))
        else:
            yield from _of_text(_cut(blocks), reading.split_text)


def _of_records(texts: Iterable[str]) -> Pieces:
    for text in texts:
        if text.strip():
            yield from _cut([unix_lines(text)])
            yield None


def _of_text(pieces: Iterable[str], split: str) -> Pieces:
    at_line_start = True
    for piece in pieces:
        if split == "files":
            yield piece
            continue
        if split == "paragraphs" and at_line_start and re.match(r"[ \t]*\n", piece):
            yield None
        *whole, rest = piece.split("\n") if split == "lines" else re.split(r"(?<=\n)(?:[ \t]*\n)+", piece)
        for text in whole:
            yield from (text if text.strip() else None, None)
        if rest.strip():
            yield rest
        at_line_start = piece.endswith("\n")
    yield None


def _cut(blocks: Iterable[str]) -> Iterator[str]:
    """After a line break where there is one, and at the same places however the blocks fall."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while (limit := start + _PIECE_LENGTH) < len(text):
            stop = text.rfind("\n", start, limit) + 1 or limit
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text
