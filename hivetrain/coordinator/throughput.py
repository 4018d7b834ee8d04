"""The run's speed, from the records that its members publish in the DHT."""

import logging
import threading
from collections.abc import Set
from typing import Self

from hivetrain.coordinator.step_metrics import total_speed
from hivetrain.errors import HivetrainError
from hivetrain.swarm import DhtMetrics

logger = logging.getLogger(__name__)


class Throughput:
    """Reads on its own thread, since a DHT lookup can take seconds."""

    def __init__(self, dht_metrics: DhtMetrics, period: float) -> None:
        self._dht_metrics = dht_metrics
        self._period = period
        self._speeds: dict[str, float] = {}
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._poll, name="hivetrain-throughput", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def samples_per_second(self, members: Set[str]) -> float | None:
        """Counts only `members`: anyone can publish a record, and a record outlives its peer."""
        speeds = self._speeds
        return total_speed(speeds[peer] for peer in members if peer in speeds)

    def _poll(self) -> None:
        while not self._stopped.is_set():
            try:
                self._speeds = {peer: record.samples_per_second for peer, record in self._dht_metrics.read().items()}
            except HivetrainError as error:
                self._speeds = {}
                logger.debug("Cannot read the DHT's metrics: %s", error)
            self._stopped.wait(self._period)
