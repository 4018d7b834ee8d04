"""Reads the records of a JSON or Parquet file, whole or only their text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, BinaryIO, TextIO

import ijson

from hivetrain.config.base import quote
from hivetrain.data.chat_records import advice_on_columns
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


def json_records(text: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Return each record of JSON Lines, or of one array, with its place."""
    blank_lines = 0
    while (start := text.readline(_BLOCK_CHARACTERS)).isspace():
        blank_lines += 1
    if start.lstrip().startswith("["):
        return _of_an_array(itertools.chain([start], iter(lambda: text.read(_BLOCK_CHARACTERS), "")), name)
    return _of_lines(enumerate(lines_of(text, name, start), blank_lines + 1), name)


def without_surrogates(value: Any) -> Any:
    """Scraped text has halves of surrogate pairs, which are not characters."""
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_surrogates, value))
    return re.sub("[\ud800-\udfff]", "\ufffd", value) if isinstance(value, str) and not value.isascii() else value


def from_json(text: TextIO, name: str, column: str) -> Iterator[str]:
    for place, record in json_records(text, name):
        keys = list(record) if isinstance(record, dict) else []
        if isinstance(record, dict) and column in record:
            record = record[column]
        elif isinstance(record, dict):
            if (index := find_column(keys, column)) is None:
                advice = advice_on_columns(keys, "set --text_column")
                raise refusal(name, place, f"no key {quote(column)} among {quote(keys)}", advice)
            record = record[keys[index]]
        if isinstance(record, str):
            yield without_surrogates(record)
        elif record is not None:
            raise refusal(
                name, place, f"{quote(record)} is not text", advice_on_columns(keys, "mend it, or set --text_column")
            )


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
            item.event(event, float(value) if isinstance(value, Decimal) else value)
        if is_in_an_item and depth == 1:
            yield item.value
            item = ijson.ObjectBuilder()


def from_parquet(file: BinaryIO, name: str, column: str) -> Iterator[str]:
    with _open_parquet(file, name) as table:
        advice = advice_on_columns(names := table.schema_arrow.names, "set --text_column")
        if (index := find_column(names, column)) is None:
            raise ConfigError(f"{quote(name)} has no column {quote(column)} among {quote(names)}; {advice}")
        for batch in table.iter_batches(_PARQUET_ROWS, columns=[names[index]], use_threads=False):
            for value in batch.column(0).to_pylist():
                if not isinstance(text := value.decode() if isinstance(value, bytes) else value, str | None):
                    raise ConfigError(f"{quote(name)} has {quote(value)} for text; {advice}")
                yield text or ""


def parquet_records(file: BinaryIO, name: str) -> Iterator[tuple[str, Any]]:
    with _open_parquet(file, name) as table:
        rows = (row for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any in its column has, so a tool call would gain others' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@contextmanager
def _open_parquet(file: BinaryIO, name: str) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        # With a buffer, a large row group is not read whole.
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 22, pre_buffer=False)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{quote(name)} is not whole, plain Parquet ({quote(str(error))}); fetch or write it again"
        ) from None
