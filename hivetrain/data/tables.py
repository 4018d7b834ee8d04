"""Takes the text out of each row of a CSV or TSV file, as spreadsheets and scripts write them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hivetrain.config.base import quote
from hivetrain.data.records import LONGEST_RECORD, find_column, lines_of, refusal

logger = logging.getLogger(__name__)

_LINES_BEFORE_A_HEADER = 50
_DELIMITERS = ",;\t|"
# For a file of one column, whose commas a spreadsheet that writes semicolons has not quoted.
_NO_DELIMITER = "\x1f"
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    text_at: int


def from_csv(blocks: Iterable[str], name: str, column: str) -> Iterator[str]:
    lines = lines_of(blocks, name)
    top = list(itertools.islice(lines, _LINES_BEFORE_A_HEADER))
    if not "".join(top).strip():
        return
    header, last_line = _find_header(top, name, column), ""
    width, body = len(header.cells), itertools.chain(top[header.line :], lines)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    given = (last_line := each for each in (_keep_bare_quotes(body, width) if header.delimiter == "\t" else body))
    rows = csv.reader(given, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + rows.line_num + 1
        try:
            if (row := next(rows, None)) is None:
                return
        except csv.Error as error:
            raise refusal(name, line, f"a stray or unclosed quote ({error})", 'write a quote in a cell as ""') from None
        cells = [cell.strip() for cell in row]
        # Joined exports repeat their header.
        if cells == header.cells or not "".join(cells).strip(_DELIMITERS):
            continue
        cause = f"{len(cells)} cells, where the header has {width}"
        if any(cells[width:]) or len(cells) <= header.text_at:
            raise refusal(name, line, cause, f"quote a cell that holds {quote(header.delimiter)}, or remove the line")
        if len(cells) < width and not last_line.endswith("\n"):
            raise refusal(name, line, cause, "the file seems cut short, so fetch it again")
        yield row[header.text_at].rstrip(" ")


def _keep_bare_quotes(lines: Iterable[str], width: int) -> Iterator[str]:
    """Most TSV has no quoting. A quote opens a cell of several lines only if what follows is not a row itself."""
    is_in_a_cell = False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        if is_in_a_cell or '"' not in line:
            is_in_a_cell ^= bool(line.count('"') % 2)
        elif line.count("\t") == width - 1 and (not following or following.count("\t") == width - 1):
            text = line.removesuffix("\n")
            line = "\t".join(map(_as_quoted, text.split("\t"))) + line[len(text) :]
        else:
            is_in_a_cell = any(cell.startswith('"') and cell.count('"') % 2 for cell in line.split("\t"))
        yield line


def _as_quoted(cell: str) -> str:
    is_bare = cell.startswith('"') and not _WELL_QUOTED.fullmatch(cell)
    return '"' + cell.replace('"', '""') + '"' if is_bare else cell


def _find_header(top: list[str], name: str, column: str) -> _Header:
    """A title may hold the column's name, and so may a row."""
    best: _Header | None = None
    for number, line in enumerate(top, 1):
        found = _as_header(number, line, column)
        if found is None or _continues_a_table(found, top):
            continue
        if best is None or (_filled(found) > _filled(best) and not any(map(_NUMBER.fullmatch, found.cells))):
            best = found
    number, line = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    if best is None:
        cause = f"no header with a column {quote(column)} in {quote(line.strip())} or the lines after it"
        raise refusal(name, number, cause, "set --text_column, add a header, or remove what is above it")
    if best.line > number:
        logger.warning("Took line %d of %s for its header, and left out what is above it", best.line, quote(name))
    return best


def _as_header(number: int, line: str, column: str) -> _Header | None:
    splits = {delimiter: _cells(line, delimiter) for delimiter in (_NO_DELIMITER, *_DELIMITERS)}
    for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
        if (index := find_column(cells, column)) is not None:
            return _Header(number, delimiter, cells, index)
    return None


def _continues_a_table(header: _Header, top: list[str]) -> bool:
    """Whether a full row of its width stands above it, with no blank line between."""
    above = itertools.takewhile(any, (_cells(line, header.delimiter) for line in reversed(top[: header.line - 1])))
    return any(len(cells) == len(header.cells) > 1 and all(cells) for cells in above)


def _filled(header: _Header) -> int:
    return sum(map(bool, header.cells))


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])]
