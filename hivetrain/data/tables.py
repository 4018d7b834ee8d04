"""Reads the rows of a CSV or TSV file, as spreadsheets and scripts write them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TextIO

from hivetrain.config.base import quote
from hivetrain.data.chat_records import advice_on_columns
from hivetrain.data.records import LONGEST_RECORD, find_column, lines_of, refusal

logger = logging.getLogger(__name__)

_LINES_BEFORE_A_HEADER = 50
# The first delimiter never occurs, so it reads a one-column file whose commas are not quoted.
_DELIMITERS = "\x1f,;\t|"


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    text_at: int


def from_table(text: TextIO, name: str, column: str) -> Iterator[str]:
    return (row[header.text_at] for _, header, row in _rows(text, name, [column], "--text_column"))


def table_records(text: TextIO, name: str, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with its place. The header is known by any one of `columns`."""
    for place, header, row in _rows(text, name, columns, "--columns"):
        yield place, dict(zip(header.cells, itertools.chain(row, itertools.repeat("")), strict=False))


def _rows(text: TextIO, name: str, columns: Sequence[str], flag: str) -> Iterator[tuple[str, _Header, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    lines = lines_of(text, name)
    top = list(itertools.islice(lines, _LINES_BEFORE_A_HEADER))
    if not any(map(str.strip, top)):
        return
    header = _find_header(top, name, columns, flag)
    body: Iterator[str] = itertools.chain(top[header.line :], lines)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    if (header.delimiter == "\t" or ".tsv" in name.lower()) and text.seekable():
        quoting = csv.QUOTE_MINIMAL if _is_quoted(body, header) else csv.QUOTE_NONE
        text.seek(0)
        body = itertools.islice(lines_of(text, name), header.line, None)
    last_line, width = "", len(header.cells)
    # A header typed as "id, text" shows that such spaces are not part of the cells.
    is_spaced = width > 1 and top[header.line - 1].count(f"{header.delimiter} ") == width - 1
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    rows = csv.reader(((last_line := each) for each in body), strict=True, **dialect)
    place = f"line {header.line + 1}"
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            # Joined exports repeat their header.
            if cells != header.cells and "".join(cells).strip(_DELIMITERS):
                cause = f"{len(cells)} cells, where the header has {width}"
                if any(cells[width:]) or len(cells) <= header.text_at:
                    raise refusal(
                        name, place, cause, f"quote a cell that holds {header.delimiter!r}, or remove the line"
                    )
                if len(cells) < width and last_line[-1] not in "\r\n":
                    raise refusal(name, place, cause, "the file seems cut short, so fetch it again")
                yield place, header, row
            place = f"line {header.line + rows.line_num + 1}"
    except csv.Error as error:
        raise refusal(name, place, f"a stray or unclosed quote ({error})", 'write a quote in a cell as ""') from None


def _is_quoted(body: Iterator[str], header: _Header) -> bool:
    """Whether a TSV file uses quoting. Most do not, so say yes only if its quotes all parse and join no whole rows."""
    lines = whole_lines = 0

    def counted() -> Iterator[str]:
        nonlocal lines, whole_lines
        for line in filter(str.strip, body):
            lines, whole_lines = lines + 1, whole_lines + (line.count("\t") == len(header.cells) - 1 > 0)
            yield line

    try:
        rows = sum(1 for _ in csv.reader(counted(), delimiter="\t", strict=True))
    except csv.Error:
        return False
    return rows == lines or whole_lines < lines


def _find_header(top: list[str], name: str, columns: Sequence[str], flag: str) -> _Header:
    """Pick the widest line that names a column and is not a table's row, since a title or a row may name it too."""
    found = []
    for delimiter in _DELIMITERS:
        rows = [[cell.strip() for cell in next(csv.reader([line[:65536]], delimiter=delimiter), [])] for line in top]
        for number, cells in enumerate(rows):
            above = itertools.takewhile(any, reversed(rows[:number]))
            is_a_row = any(len(row) == len(cells) > 1 and all(row) for row in above)
            places = [index for column in columns if (index := find_column(cells, column)) is not None]
            if places and not is_a_row:
                found.append(_Header(number + 1, delimiter, cells, places[0]))
    first, line = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    if not found:
        cause = (
            f"no header with a column {' or '.join(map(quote, columns))} in {quote(line.strip())} or the lines after it"
        )
        advice = f"set {flag}, add a header, or remove what is above it"
        raise refusal(name, f"line {first}", cause, advice_on_columns(re.findall(r"\w+", line), advice))
    best = max(found, key=lambda each: (sum(cell[:1].isalpha() for cell in each.cells), -each.line, len(each.cells)))
    if best.line > first:
        logger.warning("Took line %d of %s for its header, and left out what is above it", best.line, quote(name))
    return best
