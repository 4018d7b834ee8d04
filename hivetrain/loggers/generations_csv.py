"""Sample generations as a CSV file, with a line for each."""

import csv
import re
from pathlib import Path

from hivetrain.display import as_cell
from hivetrain.loggers.generations import COLUMNS, Generations


def append_generations(path: Path, generations: Generations) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        if not file.tell():
            writer.writerow(COLUMNS)
        writer.writerows([generations.step, *map(as_cell, pair)] for pair in generations.pairs)


def cut_generations(path: Path, last_step: int) -> None:
    """Drop the rows of later steps, and any half line that a kill has left. No cell holds a line break."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        for line in file:
            if not line.endswith(b"\n") or ((step := re.match(rb"\d+", line)) and int(step[0]) > last_step):
                file.truncate(file.tell() - len(line))
                break
