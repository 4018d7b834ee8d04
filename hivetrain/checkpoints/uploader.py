"""Pushes checkpoints to the Hub or a bucket from a background thread, so that training never waits for it.

It retries without `tenacity`, because between tries a newer checkpoint, a withdrawal or an exit changes what is due.
"""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from hivetrain.checkpoints.header import Checkpoint
from hivetrain.errors import CheckpointError

logger = logging.getLogger(__name__)

_LONGEST_BACKOFF = 300.0
_LONGEST_BACKOFF_AT_EXIT = 8.0
_BASE_EXIT_SECONDS = 60.0
_SLOWEST_BYTES_PER_SECOND = 1e6


def _seconds_to_push(checkpoints: list[Checkpoint]) -> float:
    return _BASE_EXIT_SECONDS + sum(each.size for each in checkpoints) / _SLOWEST_BYTES_PER_SECOND


class Destination(Protocol):
    place: str
    rollbacks: int

    @property
    def name(self) -> str: ...

    def holds(self, checkpoint: Checkpoint) -> bool: ...

    def way_to_push(self, checkpoint: Checkpoint) -> str: ...

    def push(self, checkpoint: Checkpoint) -> bool:
        """Upload, or return False if a later one is there. Raises CheckpointError, perhaps with a `retry_after`."""


class Uploader:
    """At most one checkpoint is in upload and one waits: a newer one takes the waiting one's place.

    `on_pushed` is called in the uploader's thread, with the step of each checkpoint that has arrived.
    """

    def __init__(
        self,
        destination: Destination,
        interval: float = 0.0,
        first_backoff: float = 1.0,
        on_pushed: Callable[[int], None] = lambda step: None,
    ) -> None:
        self.destination = destination
        self._on_pushed = on_pushed
        self._interval = interval
        self._first_backoff = first_backoff
        self._changed = threading.Condition()
        self._waiting: Checkpoint | None = None
        self._uploading: Checkpoint | None = None
        self._withdrawn: Checkpoint | None = None
        self._last_submitted: Checkpoint | None = None
        self._failures = 0
        self._interval_ends = self._backoff_ends = self._requested_delay_ends = 0.0
        self._exit_deadline: float | None = None
        self._thread = threading.Thread(target=self._run, name="hivetrain-upload", daemon=True)
        self._thread.start()

    def submit(self, checkpoint: Checkpoint) -> None:
        with self._changed:
            self._waiting = self._last_submitted = checkpoint
            self._changed.notify()

    def submit_if_nobody_does(self, checkpoint: Checkpoint) -> None:
        """Wait for as long as another coordinator may need to push the checkpoint, and submit it if it has not come."""
        seconds = _seconds_to_push([checkpoint])
        logger.info("Waiting up to %.0f s for the leader to push step %d", seconds, checkpoint.progress.step)
        deadline, pause = time.monotonic() + seconds, self._first_backoff
        while not self.destination.holds(checkpoint):
            if (left := deadline - time.monotonic()) <= 0:
                return self.submit(checkpoint)
            time.sleep(min(left, pause := 1.5 * pause))

    def withdraw(self) -> None:
        """Drop the checkpoint that waits, and do not try the one in upload again."""
        with self._changed:
            self._waiting, self._withdrawn = None, self._uploading

    def folders_in_use(self) -> set[Path]:
        """The checkpoint folders that pruning must spare. Until the next `submit`, this set can only shrink."""
        with self._changed:
            return {checkpoint.folder for checkpoint in self._unpushed()}

    def close(self, timeout: float | None = None) -> bool:
        """Push what is left, whatever the interval, and tell whether that worked within `timeout`.

        The default is a minute, and a second for each megabyte.
        """
        with self._changed:
            left = self._unpushed()
            if timeout is None:
                timeout = _seconds_to_push(left)
            if left:
                step = left[-1].progress.step
                logger.info("Waiting up to %.0f s for step %d to reach %s", timeout, step, self.destination.place)
            self._exit_deadline = time.monotonic() + timeout
            self._interval_ends = self._backoff_ends = 0.0
            self._failures = 0
            self._changed.notify()
        self._thread.join(timeout)
        with self._changed:
            return not self._unpushed()

    def failure(self) -> CheckpointError:
        """Return the error to report after `close` has failed."""
        with self._changed:
            last, destination = self._last_submitted, self.destination
        assert last is not None
        return CheckpointError(f"{last.folder} is not on {destination.place}; {destination.way_to_push(last)}")

    def _unpushed(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in (self._uploading, self._waiting) if checkpoint is not None]

    def _run(self) -> None:
        destination = self.destination
        while checkpoint := self._take():
            try:
                if destination.push(checkpoint):
                    logger.info(
                        "Pushed step %d to %s on %s", checkpoint.progress.step, destination.name, destination.place
                    )
                    self._on_pushed(checkpoint.progress.step)
            except CheckpointError as error:
                self._failed(checkpoint, error)
            else:
                self._done()

    def _take(self) -> Checkpoint | None:
        """Wait until a checkpoint is due. None ends the thread."""
        with self._changed:
            while True:
                now = time.monotonic()
                due = max(now, self._interval_ends, self._backoff_ends, self._requested_delay_ends)
                if self._exit_deadline is not None and (self._waiting is None or due >= self._exit_deadline):
                    return None
                if self._waiting is not None and due == now:
                    self._uploading, self._waiting = self._waiting, None
                    return self._uploading
                self._changed.wait(None if self._waiting is None else min(due - now, _LONGEST_BACKOFF))

    def _done(self) -> None:
        with self._changed:
            self._uploading, self._withdrawn, self._failures = None, None, 0
            if self._exit_deadline is None:
                self._interval_ends = time.monotonic() + self._interval

    def _failed(self, checkpoint: Checkpoint, error: CheckpointError) -> None:
        retry_after = getattr(error, "retry_after", 0.0)
        with self._changed:
            self._uploading = None
            if checkpoint is self._withdrawn:
                self._withdrawn = None
                return
            self._waiting = self._waiting or checkpoint
            longest = _LONGEST_BACKOFF if self._exit_deadline is None else _LONGEST_BACKOFF_AT_EXIT
            backoff = min(self._first_backoff * 2 ** min(self._failures, 20), longest)
            self._failures += 1
            self._backoff_ends = time.monotonic() + backoff
            self._requested_delay_ends = time.monotonic() + retry_after
        logger.warning(
            "Cannot push step %d to %s (%s); it is safe on disk, and the next try is at least %.0f s away",
            checkpoint.progress.step,
            self.destination.name,
            error,
            max(backoff, retry_after),
        )
