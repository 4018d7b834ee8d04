"""Metrics as a CSV file, with a line for each step."""

import contextlib
import csv
import io
import json
from collections.abc import Iterable
from pathlib import Path

from hivetrain.display import as_cell
from hivetrain.durable import replace_text, set_aside
from hivetrain.loggers.generations import Generations
from hivetrain.loggers.generations_csv import append_generations, cut_generations
from hivetrain.loggers.sink import Row, Source

_Line = dict[str, object]


class CsvSink:
    """New steps are appended. The file is written afresh for a new column, a late score or a rollback."""

    def __init__(self, source: Source) -> None:
        prefix = "" if source.role == "coordinator" else f"{source.role}-"
        self._path = source.folder / f"{prefix}metrics.csv"
        self._generations_path = source.folder / f"{prefix}generations.csv"
        self._columns = ["step"]
        self._last_step = -1
        try:
            lines = self._read()
        except (ValueError, KeyError, TypeError, csv.Error):
            # As when a spreadsheet has saved it in a form of its own.
            set_aside(self._path, f"{self._path.name}.old")
            self._columns, lines = ["step"], {}
        if source.role == "coordinator":
            self._add_missing(lines, source.folder / "metrics.jsonl")
        self._rewrite(lines)

    def _add_missing(self, lines: dict[int, _Line], record: Path) -> None:
        """A kill loses the rows that were waiting for this thread, which the run's own record has."""
        for text in record.read_bytes().splitlines() if record.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                row = {str(as_cell(name)): value for name, value in json.loads(text).items() if value is not None}
                lines[row["step"]] = lines.get(row["step"], {}) | row
                self._columns += [name for name in row if name not in self._columns]

    def write(self, rows: list[Row]) -> None:
        new: dict[int, _Line] = {}
        for row in rows:
            new.setdefault(int(row["step"]), {}).update({str(as_cell(name)): value for name, value in row.items()})
        names = dict.fromkeys(name for line in new.values() for name in line)
        if min(new) > self._last_step and names.keys() <= set(self._columns):
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._as_text(new[step] for step in sorted(new)))
            self._last_step = max(new)
            return
        lines = self._read()
        self._columns += [name for name in names if name not in self._columns]
        self._rewrite(lines | {step: lines.get(step, {}) | line for step, line in new.items()})

    def write_generations(self, generations: Generations) -> None:
        append_generations(self._generations_path, generations)

    def rewind(self, step: int) -> None:
        cut_generations(self._generations_path, step)
        if step < self._last_step:
            self._rewrite({number: line for number, line in self._read().items() if number <= step})

    def close(self) -> None:
        """It holds no file open."""

    def _read(self) -> dict[int, _Line]:
        text = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else ""
        # A kill may have left half a line.
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        self._columns += [name for name in reader.fieldnames or () if name not in self._columns]
        return {int(line["step"]): dict(line) for line in reader}

    def _rewrite(self, lines: dict[int, _Line]) -> None:
        heading: _Line = {name: name for name in self._columns}
        replace_text(self._path, self._as_text([heading, *(lines[step] for step in sorted(lines))]))
        self._last_step = max(lines, default=-1)

    def _as_text(self, lines: Iterable[_Line]) -> str:
        csv.DictWriter(text := io.StringIO(), self._columns, lineterminator="\n", extrasaction="ignore").writerows(
            lines
        )
        return text.getvalue()
