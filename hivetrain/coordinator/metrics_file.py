"""`metrics.jsonl`: one line a step, in order, whatever kills and rollbacks came between."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.durable import replace_text
from hivetrain.errors import CheckpointError

logger = logging.getLogger(__name__)


class MetricsFile:
    """Call one of the two `resume` methods before `append`: a kill may have left half a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten = bytearray()

    def resume(self) -> int | None:
        """Drop torn lines, and return the last step that has a line."""
        lines = self._read()
        self._rewrite([lines[step] for step in sorted(lines)])
        return max(lines, default=None)

    def resume_at(self, step: int, trusted_step: int, from_log: Callable[[int], StepMetrics]) -> list[StepMetrics]:
        """Leave exactly the lines of steps 1 to `step`, and return those that had to be added.

        Lines after `trusted_step` may come from a history that was rolled back, so they must agree with the log.
        """
        lines, added = self._read(), []
        for number in range(1, step + 1):
            if number in lines and number <= trusted_step:
                continue
            try:
                logged = from_log(number)
            except CheckpointError:
                continue  # a log that was lost begins again at a checkpoint
            line = lines.get(number, {})
            # The log does not know the speed.
            if line != asdict(replace(logged, samples_per_second=line.get("samples_per_second"))):
                lines[number] = asdict(logged)
                added.append(logged)
        self._rewrite([lines[number] for number in range(1, step + 1) if number in lines])
        return added

    def append(self, metrics: StepMetrics) -> None:
        """Never raises for a full disk: the line waits in memory, and goes out with a later one."""
        failing = bool(self._unwritten)
        self._unwritten += _encode(asdict(metrics)).encode()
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


def _encode(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"
