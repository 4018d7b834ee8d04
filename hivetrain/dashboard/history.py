"""The lines of `metrics.jsonl` as columns in memory, thinned on request to as many points as a chart can show."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hivetrain.dashboard.columns import Floats, listed, number, ratio

PHASES = ("idle_seconds", "computing_seconds", "encoding_seconds", "exchanging_seconds")
_AVERAGED = ("loss", "alive_peers", "learning_rate", *PHASES)
_SUMMED = ("bytes_sent", "bytes_saved")
_COLUMNS = ("step", "time", "samples", "samples_per_second", "eval_loss", *_AVERAGED, *_SUMMED)

Line = Mapping[str, Any]


class History:
    """Safe to use from any thread. Lines come in the order of their steps, of which some may be missing."""

    def __init__(self) -> None:
        # Rises with every change.
        self.revision = 0
        self._lock = threading.Lock()
        self._table: Floats = np.empty((len(_COLUMNS), 0))
        self._length = 0

    def replace(self, lines: Sequence[Line]) -> None:
        table = _table_of(lines)
        with self._lock:
            self._table, self._length = table, len(lines)
            self.revision += 1

    def append(self, line: Line) -> None:
        with self._lock:
            if self._length == self._table.shape[1]:
                self._table = np.pad(self._table, ((0, 0), (0, max(256, self._length // 2))))
            self._table[:, self._length] = [_as_float(line.get(name)) for name in _COLUMNS]
            self._length += 1
            self.revision += 1

    def score(self, step: int, loss: float) -> None:
        columns = self._columns()
        columns["eval_loss"][columns["step"] == step] = loss
        with self._lock:
            self.revision += 1

    def _columns(self) -> dict[str, Floats]:
        """Return views of the columns. They stay valid without the lock, because a stored step is never moved."""
        with self._lock:
            return dict(zip(_COLUMNS, self._table[:, : self._length], strict=True))

    def latest(self) -> dict[str, float | None]:
        """Return the last step's values, the last known held-out loss, and the sums over the run."""
        columns = self._columns()
        values = {name: number(column[-1]) if len(column) else None for name, column in columns.items()}
        scored = np.flatnonzero(np.isfinite(columns["eval_loss"]))
        for key, name in (("eval_step", "step"), ("eval_loss", "eval_loss")):
            values[key] = number(columns[name][scored[-1]]) if len(scored) else None
        for name in ("samples", *_SUMMED):
            values[f"total_{name}"] = None if np.isnan(columns[name]).all() else number(np.nansum(columns[name]))
        return values

    def series(self, first: int, last: int | None, points: int) -> dict[str, Any]:
        """At most `points` points, each for `steps_per_point` steps, and placed at the last of them."""
        whole = self._columns()
        start, stop = np.searchsorted(whole["step"], [first, math.inf if last is None else last + 1])
        columns = {name: column[start:stop] for name, column in whole.items()}
        groups = _Groups(columns["step"], points)
        busy = np.sum([columns[name] for name in PHASES[1:]], axis=0)
        # Prefer the speed measured from commits. A monitor has only the speeds that peers claim.
        committed = ratio(groups.sum(np.where(np.isnan(busy), np.nan, columns["samples"])), groups.sum(busy))
        values = {
            "step": columns["step"][groups.ends],
            "time": columns["time"][groups.ends],
            **{name: groups.mean(columns[name]) for name in _AVERAGED},
            # The extremes are kept, so that one bad step in a hundred thousand still shows.
            "loss_min": np.fmin.reduceat(columns["loss"], groups.starts),
            "loss_max": np.fmax.reduceat(columns["loss"], groups.starts),
            "samples_per_second": np.where(np.isnan(committed), groups.mean(columns["samples_per_second"]), committed),
            **{f"total_{name}": _running_sum(whole[name])[start:stop][groups.ends] for name in _SUMMED},
        }
        scored = np.isfinite(columns["eval_loss"])
        steps, losses = columns["step"][scored], columns["eval_loss"][scored]
        kept = _Groups(steps, points).ends if len(steps) > points else slice(None)
        return {
            "steps_per_point": groups.width,
            **{name: listed(column) for name, column in values.items()},
            "held_out": {"step": listed(steps[kept]), "loss": listed(losses[kept])},
        }


class _Groups:
    """Runs of neighbouring steps. Their bounds are multiples of a power of two, so they hold still as steps come."""

    def __init__(self, steps: Floats, most: int) -> None:
        self.width = 1
        while len(steps) and (steps[-1] - 1) // self.width - (steps[0] - 1) // self.width >= most:
            self.width *= 2
        numbers = np.floor((steps - 1) / self.width)
        self.starts = np.flatnonzero(np.diff(numbers, prepend=-math.inf))
        self.ends = np.flatnonzero(np.diff(numbers, append=math.inf))

    def sum(self, values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.add.reduceat(np.where(np.isnan(values), 0, values), self.starts)

    def mean(self, values: Floats) -> Floats:
        return ratio(self.sum(values), np.add.reduceat(~np.isnan(values), self.starts, dtype=np.float64))


def _running_sum(values: Floats) -> Floats:
    return values if np.isnan(values).all() else np.nancumsum(values)


def _table_of(lines: Sequence[Line]) -> Floats:
    table = np.empty((len(_COLUMNS), len(lines)))
    for row, name in zip(table, _COLUMNS, strict=True):
        values = [line.get(name) for line in lines]
        try:
            row[:] = values
        except (TypeError, ValueError, OverflowError):  # somebody has edited the file
            row[:] = [_as_float(value) for value in values]
    return table


def _as_float(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan
