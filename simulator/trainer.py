"""A training loop and its accumulator, after `swarm/accumulator.py` and `Participant.step`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hivetrain.protocol.commit import Head, Share
from hivetrain.protocol.member import Seal

if TYPE_CHECKING:
    from simulator.peer import Peer

# So that rounds also open back to back, and micro-batches end in the middle of one.
_QUICK_BATCH_CHANCE = 0.15


@dataclass
class Tally:
    base_step: int = 0
    samples: int = 0
    positions: list[tuple[int, int]] = field(default_factory=list)
    # The weights that each micro-batch was really computed on, which no message tells.
    computed_on: list[Head] = field(default_factory=list)


class Trainer:
    def __init__(self, peer: "Peer") -> None:
        self.position = 0
        self.pending = Tally()
        self.sealed_round = 0
        # With `overlap`: the step to wait for, because the round after it is full.
        self.held_for = 0
        self._peer = peer
        self._settings = peer.world.scenario.settings
        self._limit = self._settings.staleness_limit
        self._awaited_step = self._next_parent = 0
        self._in_flight: object | None = None
        # The step that `step()` is waiting to apply, once it knows which.
        self._waiting_for: int | None = None

    @property
    def waiting_samples(self) -> int:
        return self.pending.samples if self.pending.base_step >= self._next_parent - self._limit else 0

    def discard(self) -> None:
        """The weights are about to be replaced."""
        self.pending, self._in_flight, self._waiting_for = Tally(), None, 0

    def skip_to(self, position: int) -> None:
        """An earlier process of this peer got that far, so what this one holds may have been seen."""
        if self.pending.positions and self.pending.positions[0][0] < position:
            self.pending = Tally()
        self.position = max(self.position, position)
        self.wake()

    def set_awaited(self, step: int, has_uploaded: bool) -> None:
        self._awaited_step, self._next_parent = step, step + has_uploaded
        self.held_for = min(self.held_for, step)

    def seal(self, order: Seal) -> tuple[Share, list[Head]] | None:
        pending, self.pending, self.sealed_round = self.pending, Tally(), order.plan.round
        if not (pending.samples and 0 <= order.parent_step - pending.base_step <= self._limit):
            return None
        share = Share(
            peer=self._peer.name,
            samples=pending.samples,
            weight=pending.samples,
            loss=None,
            positions=tuple(pending.positions),
            base_step=pending.base_step,
        )
        return share, pending.computed_on

    def wake(self) -> None:
        """Start the next micro-batch if `step()` would return now."""
        peer = self._peer
        if self._in_flight is not None or not peer.replica.in_sync or not peer.spec.trains:
            return
        step = peer.replica.head.step
        if self._waiting_for is None:
            filled = self.waiting_samples >= self._settings.round_samples
            if filled and self._awaited_step <= step:
                return
            overlaps = self._settings.overlap and not filled
            self._waiting_for = max(self._awaited_step - 1, self.held_for) if overlaps else self._awaited_step
        if step >= min(self._waiting_for, self._awaited_step):
            self._in_flight, self._waiting_for = object(), None
            draw = peer.world.chance.random
            seconds = peer.spec.batch_seconds * (0.1 * draw() if draw() < _QUICK_BATCH_CHANCE else 0.8 + 0.4 * draw())
            peer.clock.after(seconds, peer, self._finish_batch, self._in_flight, peer.replica.head)

    def _finish_batch(self, batch: object, base: Head) -> None:
        if batch is not self._in_flight:
            return
        self._in_flight, start = None, self.position
        self.position += self._peer.spec.batch_size
        if self._next_parent - base.step <= self._limit:
            if not self.waiting_samples:
                self.pending = Tally(base_step=base.step)
            self.pending.samples += self.position - start
            self.pending.positions.append((start, self.position))
            self.pending.computed_on.append(base)
        self._peer.membership.report()
        self.wake()
