"""All that the dashboard knows. The coordinator and the recorder write it, and the server reads it."""

from dataclasses import dataclass, field
from typing import Literal

from hivetrain.dashboard.contributions import Contributions
from hivetrain.dashboard.events import EventLog
from hivetrain.dashboard.history import History
from hivetrain.loggers import Generations
from hivetrain.protocol.overview import Overview

# A monitor is `watching`. While the coordinator is `following`, the leader's overview says how the run is.
Stage = Literal["starting", "watching", "following", "no_leader", "stopping"]
# Who can use an address.
Reach = Literal["machine", "network", "internet"]


@dataclass(frozen=True)
class JoinCommand:
    command: str
    reach: Reach
    needs_invitation: bool


@dataclass(frozen=True, eq=False)
class LatestOverview:
    """An overview, with the Unix time at which each peer was last heard from."""

    run: Overview
    last_seen: dict[str, float | None]


@dataclass
class DashboardState:
    run_id: str
    events: EventLog
    history: History = field(default_factory=History)
    contributions: Contributions = field(default_factory=Contributions)
    # The newest sample generations, as they are shown, and a number that rises whenever they are replaced.
    generations: Generations | None = None
    generations_revision: int = 0
    stage: Stage = "starting"
    # This coordinator's peer id.
    peer_id: str | None = None
    join: JoinCommand | None = None
    latest: LatestOverview | None = None
    # When the history last grew, by this machine's clock, since a commit's time is by the leader's.
    stepped_at: float | None = None
    # When the run was last seen not to be training, so that a pause is not taken for a slow step.
    idle_at: float | None = None
    # When a page last asked, by the monotonic clock.
    polled_at: float | None = None

    @property
    def phase(self) -> str:
        if self.latest is not None and (self.stage == "following" or self.latest.run.phase == "finished"):
            return self.latest.run.phase
        return "starting" if self.stage == "following" else self.stage

    @property
    def final_revision(self) -> int | None:
        """None until the run has finished. It then rises with whatever comes late, such as the last push."""
        if self.phase != "finished":
            return None
        return self.history.revision + self.contributions.revision + self.generations_revision + self.events.last_id
