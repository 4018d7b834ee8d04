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
_COLUMNS = ("step", "time", "samples", "samples_per_second", *_AVERAGED, *_SUMMED)
_SCORE_PREFIX = "eval_"

Line = Mapping[str, Any]
# Each held-out score's values by step. They are no columns, since a task may have many and few steps have any.
_Scores = dict[str, dict[int, float]]


class History:
    """Safe to use from any thread. Lines come in the order of their steps, of which some may be missing."""

    def __init__(self) -> None:
        # Rises with every change.
        self.revision = 0
        self._lock = threading.Lock()
        self._table: Floats = np.empty((len(_COLUMNS), 0))
        self._length = 0
        self._scores: _Scores = {}

    def replace(self, lines: Sequence[Line]) -> None:
        table, scores = _table_of(lines), _Scores()
        for line in lines:
            _add_scores(scores, line)
        with self._lock:
            self._table, self._length, self._scores = table, len(lines), scores
            self.revision += 1

    def append(self, line: Line) -> None:
        with self._lock:
            if self._length == self._table.shape[1]:
                self._table = np.pad(self._table, ((0, 0), (0, max(256, self._length // 2))))
            self._table[:, self._length] = [_as_float(line.get(name)) for name in _COLUMNS]
            self._length += 1
            _add_scores(self._scores, line)
            self.revision += 1

    def score(self, step: int, scores: Mapping[str, float]) -> None:
        with self._lock:
            _add_scores(self._scores, {"step": step} | {_SCORE_PREFIX + name: each for name, each in scores.items()})
            self.revision += 1

    def _columns(self) -> dict[str, Floats]:
        """Return views of the columns. They stay valid without the lock, because a stored step is never moved."""
        with self._lock:
            return dict(zip(_COLUMNS, self._table[:, : self._length], strict=True))

    def latest(self) -> dict[str, Any]:
        """Return the last step's values, the last known value of each held-out score, and the sums over the run."""
        columns = self._columns()
        values: dict[str, Any] = {name: number(column[-1]) if len(column) else None for name, column in columns.items()}
        with self._lock:
            newest = {name: max(by_step.items()) for name, by_step in self._scores.items()}
        values["scores"] = {name: {"step": step, "value": number(value)} for name, (step, value) in newest.items()}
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
        with self._lock:
            by_name = {name: by_step.copy() for name, by_step in self._scores.items()}
        scores = {name: _score_series(by_step, first, last, points) for name, by_step in by_name.items()}
        loss = scores.get("loss", {"step": [], "value": []})
        return {
            "steps_per_point": groups.width,
            **{name: listed(column) for name, column in values.items()},
            "held_out": {"step": loss["step"], "loss": loss["value"]},
            "held_out_scores": scores,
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


def _add_scores(scores: _Scores, line: Line) -> None:
    for key in line:
        if key.startswith(_SCORE_PREFIX) and math.isfinite(value := _as_float(line[key])):
            scores.setdefault(key.removeprefix(_SCORE_PREFIX), {})[line["step"]] = value


def _score_series(by_step: dict[int, float], first: int, last: int | None, points: int) -> dict[str, list[Any]]:
    steps = sorted(step for step in by_step if first <= step and (last is None or step <= last))
    if len(steps) > points:
        steps = [steps[end] for end in _Groups(np.array(steps, dtype=np.float64), points).ends]
    return {"step": steps, "value": [number(by_step[step]) for step in steps]}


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
