"""Groups a stock hivemind run's DHT records, which hold each peer's latest step only, into whole steps."""

from collections.abc import Collection, Mapping

from hivetrain.coordinator.step_metrics import StepMetrics, finite, total_speed
from hivetrain.swarm import PeerMetrics


class StepAggregator:
    """Returns each step once and in order, summarised from that step's records alone."""

    def __init__(self, last_step: int | None = None) -> None:
        self.last_step = -1 if last_step is None else last_step
        self._open: dict[int, dict[str, PeerMetrics]] = {}
        self._peer_steps: dict[str, int] = {}

    def add(self, reading: Mapping[str, PeerMetrics]) -> list[StepMetrics]:
        """Take one reading of the DHT, and return the steps that it completes."""
        records = {peer: record for peer, record in reading.items() if _counts_are_valid(record)}
        if not records:
            return []
        self._peer_steps = {peer: record.step for peer, record in records.items()}
        # A step stays open for one more reading, since peers publish it at slightly different times.
        seen_before = list(self._open)
        for peer, record in records.items():
            if record.step > self.last_step:
                self._open.setdefault(record.step, {})[peer] = record
        completed = self._close_through(max(filter(self._is_over, seen_before), default=-1))
        furthest = max(self._peer_steps.values())
        self._open = {step: records for step, records in self._open.items() if step <= furthest}
        return completed

    def flush(self) -> list[StepMetrics]:
        """Close the open steps that at least half of the peers have reached. Call it before exiting."""
        steps = sorted(self._peer_steps.values())
        return self._close_through(steps[len(steps) // 2]) if steps else []

    def _is_over(self, step: int) -> bool:
        # A dead peer's record lingers for minutes, so a peer that moves on also ends the step that it left.
        nobody_is_behind = min(self._peer_steps.values()) >= step
        return nobody_is_behind or any(self._peer_steps.get(peer, -1) > step for peer in self._open[step])

    def _close_through(self, last: int) -> list[StepMetrics]:
        steps = sorted(step for step in self._open if step <= last)
        self.last_step = max([self.last_step, *steps])
        return [_summarise(step, self._open.pop(step).values()) for step in steps]


def _counts_are_valid(record: PeerMetrics) -> bool:
    return all(0 <= count < 2**63 for count in (record.step, record.samples_accumulated, record.mini_steps))


def _summarise(step: int, records: Collection[PeerMetrics]) -> StepMetrics:
    return StepMetrics(
        step=step,
        loss=_mean_loss(records),
        samples=sum(record.samples_accumulated for record in records),
        alive_peers=len(records),
        bytes_sent=None,
        learning_rate=None,
        samples_per_second=total_speed(record.samples_per_second for record in records),
    )


def _mean_loss(records: Collection[PeerMetrics]) -> float | None:
    """Each peer's mean over its mini-steps, weighted by its samples, since batch sizes differ."""
    usable = [record for record in records if record.mini_steps > 0 and finite(record.loss) is not None]
    if not usable:
        return None
    weights = [record.samples_accumulated for record in usable]
    if not any(weights):
        weights = [record.mini_steps for record in usable]
    total = sum(record.loss / record.mini_steps * weight for record, weight in zip(usable, weights, strict=True))
    return finite(total / sum(weights))
