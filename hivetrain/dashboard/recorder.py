"""Updates and saves the dashboard's state in a thread of its own, so that no step waits for either."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from hivetrain.dashboard.event_detector import EventDetector, Memory
from hivetrain.dashboard.events import Event
from hivetrain.dashboard.state import DashboardState, LatestOverview
from hivetrain.dashboard.storage import Storage
from hivetrain.errors import HivetrainError
from hivetrain.protocol.overview import TRAINING_PHASES, Overview
from hivetrain.storage.commit_log import CommitLog

logger = logging.getLogger(__name__)

_MEMORY_FILE, _CONTRIBUTIONS_FILE = "memory.json", "contributions.npz"
# An overview of many peers takes the leader's loop a while, so it is asked for less often.
_LEAST_PAUSE, _PAUSE_A_PEER = 1.0, 0.002
# The time that each turn may spend reading the log, so that summing a long log does not slow training.
_SECONDS_FOR_THE_LOG = 0.25
_SECONDS_BETWEEN_SAVES = 60.0
_EXIT_SECONDS = 10.0


@dataclass(frozen=True)
class Source:
    """A coordinator's place in a live run. `overview` gives None while no leader answers."""

    peer_id: str
    log: CommitLog
    overview: Callable[[], Overview | None]
    leads: Callable[[], bool]
    is_finished: Callable[[], bool]


def _has_time_left() -> Callable[[], bool]:
    deadline = time.monotonic() + _SECONDS_FOR_THE_LOG
    return lambda: time.monotonic() < deadline


class Recorder:
    def __init__(self, state: DashboardState, storage: Storage) -> None:
        self._state, self._storage = state, storage
        self._detector = EventDetector(Memory())
        self._source: Source | None = None
        # Held while the log or its sums are in use, since the coordinator also reads the log in `let_go`, then closes
        # it.
        self._reading = threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._is_closing = self._has_warned = False
        self._saved_revision, self._saved_at = 0, time.monotonic()
        self._thread = threading.Thread(target=self._run, name="hivetrain-recorder", daemon=True)

    def follow(self, source: Source) -> None:
        self._source, self._state.stage = source, "following"
        self._wake.set()
        if self._thread.ident is None:
            self._thread.start()

    def let_go(self, source: Source) -> None:
        with self._reading:
            self._source, self._state.stage = None, "stopping"
            # The last steps may have come since the last turn, and the log is about to close.
            self._state.contributions.follow(source.log, _has_time_left())
        if (last := self._last_overview(source)) is not None:
            self._post(lambda: self._see(last))

    def _last_overview(self, source: Source) -> Overview | None:
        """Take a final overview. A standby does not ask the leader, since one that is gone would hold up the exit."""
        if source.leads():
            with contextlib.suppress(HivetrainError):
                return source.overview()
        elif source.is_finished() and (latest := self._state.latest) is not None:
            step, samples = source.log.head.step, source.log.ledger.samples
            return latest.run.model_copy(update={"phase": "finished", "step": step, "total_samples": samples})
        return None

    def note(self, event: Event) -> None:
        self._post(lambda: self._add_if_new(event))

    def unlink(self, url: str) -> None:
        self._post(lambda: self._state.events.unlink_push(url))

    def note_rollback(self, event: Event, rollbacks: int) -> None:
        """Call it before the run's rollback count reaches `rollbacks`, or the overview would report the rollback
        first.
        """

        def add() -> None:
            self._detector.memory.rollbacks = rollbacks
            self._state.events.add(event)

        self._post(add)

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        if self._thread.ident is not None:
            self._thread.join(_EXIT_SECONDS)

    def _post(self, job: Callable[[], None]) -> None:
        self._inbox.put(job)
        if self._source is None:
            self._wake.set()

    def _run(self) -> None:
        self._survive(self._load)
        while not self._is_closing:
            self._wake.clear()
            self._survive(self._take_turn)
            peers = len(latest.run.peers) if (latest := self._state.latest) else 0
            if not self._is_closing:
                self._wake.wait(max(_LEAST_PAUSE, _PAUSE_A_PEER * peers))
        self._survive(self._take_turn)
        self._survive(self._save_the_rest)

    def _survive(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # whatever the dashboard does, training goes on
            logger.debug("The dashboard's recorder failed", exc_info=True)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The dashboard may be out of date (%r); training goes on", error)

    def _load(self) -> None:
        self._state.events.load()
        with self._reading:
            self._state.contributions.load(self._storage.read(_CONTRIBUTIONS_FILE))
        with contextlib.suppress(ValueError):
            self._detector = EventDetector(Memory.model_validate_json(self._storage.read(_MEMORY_FILE)))

    def _take_turn(self) -> None:
        state, source, run, last_id = self._state, self._source, None, self._state.events.last_id
        if source is not None:
            # The peer may close meanwhile.
            with contextlib.suppress(HivetrainError):
                run = source.overview()
        # Run these after taking the overview, so that any rollback that it shows has been noted with its cause.
        while not self._inbox.empty():
            self._inbox.get()()
        with self._reading:
            if source is not None and source is self._source:
                if run is not None:
                    self._see(run)
                state.stage = "no_leader" if run is None else "following"
                state.contributions.follow(source.log, _has_time_left())
        state.events.save()
        if state.events.last_id != last_id:
            self._save_memory()
        if time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
            self._save_the_rest()

    def _see(self, run: Overview) -> None:
        for event in self._detector.read(run, time.time()):
            self._state.events.add(event)
        if run.phase not in TRAINING_PHASES:
            self._state.idle_at = time.time()
        known = self._detector.memory.peers
        self._state.latest = LatestOverview(run, {peer: each.last_seen for peer, each in known.items()})

    def _add_if_new(self, event: Event) -> None:
        # A restart repeats the last push to make sure of it, which is not a new event.
        earlier = self._state.events.newest(1, ("push", "rollback")) if event.kind == "push" else []
        if not any((each.text, each.url) == (event.text, event.url) for each in earlier):
            self._state.events.add(event)

    def _save_memory(self) -> None:
        self._storage.replace(_MEMORY_FILE, self._detector.memory.model_dump_json().encode())

    def _save_the_rest(self) -> None:
        contributions, self._saved_at = self._state.contributions, time.monotonic()
        self._save_memory()
        if contributions.revision == self._saved_revision:
            return
        with self._reading:
            revision, content = contributions.revision, contributions.to_bytes()
        if self._storage.replace(_CONTRIBUTIONS_FILE, content):
            self._saved_revision = revision
