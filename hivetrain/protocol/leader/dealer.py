"""The leader's division of the data, so that each sample of an epoch is trained on once.

Samples are numbered through all epochs. Each trainer has a long stretch of an epoch *reserved* for it, which keeps it
to a few shards, and is *dealt* a few micro-batches of that at a time. Only the leader knows of a reservation, so a
trainer that has run out can be given half of another's without a message.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Statement
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.messages import Deal, HeldSamples, Notice
from hivetrain.protocol.ranges import Ranges

Messages = list[tuple[str, Deal | Notice]]

_ALL_SAMPLES = Ranges([(0, 2**61)])
_SAMPLES_OF_ENDLESS_DATA = 2**48
# A trainer whose samples are this scattered gets no more until some are committed.
_MOST_SPANS = 512


@dataclass
class _Trainer:
    # The step and the time at which it last finished a micro-batch, or had none to do.
    active_step: int
    active_at: float
    reserved: Ranges = field(default_factory=Ranges)
    # The samples that the trainer may name in a statement.
    dealt: Ranges = field(default_factory=Ranges)
    # Samples for another trainer, because this one got no usable gradient from them or kept them too long.
    passed_on: Ranges = field(default_factory=Ranges)
    # The last deal's number, and its samples until the trainer has acknowledged it.
    serial: int = 0
    in_transit: Ranges | None = None
    unfinished: int = 0
    wanted: int = 0
    in_sync: bool = True
    # Whether the trainer has been told that there are no more samples for now.
    is_short: bool = False


class Dealer:
    def __init__(self, progress: DataProgress, epoch_samples: int | None, step: int) -> None:
        # The sample count at which the run ends, and the most samples that one trainer may hold.
        self.last_sample: float = math.inf
        self.most_held = 2**24
        self._start, self._samples, self._step = progress, progress.samples, step
        self._epoch_samples = epoch_samples or _SAMPLES_OF_ENDLESS_DATA
        self._used = Ranges(progress.used)
        self._free = _ALL_SAMPLES - self._used
        self._trainers: dict[str, _Trainer] = {}
        # The samples of statements that a commit may yet take, by peer and round.
        self._pending: dict[tuple[str, int], Ranges] = {}
        # The number of samples that are dealt, passed on or pending.
        self._outstanding = 0
        self._failed_once = Ranges()
        # Trainers whose `passed_on` is not empty, and those that held up the run's last samples.
        self._passing_on: set[str] = set()
        self._stalled: set[str] = set()

    @property
    def has_dealt_all(self) -> bool:
        """Whether every sample that the run still needs is with some trainer."""
        return self._samples + self._outstanding >= self.last_sample

    @property
    def is_drained(self) -> bool:
        """Whether all the run's remaining samples have been computed, so that waiting for a full step is pointless."""
        return self.has_dealt_all and not self._passing_on and not any(t.unfinished for t in self._trainers.values())

    def has_run_out(self, peer: str) -> bool:
        return (trainer := self._trainers.get(peer)) is not None and trainer.is_short and not trainer.unfinished

    def is_heard(self, peer: str) -> bool:
        """False if the trainer's last report was of work that has been taken back."""
        trainer = self._trainers.get(peer)
        return trainer is None or bool(trainer.dealt) or trainer.in_transit is None

    def reported(self, peer: str, holding: HeldSamples, in_sync: bool, now: float) -> Messages:
        held = Ranges(holding.held)
        if (trainer := self._trainers.get(peer)) is None:
            trainer = self._trainers[peer] = _Trainer(self._step, now)
            if not self._claim(trainer, held):
                return [self._recall(peer)]
        if holding.serial == trainer.serial:
            trainer.in_transit = None
        in_transit = trainer.in_transit or Ranges()
        dropped = trainer.dealt - held - in_transit
        trainer.dealt -= dropped
        failed = dropped & Ranges(holding.failed)
        self._release(trainer, dropped - failed)
        unfinished = min(holding.unfinished + len(in_transit), len(trainer.dealt))
        if unfinished < trainer.unfinished or not trainer.unfinished:
            trainer.active_step, trainer.active_at = self._step, now
        trainer.unfinished, trainer.wanted, trainer.in_sync = unfinished, holding.wanted * in_sync, in_sync
        return self._note_failure(peer, failed) + self._deal(peer)

    def _claim(self, trainer: _Trainer, held: Ranges) -> bool:
        """Let a trainer keep its samples after a reconnection or a change of leader, if nobody else has them."""
        room = min(self.most_held, self.last_sample - self._samples - self._outstanding)
        if held and (len(held) > room or not self._free.covers(held)):
            return False
        self._free -= held
        trainer.dealt, self._outstanding = held, self._outstanding + len(held)
        # Reserve the samples that follow, which are in the same shards, unless that would begin a new epoch.
        end = held.spans[-1][1] if held else 0
        if end % self._epoch_samples and (following := next((s for s in self._free.spans if s[0] == end), None)):
            self._reserve(trainer, self._within_its_epoch(following))
        return True

    def _release(self, trainer: _Trainer | None, samples: Ranges) -> None:
        """Make samples available again: to the same trainer if it is still here, since it has their shards."""
        self._outstanding -= len(samples)
        if trainer is not None:
            trainer.reserved |= samples
        else:
            self._free |= samples

    def _note_failure(self, peer: str, failed: Ranges) -> Messages:
        if not failed:
            return []
        trainer, hopeless = self._trainers[peer], failed & self._failed_once
        self._used, self._outstanding = self._used | hopeless, self._outstanding - len(hopeless)
        self._failed_once = (self._failed_once | failed) - hopeless
        trainer.passed_on |= failed - hopeless
        if trainer.passed_on:
            self._passing_on.add(peer)
        text = "the run skips samples that have twice given no finite gradient; check the data and the learning rate"
        return [(peer, Notice(text=text))] if hopeless else []

    def _deal(self, peer: str) -> Messages:
        trainer = self._trainers[peer]
        if not trainer.wanted or trainer.in_transit is not None:
            return []
        count = min(trainer.wanted, self.most_held - len(trainer.dealt))
        if len(trainer.dealt.spans) >= _MOST_SPANS or (peer in self._stalled and self._has_others(peer)):
            count = 0
        samples = self._take_passed_on(peer, count)
        for _ in range(_MOST_SPANS):
            if (lacking := int(min(count - len(samples), self.last_sample - self._samples - self._outstanding))) <= 0:
                break
            self._reserve_if_needed(trainer)
            more = Ranges([self._within_its_epoch(trainer.reserved.first_span)]).lowest(lacking)
            trainer.reserved, self._outstanding = trainer.reserved - more, self._outstanding + len(more)
            samples |= more
        if trainer.is_short and not samples:
            return []
        trainer.is_short = len(samples) < trainer.wanted
        trainer.dealt, trainer.unfinished = trainer.dealt | samples, trainer.unfinished + len(samples)
        trainer.serial, trainer.in_transit = trainer.serial + 1, samples
        ahead = trainer.reserved.first_span if trainer.reserved else None
        return [(peer, Deal(serial=trainer.serial, samples=samples.spans, is_short=trainer.is_short, ahead=ahead))]

    def _has_others(self, peer: str) -> bool:
        return any(its.in_sync and other not in (peer, *self._stalled) for other, its in self._trainers.items())

    def _take_passed_on(self, peer: str, count: int) -> Ranges:
        """Take samples that other trainers gave up.

        A trainer retries its own only if it is alone, so that a broken GPU cannot make the run skip data.
        """
        samples = Ranges()
        for other in sorted(self._passing_on):
            if other != peer or not self._has_others(peer):
                owner = self._trainers[other]
                samples |= owner.passed_on.lowest(count - len(samples))
                owner.passed_on -= samples
                if not owner.passed_on:
                    self._passing_on.remove(other)
        return samples

    def _epoch_of(self, samples: Ranges) -> int:
        return samples.first_span[0] // self._epoch_samples

    def _within_its_epoch(self, span: tuple[int, int]) -> tuple[int, int]:
        return span[0], min(span[1], (span[0] // self._epoch_samples + 1) * self._epoch_samples)

    def _reserve(self, trainer: _Trainer, span: tuple[int, int]) -> None:
        self._free -= Ranges([span])
        trainer.reserved |= Ranges([span])

    def _reserve_if_needed(self, trainer: _Trainer) -> None:
        """Reserve samples from the earliest unfinished epoch: a free stretch, or half of the longest reserved one."""
        if trainer.reserved and self._epoch_of(trainer.reserved) <= self._epoch_of(self._free):
            return
        owners = [each for each in self._trainers.values() if each.reserved]
        epoch = min((self._epoch_of(each.reserved) for each in owners), default=math.inf)
        if self._epoch_of(self._free) <= epoch:
            return self._reserve(trainer, self._within_its_epoch(self._free.first_span))
        stretches = (
            (self._within_its_epoch(span), each)
            for each in owners
            for span in each.reserved.spans
            if span[0] // self._epoch_samples == epoch
        )
        (start, stop), owner = max(stretches, key=lambda stretch: stretch[0][1] - stretch[0][0])
        taken = (start if stop - start <= 2 * trainer.wanted else (start + stop) // 2), stop
        owner.reserved -= Ranges([taken])
        trainer.reserved |= Ranges([taken])

    def statement_received(self, statement: Statement) -> None:
        """Mark a statement's samples as pending. Call this for every statement that a commit may take."""
        share, trainer = statement.share, self._trainers.get(statement.share.peer)
        samples = Ranges(share.positions)
        if trainer is None or not trainer.dealt.covers(samples):
            raise ProtocolError("its statement names samples that it was not dealt")
        if not len(samples) == share.samples == share.claimed_samples:
            raise ProtocolError(f"its statement counts {share.samples} samples, and names {len(samples)}")
        trainer.dealt -= samples
        key = share.peer, statement.round
        self._pending[key] = self._pending.get(key, Ranges()) | samples

    def commit(self, statements: Iterable[Statement]) -> DataProgress:
        """Mark the statements' samples as used, and return the new progress. Its token count is not updated here."""
        for statement in statements:
            if statement.share.dealt:
                samples = Ranges(statement.share.positions)
                self._pending[statement.share.peer, statement.round] -= samples
                self._used, self._failed_once = self._used | samples, self._failed_once - samples
                self._samples, self._outstanding = self._samples + len(samples), self._outstanding - len(samples)
        self._step += 1
        return self._start.model_copy(update={"samples": self._samples, "used": self._used.spans})

    def keep_pending(self, statements: Collection[Statement]) -> None:
        """Keep only these statements pending. No commit will take the others, so their samples are dealt again."""
        for peer, round_number in self._pending.keys() - {(each.share.peer, each.round) for each in statements}:
            self._release(self._trainers.get(peer), self._pending.pop((peer, round_number)))

    def left(self, peer: str) -> None:
        if peer in self._trainers:
            self._take_back(peer)
            del self._trainers[peer]

    def _take_back(self, peer: str) -> None:
        trainer = self._trainers[peer]
        self._release(None, trainer.dealt | trainer.passed_on)
        self._free |= trainer.reserved
        # Forget their failure, or this trainer could reconnect, fail them again, and have them skipped on its word
        # alone.
        self._failed_once -= trainer.passed_on
        self._passing_on.discard(peer)
        trainer.dealt = trainer.passed_on = trainer.reserved = Ranges()
        trainer.unfinished = 0

    def _recall(self, peer: str) -> tuple[str, Deal]:
        self._take_back(peer)
        trainer = self._trainers[peer]
        trainer.serial, trainer.in_transit, trainer.is_short = trainer.serial + 1, Ranges(), False
        return peer, Deal(serial=trainer.serial, recalls=True)

    def restart_clock(self, now: float) -> None:
        """Restart the stall timers, so that time in which trainers were not meant to work does not count."""
        for trainer in self._trainers.values():
            trainer.active_at = now

    def recall_idle(self, most_steps: int, most_seconds: float, now: float) -> list[tuple[str, Deal]]:
        """Take samples back from trainers that hold up an epoch or the run's end. Call it only between rounds."""
        others_wait = any(map(self.has_run_out, self._trainers.keys() - self._stalled))
        epoch = max((self._epoch_of(each.dealt) for each in self._trainers.values() if each.dealt), default=0)
        recalled = []
        for peer, trainer in self._trainers.items():
            if not trainer.unfinished or not trainer.dealt:
                continue
            if others_wait and self.has_dealt_all and now - trainer.active_at > most_seconds:
                self._stalled.add(peer)
                recalled.append(self._recall(peer))
            elif self._epoch_of(trainer.dealt) < epoch and self._step - trainer.active_step > most_steps:
                overdue, trainer.dealt = trainer.dealt | trainer.passed_on, Ranges()
                trainer.passed_on = Ranges()
                recalled.append(self._recall(peer))
                trainer.passed_on = overdue
                self._passing_on.add(peer)
        return recalled

    def deal_to_waiting(self) -> Messages:
        """Deal again to the trainers that got fewer samples than they asked for, since some may have come back."""
        return [message for peer, each in self._trainers.items() if each.is_short for message in self._deal(peer)]
