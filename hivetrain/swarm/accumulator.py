"""Holds a trainer's micro-batches from `step()` until a round *seals* them, that is, encodes them as its parts."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import MAX_LOSS, MAX_POSITION_RANGES, Batches, Share, Statement, pack_bits
from hivetrain.protocol.member import Seal
from hivetrain.protocol.messages import Deal, HeldSamples
from hivetrain.protocol.ranges import Ranges, Spans
from hivetrain.protocol.wire import Payload, digest
from hivetrain.replica.replica import Replica
from hivetrain.strategies.base import MicroBatch, UnsendableError
from hivetrain.swarm.dealt_samples import DealtSamples
from hivetrain.swarm.deferred import DeferredExecutor
from hivetrain.swarm.inbox import Inbox

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 60.0
# The first micro-batches also warm up, and so may be late on any machine.
_DROPS_WITHOUT_WARNING = 2


def piece_sizes(samples: int, ranks: int) -> list[int]:
    """How a micro-batch is divided among a peer's ranks. Only the run's last may be uneven."""
    return [samples // ranks + (rank < samples % ranks) for rank in range(ranks)]


@dataclass
class PendingWork:
    """The micro-batches that wait for a seal."""

    base_step: int = 0
    samples: int = 0
    padding: int = 0
    weight: float = 0.0
    loss_sum: float = 0.0
    loss_weight: float = 0.0
    positions: list[tuple[int, int]] = field(default_factory=list)
    batches: list[Batches] = field(default_factory=list)
    ahead: set[int] = field(default_factory=set)

    def has_room_for(self, spans: Spans, is_validated: bool) -> bool:
        return max(len(self.positions) + len(spans), (len(self.batches) + 2) * is_validated) <= MAX_POSITION_RANGES

    def note_batches(self, new: Batches, is_ahead: bool) -> None:
        """Record how micro-batches were cut. This is done in every run, since a restarted founder may add a
        validator.
        """
        is_alike = bool(self.batches) and (self.batches[-1].size, self.batches[-1].step) == (new.size, new.step)
        is_alike = is_alike and is_ahead == (len(self.batches) - 1 in self.ahead)
        self.batches.append(new._replace(number=new.number + self.batches.pop().number) if is_alike else new)
        if is_ahead:
            self.ahead.add(len(self.batches) - 1)

    def count(self, batch: MicroBatch, spans: Spans) -> None:
        self.samples += batch.samples
        self.padding += batch.padding
        self.weight += batch.weight
        if batch.loss is not None and abs(batch.loss) < MAX_LOSS / 2:
            self.loss_sum += batch.loss * batch.weight
            self.loss_weight += batch.weight
        for start, stop in spans:
            follows_on = bool(self.positions) and self.positions[-1][1] == start
            self.positions.append((self.positions.pop()[0] if follows_on else start, stop))

    def share(self, peer: str, dealt: bool, bytes_sent: int, is_validated: bool) -> Share:
        return Share(
            peer=peer,
            samples=self.samples,
            weight=self.weight,
            loss=self.loss_sum / self.loss_weight if self.loss_weight else None,
            positions=tuple(self.positions),
            dealt=dealt,
            padding=self.padding,
            base_step=self.base_step,
            bytes_sent=bytes_sent,
            batches=tuple(self.batches[:MAX_POSITION_RANGES]) if is_validated else (),
            ahead=tuple(sorted(self.ahead)[:MAX_POSITION_RANGES]) if is_validated else (),
        )


class Accumulator:
    """Holds finished micro-batches. The caller adds and the encoder seals, never at once, under the inbox's lock."""

    def __init__(
        self, peer: str, replica: Replica, inbox: Inbox, deferred: DeferredExecutor, encoder: Executor
    ) -> None:
        # Seals run in this executor, since they take too long for the event loop.
        self.encoder = encoder
        # A loop that draws its own samples counts them in `position`. hivetrain's trainer gets its samples in `dealt`.
        self.position = 0
        self.dealt: DealtSamples | None = None
        # The samples of seals whose statements the leader has not been sent yet.
        self._unsent: deque[Ranges] = deque()
        # Each of a peer's ranks computes a piece of a micro-batch.
        self.ranks = 1
        self.pending = PendingWork()
        self.sealed_round = 0
        self.failed_batches = 0
        # Whether the leader has allowed the micro-batch that is being computed to be late.
        self.may_be_late = False
        # Whether a seal has found that this peer's local weights are not finite.
        self.was_unsendable = False
        self._peer = peer
        self._replica = replica
        self._inbox = inbox
        self._deferred = deferred
        self._work = replica.work
        self._adding = False
        self._seals = self._last_seal = 0
        self._sealed_weight = 0.0
        self._offered = self._too_late = 0
        self._warned: dict[str, float] = {}

    def add(self, batch: MicroBatch, settings: RunSettings, seconds: float) -> bool:
        """Add the parameters' gradients, which took `seconds`, unless they are late. Returns whether they are
        finite.
        """
        with self._inbox.changed:
            spans = batch.indices.spans if batch.indices else ((self.position, self.position + batch.samples),)
            self.position += batch.samples
        if batch.weight == 0:
            self._give_up(batch)
            return True
        gradients = self._replica.gradients.take()
        self.failed_batches = self.failed_batches + 1 if gradients is None else 0
        if gradients is None:
            self._warn("Dropped a micro-batch whose gradients are not finite; check the data and the learning rate")
            self._give_up(batch)
        elif all(gradient is None for gradient in gradients):
            self._warn("step() found no gradients; call backward() before it")
            self._give_up(batch)
        elif (pending := self._claim(spans, settings, seconds)) is not None:
            added = False
            try:
                self._replica.buffers.capture(is_first_of_a_step=not pending.samples)
                self._work.add(gradients, batch, pending.weight, settings)
                added = True
            finally:
                with self._inbox.changed:
                    self._adding = False
                    if added:
                        pending.count(batch, spans)
                        for size in piece_sizes(batch.samples, self.ranks):
                            if size:
                                pending.note_batches(
                                    Batches(1, size, self._replica.step), self._replica.strategy.is_ahead
                                )
                        if self.dealt is not None and pending is self.pending:
                            self.dealt.finish(Ranges(spans))
                    else:
                        # An error has left the work half done.
                        self.pending = PendingWork()
                    self._inbox.changed.notify_all()
        return gradients is not None

    def _give_up(self, batch: MicroBatch) -> None:
        with self._inbox.changed:
            if self.dealt is not None and batch.indices:
                self.dealt.fail(batch.indices)

    def _claim(self, spans: Spans, settings: RunSettings, seconds: float) -> PendingWork | None:
        inbox, step, staleness_limit = self._inbox, self._replica.step, settings.staleness_limit
        # Work that is late without permission may be a large share of a step, so it may be only one step late.
        most_late = min(1, staleness_limit) if settings.has_quotas and not self.may_be_late else staleness_limit
        self._offered += 1
        with inbox.changed:
            self._wait_for_seals()
            if not inbox.sync.in_sync or self._seals:
                return None
            if self.dealt is not None and not self.dealt.unfinished.covers(Ranges(spans)):
                # The leader has recalled these samples.
                return None
            if (late := inbox.awaited_step - step) > most_late:
                self._too_late += late > 1
                # Any busy machine drops a few micro-batches, so warn only if it happens often.
                if late > 1 and self._too_late > max(_DROPS_WITHOUT_WARNING, self._offered / 4):
                    self._warn(
                        "Dropped a micro-batch that took %.2f s, in which the run made %d steps of %.2f s; "
                        "lower batch_size_per_step, or ask the organiser to raise %s",
                        *(seconds, late, seconds / late),
                        "target_batch_size" if settings.has_quotas else "max_staleness",
                    )
                return None
            if inbox.next_parent - step > staleness_limit:
                return None
            if not self.waiting_samples(staleness_limit) or not self.pending.has_room_for(spans, settings.is_validated):
                self.pending = PendingWork(base_step=step)
            self._adding = True
            return self.pending

    def _wait_for_seals(self) -> None:
        """Wait until no seal is pending, running deferred ones in this thread. Call it holding the inbox's lock."""
        inbox = self._inbox
        while self._seals and inbox.error is None:
            if not self._deferred.has_jobs:
                inbox.changed.wait()
                continue
            inbox.changed.release()
            try:
                self._deferred.run_jobs()
            finally:
                inbox.changed.acquire()

    def _warn(self, text: str, *values: object) -> None:
        if self._inbox.clock() - self._warned.get(text, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned[text] = self._inbox.clock()
            logger.warning(text, *values)

    @property
    def round_being_sealed(self) -> int:
        """The round that is being sealed, or 0 if none is."""
        return self._last_seal if self._seals else 0

    @property
    def holds_work(self) -> bool:
        """Whether any micro-batch is yet to be encoded. Once it is false, only `add` can bring one."""
        with self._inbox.changed:
            return bool(self.pending.samples or self._seals)

    def waiting_samples(self, staleness_limit: int) -> int:
        """The samples that a round has yet to seal, and that are fresh enough for it."""
        with self._inbox.changed:
            fresh = self.pending.base_step >= self._inbox.next_parent - staleness_limit
            return self.pending.samples if fresh and not self._seals else 0

    def discard(self) -> None:
        with self._inbox.changed:
            self.pending, self.failed_batches, self.was_unsendable = PendingWork(), 0, False

    def receive(self, deal: Deal) -> None:
        with self._inbox.changed:
            if self.dealt is not None:
                self.dealt.receive(deal)
                self.pending = PendingWork() if deal.recalls else self.pending
                self._inbox.changed.notify_all()

    def holding(self, staleness_limit: int) -> HeldSamples | None:
        """Report the samples that this peer holds. Work too old for any round is dropped first, to be dealt again."""
        with self._inbox.changed:
            if self.dealt is None:
                return None
            if self.pending.samples and not (self._adding or self._seals or self.waiting_samples(staleness_limit)):
                self.pending = PendingWork()
            sealed = (span for samples in self._unsent for span in samples.spans)
            return self.dealt.report(Ranges([*self.pending.positions, *sealed]))

    def statement_sent(self) -> None:
        """Call it once for each seal, when its result has gone to the leader."""
        with self._inbox.changed:
            self._unsent.popleft()

    def lost_leader(self) -> None:
        with self._inbox.changed:
            self.sealed_round = 0
            if self.dealt is not None:
                self.dealt.lost_leader()

    def skip_to(self, position: int) -> None:
        """Continue this peer's own samples from `position`, since the run has the earlier ones already."""
        with self._inbox.changed:
            if self.dealt is None and self.pending.positions and self.pending.positions[0][0] < position:
                self.pending = PendingWork()
            self.position = max(self.position, position)
            self._inbox.changed.notify_all()

    def expect_seal(self, round_number: int) -> None:
        """From now until `seal` returns, a finished micro-batch waits, and then counts toward the next round."""
        with self._inbox.changed:
            self._seals, self._last_seal = self._seals + 1, round_number

    def seal(
        self,
        order: Seal,
        parts: Sequence[range],
        settings: RunSettings,
        bytes_sent: int,
        emit: Callable[[int, Payload, float], None],
    ) -> Statement | None:
        """Encode the work part by part. Returns None if there is none that the round may take."""
        inbox, plan = self._inbox, order.plan
        try:
            with inbox.changed:
                inbox.changed.wait_for(lambda: not self._adding)
                pending, self.pending, self.sealed_round = self.pending, PendingWork(), plan.round
                self._unsent.append(Ranges(pending.positions))
                if plan.flush and not pending.samples:
                    pending = PendingWork(base_step=self._replica.step, positions=[(self.position, self.position)])
                fresh = 0 <= order.parent_step - pending.base_step <= settings.staleness_limit
                if not (pending.positions and fresh and inbox.sync.in_sync):
                    return None
            if not (pending.samples or self._work.has_progress(order)):
                return None
            if plan.flush and (plan.dense or not pending.samples):
                # Most of a flush's progress is from earlier rounds, so the previous seal's weight is added.
                pending.weight = (pending.weight + self._sealed_weight) or 1.0
            else:
                self._sealed_weight = pending.weight
            hashes, share = [], pending.share(self._peer, self.dealt is not None, bytes_sent, settings.is_validated)
            for part, payload in enumerate(self._work.encode(order, parts, share, settings)):
                emit(part, payload, pending.weight)
                hashes.append(digest(payload))
            for part, payload in enumerate(self._replica.buffers.seal(plan.buffers, share), len(parts)):
                emit(part, payload, float(max(pending.samples, 1)))
                hashes.append(digest(payload))
            return Statement(
                parent=plan.parent.hash,
                round=plan.round,
                share=share,
                touched=pack_bits(self._work.touched),
                parts_hash=digest(b"".join(hashes)),
            )
        except UnsendableError:
            self.was_unsendable = True
            self._warn("Left out this peer's local steps, whose weights are not finite; check the learning rate")
            return None
        finally:
            with inbox.changed:
                self._seals -= 1
                inbox.changed.notify_all()
