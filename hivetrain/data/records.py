"""Takes the text out of each record of a JSON Lines or Parquet file."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.errors import ConfigError

LONGEST_RECORD = 1 << 26
_PARQUET_ROWS = 256


def find_column(names: Sequence[str], wanted: str) -> int | None:
    if wanted in names:
        return names.index(wanted)
    folded = [name.strip().casefold() for name in names]
    return folded.index(key) if (key := wanted.strip().casefold()) in folded else None


def refusal(name: str, line: int, cause: str, advice: str) -> ConfigError:
    return ConfigError(f"{quote(name)}, line {line}: {cause}; {advice}")


def lines_of(blocks: Iterable[str], name: str) -> Iterator[str]:
    rest, count = "", 0
    for block in blocks:
        *whole, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in whole)
        count += len(whole)
        if len(rest) > LONGEST_RECORD:
            raise refusal(name, count + 1, f"over {LONGEST_RECORD:,} characters long", "put one record on each line")
    if rest:
        yield rest


def from_json_lines(blocks: Iterable[str], name: str, column: str) -> Iterator[str]:
    for number, line in enumerate(lines_of(blocks, name), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON ({getattr(error, 'msg', 'it is too deep or too long')})"
            raise refusal(name, number, cause, "write one whole object on each line") from None
        if isinstance(record, list):
            raise refusal(name, number, "a JSON array", "write one object on each line, as `jq -c '.[]'` does")
        if isinstance(record, dict):
            if (index := find_column(keys := list(record), column)) is None:
                raise refusal(name, number, f"no key {quote(column)} among {quote(keys)}", "set --text_column")
            record = record[keys[index]]
        if isinstance(record, str):
            # Scraped text has halves of surrogate pairs, which are not characters.
            yield re.sub("[\ud800-\udfff]", "\ufffd", record) if "\\ud" in line.lower() else record
        elif record is not None:
            raise refusal(name, number, f"{quote(record)} is not text", "mend it, or set --text_column")


def open_parquet(file: BinaryIO, name: str) -> Any:
    extras.require("pyarrow", f"the Parquet file {quote(name)}")
    import pyarrow.parquet

    try:
        # With a buffer, a large row group is not read whole.
        return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 22, pre_buffer=False)
    except pyarrow.ArrowException as error:
        raise _not_parquet(name, error) from None


def from_parquet(file: BinaryIO, name: str, column: str, row_group: int | None) -> Iterator[str]:
    table = open_parquet(file, name)
    import pyarrow

    if (index := find_column(names := table.schema_arrow.names, column)) is None:
        raise ConfigError(f"{quote(name)} has no column {quote(column)} among {quote(names)}; set --text_column")
    count = table.num_row_groups
    try:
        for group in range(count) if row_group is None or not count else [row_group % count]:
            for batch in table.iter_batches(_PARQUET_ROWS, [group], [names[index]], use_threads=False):
                for value in batch.column(0).to_pylist():
                    if not isinstance(text := value.decode() if isinstance(value, bytes) else value, str | None):
                        raise ConfigError(f"{quote(name)} has {quote(value)} for text; set --text_column")
                    yield text or ""
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise _not_parquet(name, error) from None


def _not_parquet(name: str, error: Exception) -> ConfigError:
    return ConfigError(f"{quote(name)} is not whole, plain Parquet ({quote(str(error))}); fetch or write it again")
