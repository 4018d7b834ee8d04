"""Gives each logger a thread, so that its failures and delays stay its own."""

import contextlib
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from hivetrain import extras
from hivetrain.config.loggers import LoggerSettings
from hivetrain.loggers.csv_sink import CsvSink
from hivetrain.loggers.generations import Generations
from hivetrain.loggers.sink import Row, Sink, Source
from hivetrain.loggers.tensorboard_sink import TensorBoardSink
from hivetrain.loggers.wandb_sink import WandbSink

logger = logging.getLogger(__name__)

_MOST_WAITING = 100_000
# Generations are far larger than rows, so a logger that has fallen behind loses them first.
_MOST_WAITING_FOR_TEXT = 1000
EXIT_SECONDS = 30.0


def require_packages(settings: LoggerSettings) -> None:
    """Call it before training starts, while a missing package can still be an error."""
    if settings.wandb_project:
        extras.require("wandb", "--wandb_project")
    if settings.tensorboard:
        extras.require("tensorboard", "--tensorboard")


class Loggers:
    """No method raises, and only `close` waits."""

    def __init__(self, settings: LoggerSettings, source: Source) -> None:
        self._threads = []
        if project := settings.wandb_project:
            self._threads.append(_SinkThread("W&B", lambda: WandbSink(project, source, EXIT_SECONDS / 2)))
        if settings.tensorboard:
            self._threads.append(_SinkThread("TensorBoard", lambda: TensorBoardSink(source)))
        if settings.csv:
            self._threads.append(_SinkThread("CSV", lambda: CsvSink(source)))

    def log(self, values: Mapping[str, float | None]) -> None:
        for thread in self._threads:
            thread.send({name: value for name, value in values.items() if value is not None and math.isfinite(value)})

    def log_generations(self, generations: Generations) -> None:
        for thread in self._threads:
            thread.send(generations, _MOST_WAITING_FOR_TEXT)

    def rewind(self, step: int) -> None:
        for thread in self._threads:
            thread.send(step)

    def close(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for thread in self._threads:
            thread.waiting.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                logger.warning("%s did not finish in %.0f s, so it may lack the last steps", thread.label, EXIT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _SinkThread(threading.Thread):
    def __init__(self, label: str, make: Callable[[], Sink]) -> None:
        super().__init__(name="hivetrain-logger", daemon=True)
        self.label, self._make = label, make
        # A row, generations, a step to rewind to, or None at the end.
        self.waiting: queue.SimpleQueue[Row | Generations | int | None] = queue.SimpleQueue()
        self.start()

    def send(self, item: Row | Generations | int, most_waiting: int = _MOST_WAITING) -> None:
        if self.is_alive() and self.waiting.qsize() < most_waiting:
            self.waiting.put(item)

    def run(self) -> None:
        try:
            with contextlib.closing(self._make()) as sink:
                while self._pass_on(sink):
                    pass
        except Exception as error:  # noqa: BLE001 - whatever a logger does, training goes on
            logger.warning("%s logging stopped (%s); training goes on", self.label, " ".join(str(error).split()))

    def _pass_on(self, sink: Sink) -> bool:
        """All that waits, with neighbouring rows in one write. False at the end."""
        items = [self.waiting.get(), *(self.waiting.get() for _ in range(self.waiting.qsize()))]
        for _, group in itertools.groupby(items, type):
            alike = list(group)
            if rows := [item for item in alike if isinstance(item, dict)]:
                sink.write(rows)
            elif steps := [item for item in alike if isinstance(item, int)]:
                sink.rewind(min(steps))
            for item in alike:
                if isinstance(item, Generations):
                    sink.write_generations(item.escaped())
        return None not in items
