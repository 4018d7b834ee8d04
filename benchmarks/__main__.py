"""python -m benchmarks --data FILE [ROW ...]: runs the rows in turn, and prints a table of medians and ratios."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    chat_rows,
    coordinator_rows,
    cost_rows,
    data_rows,
    expert_rows,
    fault_rows,
    links,
    plan_rows,
    rows,
    shard_rows,
    state_rows,
    stranger_rows,
    strategy_rows,
    task_rows,
    token_rows,
)
from benchmarks.corpus import GCIDE
from benchmarks.rows import Bench

ROWS = rows.ROWS | fault_rows.ROWS | strategy_rows.ROWS | task_rows.ROWS | stranger_rows.ROWS | plan_rows.ROWS
ROWS |= expert_rows.ROWS | data_rows.ROWS | cost_rows.ROWS | state_rows.ROWS | coordinator_rows.ROWS | shard_rows.ROWS
ROWS |= token_rows.ROWS | chat_rows.ROWS
SHAPED_ROWS = rows.SHAPED_ROWS | fault_rows.SHAPED_ROWS | strategy_rows.SHAPED_ROWS | plan_rows.SHAPED_ROWS
SHAPED_ROWS |= cost_rows.SHAPED_ROWS | state_rows.SHAPED_ROWS | token_rows.SHAPED_ROWS
GCIDE_ROWS = {*token_rows.ROWS, "home_links", "slower_stock"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--data", type=Path, required=True, help="the reference text, tiny Shakespeare")
    parser.add_argument("--repeats", type=int, default=3, help="trials behind each median on loopback")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    if not arguments.data.is_file() or arguments.repeats < 1:
        parser.error("--data must name a text file, and --repeats be at least 1")
    bench = Bench(str(arguments.data.resolve()), arguments.repeats)
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "hivemind", "hivetrain"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}\n")
    print("| Work | hivetrain | Compared with | Ratio |\n|---|---|---|---|", flush=True)
    for name in arguments.rows or ROWS:
        if name in SHAPED_ROWS and (reason := links.why_unavailable()):
            print(f"| {name} | skipped: {reason} | | |")
            continue
        if name in GCIDE_ROWS and not GCIDE.exists():
            print(f"| {name} | skipped: install Debian's dict-gcide | | |")
            continue
        for line in ROWS[name](bench):
            print("| " + " | ".join(line) + " |", flush=True)


if __name__ == "__main__":
    main()
