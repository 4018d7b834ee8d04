"""`generations.jsonl`: a line for each evaluation that has sample generations, in the order of their steps."""

import contextlib
import json
import logging
from collections.abc import Container, Iterator
from pathlib import Path

from hivetrain.loggers import Generations

logger = logging.getLogger(__name__)


class GenerationsFile:
    """Only the newest line is held in memory. Call `resume` before `append`: a kill may have left half a line."""

    def __init__(self, path: Path) -> None:
        self.newest: Generations | None = None
        self._path = path
        self._has_warned = False

    def resume(self, steps: Container[int]) -> None:
        """Cut the file after its last whole line that belongs to one of `steps`."""
        self.newest, end = None, 0
        with self._warning(), contextlib.suppress(FileNotFoundError), self._path.open("r+b") as file:
            for line in file:
                if (generations := _decode(line)) is not None and generations.step in steps:
                    self.newest, end = generations, file.tell()
            file.truncate(end)

    def append(self, generations: Generations) -> None:
        self.newest = generations
        with self._warning(), self._path.open("ab", buffering=0) as file:
            end, line = file.tell(), _encode(generations)
            if file.write(line) < len(line):
                # Half a line would spoil the next one too.
                file.truncate(end)
                raise OSError("the disk is full")

    @contextlib.contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Cannot write %s (%s), so it may lack lines; training goes on", self._path, error)


def _encode(generations: Generations) -> bytes:
    return json.dumps({"step": generations.step, "generations": generations.as_dicts()}).encode() + b"\n"


def _decode(line: bytes) -> Generations | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        fields = json.loads(line)
        pairs = [(str(each["prompt"]), str(each["completion"])) for each in fields["generations"]]
        if line.endswith(b"\n") and isinstance(fields["step"], int):
            return Generations(fields["step"], pairs)
    return None
