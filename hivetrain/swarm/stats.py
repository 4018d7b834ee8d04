"""What one process has given to its run."""

import time
from dataclasses import dataclass, field

from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit


@dataclass
class WorkStats:
    peer: str
    settings: RunSettings
    tokens: int = 0
    # This process's committed samples, the steps that had any of them, and everyone's samples in the steps it saw.
    samples: int = 0
    steps: int = 0
    run_samples: int = 0
    # The samples that the run credited to this peer before those that are counted here.
    earlier_samples: int = 0
    # The time spent outside `step()`: in forward and backward passes, and in whatever else the caller does.
    computing_seconds: float = 0.0
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None

    def count(self, commit: Commit) -> None:
        own = sum(share.samples for share in commit.shares if share.peer == self.peer)
        self.samples += own
        self.tokens += sum(share.tokens(self.settings) for share in commit.shares if share.peer == self.peer)
        self.steps += own > 0
        self.run_samples += commit.samples

    def dropped_samples(self, credited: int) -> int:
        """How many of this peer's committed samples the run has since undone, if it now credits `credited`."""
        return max(0, self.earlier_samples + self.samples - credited)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    @property
    def share_of_run(self) -> float:
        return self.samples / max(1, self.run_samples)
