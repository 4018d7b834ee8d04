"""Whether a replica holds the run's state, and if it does not, why.

STALE --Welcomed--> SYNCING --Verified--> IN_SYNC
  ^                    |                     |
  +------ a Reason ----+---------------------+
"""

import enum
from dataclasses import dataclass, replace


class State(enum.Enum):
    # The replica does not hold the run's state, so incoming commits are not queued for it.
    STALE = enum.auto()
    # The state is being loaded and checked, and commits are kept meanwhile.
    SYNCING = enum.auto()
    IN_SYNC = enum.auto()


class Cause(enum.Enum):
    """The reasons for being stale that need no details."""

    NOT_FINITE = enum.auto()
    DRIFTED = enum.auto()
    TOO_FAR_BEHIND = enum.auto()
    # The run has abandoned this replica's steps, by a rollback or in favour of another leader's history.
    ROLLED_BACK = enum.auto()
    OUTWEIGHED = enum.auto()
    # The run no longer has the updates that follow this replica's step.
    MOVED_ON = enum.auto()


@dataclass(frozen=True)
class FingerprintMismatch:
    what: str
    step: int


@dataclass(frozen=True)
class StepFailed:
    step: int
    error: type[BaseException]


@dataclass(frozen=True)
class DownloadFailed:
    error: BaseException


Reason = Cause | FingerprintMismatch | StepFailed | DownloadFailed


@dataclass(frozen=True)
class AskedForState:
    """The replica is about to be replaced. If that is interrupted, it stays stale."""


@dataclass(frozen=True)
class Welcomed:
    """The leader has answered this peer's hello."""

    # Whether this is the answer that `AskedForState` waits for.
    was_asked_for: bool
    # Whether the leader cannot bring the replica up to date with updates alone, and two reasons why that may be.
    needs_state: bool
    was_rolled_back: bool
    is_forked: bool


@dataclass(frozen=True)
class Restoring:
    """A leader is loading one of its own checkpoints."""


@dataclass(frozen=True)
class Verified:
    """The replica has passed a fingerprint, or holds the state that the run goes on from."""


@dataclass(frozen=True)
class WeightsBroke:
    """The shared weights are not finite. A peer that can roll the run back stays in it, in order to do so."""

    can_roll_back: bool


Event = Reason | AskedForState | Welcomed | Restoring | Verified | WeightsBroke


@dataclass(frozen=True)
class Sync:
    state: State = State.STALE
    reason: Reason | None = None
    # Whether the replica matches the run, but the run's weights are not finite.
    diverged: bool = False

    @property
    def in_sync(self) -> bool:
        return self.state is State.IN_SYNC

    @property
    def is_stale(self) -> bool:
        return self.state is State.STALE

    def after(self, event: Event) -> "Sync":
        """Return the state after an event, which is `self` if the event changes nothing."""
        match event:
            case Verified():
                return Sync(State.IN_SYNC, diverged=self.diverged)
            case Restoring():
                return Sync(State.SYNCING)
            case AskedForState():
                return Sync(State.STALE, self.reason)
            case Welcomed():
                return self._after_welcome(event)
            case WeightsBroke() | FingerprintMismatch() | Cause.DRIFTED if not self.in_sync:
                # A replica that is being loaded gets a check of its own at the end.
                return self
            case WeightsBroke(can_roll_back):
                return replace(self, diverged=True) if can_roll_back else Sync(State.STALE, Cause.NOT_FINITE)
            case _:
                return Sync(State.STALE, event)

    def _after_welcome(self, welcome: Welcomed) -> "Sync":
        if welcome.was_asked_for:
            # The leader may turn out to have the same broken weights, so that reason is remembered.
            return Sync(State.SYNCING, self.reason if self.reason is Cause.NOT_FINITE else None)
        if welcome.needs_state and welcome.was_rolled_back:
            return Sync(State.STALE, Cause.ROLLED_BACK)
        if welcome.needs_state and (not self.is_stale or self.reason is Cause.OUTWEIGHED):
            return Sync(State.STALE, Cause.OUTWEIGHED if welcome.is_forked else Cause.MOVED_ON)
        return self
