"""What each logger is given, and what it must do."""

from pathlib import Path
from typing import NamedTuple, Protocol

from hivetrain.loggers.generations import Generations

# Finite numbers by name, with `step` among them. A step may have a second row, with its held-out scores.
Row = dict[str, float]


class Source(NamedTuple):
    run_id: str
    peer_id: str
    folder: Path
    # Keeps a trainer's files apart from those of a coordinator in the same folder.
    role: str = "coordinator"


class Sink(Protocol):
    """It is made, used and closed in one thread of its own, so it may block or raise."""

    def write(self, rows: list[Row]) -> None: ...

    def write_generations(self, generations: Generations) -> None:
        """The texts have no control codes but line breaks and tabs. They may look like markup or formulas."""

    def rewind(self, step: int) -> None:
        """Later steps are of a history that the run has left."""

    def close(self) -> None: ...
