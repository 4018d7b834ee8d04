"""What a coordinator sees of its dashboard."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, Self

from hivetrain.config.dashboard import DashboardSettings
from hivetrain.dashboard.events import Event, EventLog
from hivetrain.dashboard.history import Line
from hivetrain.dashboard.recorder import Recorder, Source
from hivetrain.dashboard.redaction import redact
from hivetrain.dashboard.server import Server
from hivetrain.dashboard.state import DashboardState, JoinCommand
from hivetrain.dashboard.storage import Storage
from hivetrain.loggers import Generations

logger = logging.getLogger(__name__)

# A page asks every two seconds, or every three in a hidden tab. One that is open gets time to fetch the final figures.
_LAST_LOOK_SECONDS = 5.0

P = ParamSpec("P")


def _harmless(method: Callable[Concatenate["Dashboard", P], None]) -> Callable[Concatenate["Dashboard", P], None]:
    @functools.wraps(method)
    def guarded(self: "Dashboard", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            if self.url is not None:
                method(self, *args, **kwargs)
        except Exception as error:  # noqa: BLE001 - whatever the dashboard does, training goes on
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The dashboard may be out of date (%r); training goes on", error)

    return guarded


class Dashboard:
    """Takes its port when it is made, so that a mistake shows before any training. No later call raises.

    With `--dashboard false`, it does nothing and `url` is None.
    """

    def __init__(self, settings: DashboardSettings, folder: Path, run_id: str) -> None:
        storage = Storage(folder)
        self._state = DashboardState(run_id, EventLog(storage))
        self._recorder = Recorder(self._state, storage)
        self._server = Server(settings, self._state) if settings.dashboard else None
        self.url = self._server.url if self._server else None
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._recorder.close()
            polled_at = self._state.polled_at
            if self._state.phase == "finished" and polled_at and time.monotonic() < polled_at + _LAST_LOOK_SECONDS:
                time.sleep(_LAST_LOOK_SECONDS)
        finally:
            if self._server is not None:
                self._server.close()

    @_harmless
    def watch(self) -> None:
        """Start for `--monitor_only`, which has steps but no overview."""
        self._state.stage = "watching"
        logger.info("The dashboard is at %s", self.url)

    @contextlib.contextmanager
    def following(self, source: Source, join: JoinCommand) -> Iterator[None]:
        """Follow a live run for the length of the block. Leave the block before the peer closes."""
        self._follow(source, join)
        try:
            yield
        finally:
            self._let_go(source)

    @_harmless
    def _follow(self, source: Source, join: JoinCommand) -> None:
        if self._state.peer_id is None:
            logger.info("The dashboard is at %s", self.url)
        self._state.peer_id, self._state.join = source.peer_id, join
        step = source.log.head.step
        self._recorder.note(Event(time=time.time(), step=step, kind="start", text="This coordinator started"))
        self._recorder.follow(source)

    @_harmless
    def _let_go(self, source: Source) -> None:
        self._recorder.let_go(source)

    @_harmless
    def restore(self, lines: Sequence[Line]) -> None:
        """Replace the history so far with these lines."""
        self._state.history.replace(lines)

    @_harmless
    def add_step(self, line: Line) -> None:
        self._state.history.append(line)
        self._state.stepped_at = time.time()

    @_harmless
    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self._state.history.score(step, scores)

    @_harmless
    def show_generations(self, generations: Generations | None) -> None:
        """Show these in place of any others."""
        self._state.generations = generations and generations.map(redact).escaped()
        self._state.generations_revision += 1

    @_harmless
    def saved(self, step: int) -> None:
        self._recorder.note(Event(time=time.time(), step=step, kind="checkpoint", text=f"Saved checkpoint {step:,}"))

    @_harmless
    def pushed(self, step: int, url: str) -> None:
        """Note that the Hub has a checkpoint. Any thread may call it."""
        text = f"Checkpoint {step:,} is on the Hub"
        self._recorder.note(Event(time=time.time(), step=step, kind="push", text=text, url=url))

    @_harmless
    def deleted_from_hub(self, url: str) -> None:
        """Remove the link from the event of a push that the Hub no longer has. Any thread may call it."""
        self._recorder.unlink(url)

    @_harmless
    def rolling_back(self, step: int, target: int, cause: str, rollbacks: int) -> None:
        """Call it before the rollback is carried out. `rollbacks` includes this one."""
        text = f"Rolled back from step {step:,} to step {target:,}, {cause}"
        self._recorder.note_rollback(Event(time=time.time(), step=target, kind="rollback", text=text), rollbacks)
