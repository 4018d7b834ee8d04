"""Takes the text out of each record of a JSON or Parquet file."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TextIO

import ijson

from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

LONGEST_RECORD = 1 << 26
_BLOCK_CHARACTERS = 1 << 20
_PARQUET_ROWS = 256
# Given an option, `json.loads` would build a decoder for each line.
_JSON = json.JSONDecoder(strict=False)


def find_column(names: Sequence[str], wanted: str) -> int | None:
    if wanted in names:
        return names.index(wanted)
    folded = [name.strip().casefold() for name in names]
    return folded.index(key) if (key := wanted.strip().casefold()) in folded else None


def refusal(name: str, place: str, cause: str, advice: str) -> ConfigError:
    return ConfigError(f"{quote(name)}, {place}: {cause}; {advice}")


def lines_of(text: TextIO, name: str, start: str = "") -> Iterator[str]:
    """Yield the lines. `start` is the part of the first line that has already been read."""
    for number in itertools.count(1):
        line, start = start if start.endswith("\n") else start + text.readline(LONGEST_RECORD), ""
        if not line:
            return
        if len(line) >= LONGEST_RECORD:
            raise refusal(name, f"line {number}", f"over {LONGEST_RECORD:,} characters long", "split it into records")
        # Joining files leaves their byte-order marks at the starts of lines.
        yield line.removeprefix("\ufeff")


def from_json(text: TextIO, name: str, column: str) -> Iterator[str]:
    """JSON Lines, or one array of records."""
    blank_lines = 0
    while (start := text.readline(_BLOCK_CHARACTERS)).isspace():
        blank_lines += 1
    if start.lstrip().startswith("["):
        found = _of_an_array(itertools.chain([start], iter(lambda: text.read(_BLOCK_CHARACTERS), "")), name)
    else:
        found = _of_lines(enumerate(lines_of(text, name, start), blank_lines + 1), name)
    for place, record in found:
        if isinstance(record, dict) and column in record:
            record = record[column]
        elif isinstance(record, dict):
            if (index := find_column(keys := list(record), column)) is None:
                raise refusal(name, place, f"no key {quote(column)} among {quote(keys)}", "set --text_column")
            record = record[keys[index]]
        if isinstance(record, str):
            # Scraped text has halves of surrogate pairs, which are not characters.
            yield record if record.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", record)
        elif record is not None:
            raise refusal(name, place, f"{quote(record)} is not text", "mend it, or set --text_column")


def _of_lines(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in lines:
        try:
            yield f"line {number}", _JSON.decode(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON ({getattr(error, 'msg', 'it is too deep or too long')})"
            raise refusal(name, f"line {number}", cause, "write one object on each line, or one array") from None


def _of_an_array(blocks: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    number = 0
    try:
        events = ijson.basic_parse(ijson.from_iter(block.encode() for block in blocks), multiple_values=True)
        for number, record in enumerate(_items(events), 1):
            yield f"record {number}", record
    except (ijson.JSONError, UnicodeDecodeError) as error:
        said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        cause = f"not valid JSON ({quote(said.splitlines()[0])})"
        raise refusal(name, f"after record {number}", cause, "mend the array, or fetch the file again") from None


def _items(events: Iterable[tuple[str, Any]]) -> Iterator[Any]:
    """Yield an array's items. `ijson.items` keeps every level's path, which takes gigabytes if nesting is deep."""
    depth, item = 0, ijson.ObjectBuilder()
    for event, value in events:
        is_in_an_item = depth > 1 or (depth == 1 and event != "end_array")
        depth += event.startswith("start") - event.startswith("end")
        if is_in_an_item:
            item.event(event, value)
        if is_in_an_item and depth == 1:
            yield item.value
            item = ijson.ObjectBuilder()


def from_parquet(file: BinaryIO, name: str, column: str) -> Iterator[str]:
    import pyarrow.parquet

    try:
        # With a buffer, a large row group is not read whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 22, pre_buffer=False)
        if (index := find_column(names := table.schema_arrow.names, column)) is None:
            raise ConfigError(f"{quote(name)} has no column {quote(column)} among {quote(names)}; set --text_column")
        for batch in table.iter_batches(_PARQUET_ROWS, columns=[names[index]], use_threads=False):
            for value in batch.column(0).to_pylist():
                if not isinstance(text := value.decode() if isinstance(value, bytes) else value, str | None):
                    raise ConfigError(f"{quote(name)} has {quote(value)} for text; set --text_column")
                yield text or ""
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{quote(name)} is not whole, plain Parquet ({quote(str(error))}); fetch or write it again"
        ) from None
