"""`metrics.jsonl`: one line a step, in order, whatever kills and rollbacks came between."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.durable import replace_text
from hivetrain.errors import CheckpointError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

logger = logging.getLogger(__name__)

_SCORE_PREFIX = "eval_"


class MetricsFile:
    """Call `resume`, `resume_at` or `keep_through` before `append`: a kill may have left half a line.

    Each of those passes the lines that it leaves in the file to `on_resume`.
    """

    def __init__(self, path: Path, on_resume: Callable[[list[dict[str, Any]]], None] | None = None) -> None:
        self._path = path
        self._on_resume = on_resume
        self._unwritten = bytearray()
        # Lines that are held back, because the first of them waits for its scores.
        self._held: list[dict[str, Any]] = []

    def resume(self) -> int | None:
        """Drop torn lines, and return the last step that has a line."""
        lines = self._read()
        self._resume_with([lines[step] for step in sorted(lines)])
        return max(lines, default=None)

    def resume_at(self, step: int, trusted_step: int, from_log: Callable[[int], StepMetrics]) -> list[StepMetrics]:
        """Leave exactly the lines up to `step`, and return those that had to be added.

        Lines after `trusted_step` may come from a history that was rolled back, so they must agree with the log.
        """
        self.release({})
        lines, added = self._read(), []
        for number in range(1, step + 1):
            if number in lines and number <= trusted_step:
                continue
            try:
                logged = from_log(number)
            except CheckpointError:
                continue  # a log that was lost begins again at a checkpoint
            # The log knows neither the speed nor the scores.
            line = {key: value for key, value in lines.get(number, {}).items() if not key.startswith(_SCORE_PREFIX)}
            if {"epoch": None, **line} != asdict(replace(logged, samples_per_second=line.get("samples_per_second"))):
                lines[number] = asdict(logged)
                added.append(logged)
        self._resume_with([lines[number] for number in range(step + 1) if number in lines])
        return added

    def keep_through(self, step: int) -> None:
        """Drop the lines after `step`. This is for a process that has no commit log to repair them from."""
        self.release({})
        self._resume_with([line for number, line in sorted(self._read().items()) if number <= step])

    def _resume_with(self, lines: list[dict[str, Any]]) -> None:
        self._rewrite(lines)
        if self._on_resume is not None:
            self._on_resume(lines)

    def held_out_losses(self) -> dict[int, float]:
        losses = {step: line.get(f"{_SCORE_PREFIX}loss") for step, line in self._read().items()}
        return {step: loss for step, loss in losses.items() if isinstance(loss, float)}

    def append(self, metrics: "DataclassInstance", awaits_scores: bool = False) -> None:
        """A line that awaits scores is held back, with those after it, until `release`."""
        if awaits_scores or self._held:
            self._held.append(asdict(metrics))
        else:
            self._write([asdict(metrics)])

    def release(self, scores: dict[str, float]) -> None:
        if self._held:
            held, self._held = self._held, []
            self._write([held[0] | _keyed(scores), *held[1:]])

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        """Add scores to the line that awaits them or, by rewriting the file, to one that has been written."""
        if self._held:
            return self.release(scores)
        try:
            lines = self._read()
            if step in lines:
                lines[step] |= _keyed(scores)
                self._rewrite([lines[number] for number in sorted(lines)])
        except CheckpointError as error:
            logger.warning("%s", error)

    def _write(self, lines: list[dict[str, Any]]) -> None:
        """Never raises for a full disk: the lines wait in memory, and go out with later ones."""
        failing = bool(self._unwritten)
        self._unwritten += "".join(map(_encode, lines)).encode()
        try:
            self._flush()
        except OSError as error:
            if not failing:
                logger.warning("Cannot write %s (%s); its lines will follow once that works", self._path, error)

    def _flush(self) -> None:
        with self._path.open("ab", buffering=0) as file:
            whole, written = file.tell(), 0
            try:
                while written < len(self._unwritten):
                    written += file.write(self._unwritten[written:])
            except OSError:
                file.truncate(whole)  # leave no half line
                raise
        self._unwritten.clear()

    def _read(self) -> dict[int, dict[str, Any]]:
        lines = {}
        for text in self._text().splitlines():
            try:
                line = json.loads(text, parse_constant=lambda _: None)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                lines[line["step"]] = line
        return lines

    def _text(self) -> str:
        try:
            return self._path.read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise CheckpointError(f"cannot read {self._path} ({error.strerror}): check its permissions") from None

    def _rewrite(self, lines: list[dict[str, Any]]) -> None:
        text = "".join(map(_encode, lines))
        if text != self._text():
            try:
                replace_text(self._path, text)
            except OSError as error:
                raise CheckpointError(
                    f"cannot write {self._path} ({error.strerror}): check the disk's space and permissions"
                ) from None


def scored_steps(lines: list[dict[str, Any]]) -> set[int]:
    return {line["step"] for line in lines if any(key.startswith(_SCORE_PREFIX) for key in line)}


def _keyed(scores: dict[str, float]) -> dict[str, float]:
    return {f"{_SCORE_PREFIX}{name}": score for name, score in scores.items()}


def _encode(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"
