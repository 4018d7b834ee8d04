"""The leader's division of each step's samples among the trainers, so that no gradient is late.

A trainer starts a micro-batch only within its *quota* for the coming step. The leader hands the quotas out in
instalments, by each trainer's speed, so that they add up to the target and everyone finishes together.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hivetrain.protocol import timing
from hivetrain.protocol.messages import Notice, Quota, Speed, Status

# The share of a step's samples that trainers too slow to wait for may have in flight.
LATE_SHARE = 1 / 32
# Each step that a trainer has sat out allows a step to take this much longer in order to include it.
_WAIT_A_MISSED_STEP = 0.02
# A trainer that seems to need several steps for a micro-batch is timed again after sitting out this many, since it may
# only have paused. No round waits for that micro-batch, and it is dropped if the first timing was right.
_MISSED_STEPS_TO_PROBE, _STEPS_A_PROBE_MUST_TAKE = (2, 8, 32, 128, 512), 3
# A quicker trainer is waited for until it has been timed this often, since one early timing can be far off.
_BATCHES_TO_TRUST = 6
# One long absence from the steps may be due to a bad timing, so a trainer is warned only on its second or a longer one.
_LONG_ABSENCE_STEPS, _STEPS_BETWEEN_NOTICES = 20, 1000
# A window shorter than every micro-batch is stretched to this multiple of the quickest, so that similar trainers fit.
_STRETCHED_WINDOW = 1.25
_STEPS_OF_LAG = 32
_LEAST_LOOKAHEAD_SECONDS = 0.05
# Planning takes a pass over all trainers, so with more than this many it is not repeated at every report.
_CROWD, _SECONDS_BETWEEN_PLANS_A_TRAINER = 32, 1e-4


class Demand(NamedTuple):
    """What the coming step asks for."""

    # The target number of samples, or infinity if only a time window ends the step.
    samples: float
    ends_at: float
    # The samples that count toward the step so far: for each trainer, and in async uploads.
    finished: dict[str, int]
    uploaded: int
    # Trainers that no round waits for.
    backed_off: Collection[str]
    most_steps_late: int
    leader: str | None = None


@dataclass
class _Load:
    """One trainer's part in the coming step."""

    speed: Speed
    # When the trainer should finish its quota or, if it already has, when it became idle.
    free_at: float
    quota: int = 0
    finished: int = 0
    # The quotas are planned again once the trainer has only this many samples left.
    refill_at: int = 0
    # When the trainer would finish its quota with no overhead at all. None unless the overhead is being measured.
    ideal_end: float | None = None
    late_quota: int = 0
    probe: int = 0
    is_overdue: bool = False
    told: Quota | None = None
    missed_steps: int = 0
    had_long_absence: bool = False
    next_notice: int = 0
    # By step: the seconds that a quota took beyond computing, as for latency and applying the last update.
    lags: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_STEPS_OF_LAG))

    @property
    def left(self) -> int:
        return max(0, self.quota - self.finished)

    @property
    def lag(self) -> float:
        """The mean overhead of a quota in seconds, ignoring the largest, which may be a one-off pause."""
        usual = sorted(seconds for _, seconds in self.lags)[:-1]
        return max(0.0, sum(usual) / len(usual)) if usual else 0.0

    def slot(self, now: float) -> "_Slot":
        return self.slot_from(max(now, self.free_at) if self.left else now + self.lag)

    def slot_from(self, start: float) -> "_Slot":
        return _Slot(start, self.speed.least_samples, self.speed.least_samples * self.speed.seconds_a_sample)

    def grant(self, samples: int, now: float) -> None:
        seconds = samples * self.speed.seconds_a_sample
        if not self.left:
            self.ideal_end = now
        if self.ideal_end is not None:
            self.ideal_end += seconds
        self.free_at = self.slot(now).start + seconds
        self.quota, self.late_quota = max(self.quota, self.finished) + samples, 0
        self.refill_at = max(self.speed.batch_samples, self.left // 2)

    def stop_timing(self, step: int, now: float) -> None:
        if self.ideal_end is not None:
            self.lags.append((step, now - self.ideal_end))
        self.ideal_end = None


class _Slot(NamedTuple):
    """From `start`, a trainer can do `samples` more every `seconds`."""

    start: float
    samples: int
    seconds: float

    def samples_by(self, time: float) -> int:
        return self.samples * max(0, int((time - self.start) / self.seconds))


def _finish_time(slots: Sequence[_Slot], samples: float) -> float:
    """The soonest that these trainers can do so many samples between them."""
    if not slots or samples == math.inf:
        return math.inf
    low = min(slot.start for slot in slots)
    high = min(slot.start + slot.seconds * (samples / slot.samples + 2) for slot in slots)
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (low, middle) if sum(slot.samples_by(middle) for slot in slots) >= samples else (middle, high)
    return high


def _divide(slots: Sequence[_Slot], samples: float, end: float) -> list[int]:
    """Give each trainer what it can do by `end`, and trim the shares so that they do not needlessly exceed
    `samples`.
    """
    shares = [slot.samples_by(end) for slot in slots]
    for index in sorted(range(len(slots)), key=lambda index: -slots[index].samples):
        if (excess := sum(shares) - samples) <= 0:
            break
        shares[index] -= min(shares[index], int(excess) // slots[index].samples * slots[index].samples)
    return shares


class Scheduler:
    """Hands out quotas to the trainers that report a speed. The others compute freely."""

    def __init__(self) -> None:
        self._loads: dict[str, _Load] = {}
        self._step = 0
        self._last_samples = 0
        # When the coming step's first quotas went out, and how long it may be held for a trainer that had sat out.
        self._began: float | None = None
        self._extra_seconds = 0.0
        self._due_since = math.inf
        self._planned_at = -math.inf
        self._is_plan_due = False

    @property
    def is_waiting(self) -> bool:
        """Whether a quota is unfinished. A round that opened now would make that work late."""
        return any(load.left for load in self._loads.values())

    def reported(self, peer: str, status: Status, finished: int, now: float) -> None:
        if (speed := status.speed) is None or not status.in_sync:
            return self.left(peer)
        if (load := self._loads.get(peer)) is None:
            # A loop starts its first micro-batch without asking.
            load = self._loads[peer] = _Load(speed, now, quota=0 if speed.batches else speed.batch_samples)
            self._is_plan_due = True
        if (load.is_overdue and status.is_waiting) or speed.batches != load.speed.batches < 2:
            load.is_overdue, self._is_plan_due = False, True
        load.speed = speed
        if finished != load.finished:
            load.finished = finished
            load.free_at = now + load.left * speed.seconds_a_sample
            self._is_plan_due = self._is_plan_due or load.left <= load.refill_at
            if not load.left:
                load.stop_timing(self._step, now)

    def left(self, peer: str) -> None:
        if self._loads.pop(peer, None) is not None:
            self._is_plan_due = True

    def round_opened(self, samples: int) -> None:
        self._step, self._last_samples = self._step + 1, samples
        self._began, self._extra_seconds, self._due_since, self._is_plan_due = None, 0.0, math.inf, True
        for load in self._loads.values():
            if load.finished or load.late_quota or load.is_overdue:
                load.had_long_absence |= load.missed_steps >= _LONG_ABSENCE_STEPS
                load.missed_steps = 0
            else:
                load.missed_steps += 1
            load.quota = load.finished = load.late_quota = load.probe = 0
            load.told = load.ideal_end = None
            while load.lags and load.lags[0][0] <= self._step - _STEPS_OF_LAG:
                load.lags.popleft()

    def tick(self, is_due: bool, longest_wait: float, now: float) -> None:
        """Take back the unfinished quotas if they are overdue. A step `is_due` if only they keep its round waiting."""
        self._is_plan_due = True
        self._due_since = min(self._due_since, now) if is_due else math.inf
        if not self.is_waiting or now <= self._deadline(longest_wait):
            return
        for load in self._loads.values():
            if load.left:
                load.stop_timing(self._step, now)
                load.quota, load.is_overdue = 0, True
        self.restart_clock(now)

    def _deadline(self, longest_wait: float) -> float:
        """When the idle trainers could have done the unfinished quotas twice, with time to spare."""
        idle = [load for load in self._ready().values() if not load.left]
        if self._began is None or not idle:
            expected = max(load.free_at for load in self._loads.values() if load.left)
            return min(max(expected, self._due_since) + timing.QUOTA_GRACE_SECONDS, self._due_since + longest_wait)
        since = [max(self._began, load.free_at) for load in idle]
        slots = [load.slot_from(start) for load, start in zip(idle, since, strict=True)]
        twice = _finish_time(slots, 2 * sum(load.left for load in self._loads.values()))
        spare = (twice - self._began) / 4 + self._extra_seconds + timing.QUOTA_GRACE_SECONDS
        return min(twice + spare, max(since) + longest_wait)

    def restart_clock(self, now: float) -> None:
        """Restart the quota timers, so that time in which trainers were not meant to work does not count."""
        for load in self._loads.values():
            load.free_at = max(load.free_at, now)

    def is_plan_due(self, now: float) -> bool:
        rest = len(self._loads) * _SECONDS_BETWEEN_PLANS_A_TRAINER if len(self._loads) > _CROWD else 0.0
        return self._is_plan_due and bool(self._loads) and (self._began is None or now >= self._planned_at + rest)

    def plan(self, demand: Demand, is_refused: bool, now: float) -> list[tuple[str, Quota | Notice]]:
        """Raise the quotas that are running low. A step `is_refused` if it has its samples, but from too few peers."""
        self._is_plan_due, self._planned_at = False, now
        for peer, load in self._loads.items():
            load.finished = demand.finished.get(peer, 0)
            if peer in demand.backed_off:
                load.quota = 0
        active = {peer: load for peer, load in self._ready().items() if peer not in demand.backed_off}
        notices: list[tuple[str, Quota | Notice]] = []
        if self._began is None and active:
            self._began = now
            notices += self._include_the_slow(active, demand, now)
        if is_refused and not self.is_waiting:
            for load in active.values():
                if load.finished < demand.samples:
                    load.grant(load.speed.batch_samples, now)
        elif active and (needed := self._needed(demand)) > 0:
            slots = [load.slot(now) for load in active.values()]
            shares = _divide(slots, needed, self._end(slots, demand, now))
            for load, share in zip(active.values(), shares, strict=True):
                if instalment := _instalment(load, share):
                    load.grant(instalment, now)
        return [*self._changed_quotas(), *notices]

    def _ready(self) -> dict[str, _Load]:
        return {peer: load for peer, load in self._loads.items() if load.speed.batches and not load.is_overdue}

    def _promised(self, demand: Demand) -> int:
        return sum(demand.finished.values()) + demand.uploaded + sum(load.left for load in self._loads.values())

    def _needed(self, demand: Demand) -> float:
        return demand.samples - self._promised(demand)

    def _end(self, slots: Sequence[_Slot], demand: Demand, now: float) -> float:
        """When the step's computing should be over."""
        window_end = demand.ends_at
        if not self._promised(demand):
            window_end = max(window_end, now + _STRETCHED_WINDOW * (_finish_time(slots, 1) - now))
        return min(_finish_time(slots, max(1, self._needed(demand))), window_end)

    def _include_the_slow(self, active: dict[str, _Load], demand: Demand, now: float) -> Iterator[tuple[str, Notice]]:
        """Find work for the trainers that the quickest plan leaves out: a little late work, or an occasional wait."""
        span = max(0.0, self._end([load.slot(now) for load in active.values()], demand, now) - now)
        late_room = int(LATE_SHARE * (demand.samples if demand.ends_at == math.inf else self._last_samples))
        ready = sorted(self._ready().items(), key=lambda each: -each[1].missed_steps)
        for peer, load in ready:
            slot = load.slot(now)
            seconds, is_backed_off = slot.start + slot.seconds - now, peer not in active
            # A first micro-batch also warms up, so its time is no reason to leave a trainer out.
            is_new = load.speed.batches < 2 and not is_backed_off
            is_too_slow = is_backed_off or (seconds > span and not is_new)
            is_needed = peer == demand.leader and load.speed.sets_options and not is_backed_off
            if is_needed and not (load.finished or load.left):
                load.grant(slot.samples, now)
                self._extra_seconds = max(self._extra_seconds, seconds - span)
            elif is_too_slow and slot.samples <= late_room and seconds < span * demand.most_steps_late:
                load.late_quota = slot.samples
                late_room -= slot.samples
            elif is_backed_off or load.finished or load.left or self._needed(demand) <= 0:
                pass
            elif is_new:
                load.grant(slot.samples, now)
            elif load.missed_steps and seconds <= span * _steps_worth_waiting(load):
                load.grant(slot.samples, now)
                self._extra_seconds = max(self._extra_seconds, seconds - span)
            elif load.missed_steps in _MISSED_STEPS_TO_PROBE and seconds > _STEPS_A_PROBE_MUST_TAKE * span:
                load.probe = slot.samples
            steps_to_tell = _LONG_ABSENCE_STEPS if load.had_long_absence else 2 * _LONG_ABSENCE_STEPS
            is_left_out = load.missed_steps >= steps_to_tell and not (load.late_quota or load.left)
            if is_left_out and self._step >= load.next_notice:
                load.next_notice = self._step + _STEPS_BETWEEN_NOTICES
                yield peer, _why_left_out(load, is_backed_off, seconds, span)

    def _changed_quotas(self) -> Iterator[tuple[str, Quota]]:
        for peer, load in self._loads.items():
            samples, may_be_late = load.late_quota or load.quota or load.probe, bool(load.late_quota)
            if load.told is None or (load.told.samples, load.told.may_be_late) != (samples, may_be_late):
                load.told = Quota(samples=samples, may_be_late=may_be_late)
                yield peer, load.told


def _steps_worth_waiting(load: _Load) -> float:
    least = _STEPS_A_PROBE_MUST_TAKE if load.speed.batches < _BATCHES_TO_TRUST else 1
    return max(least, 1 + _WAIT_A_MISSED_STEP * load.missed_steps)


def _instalment(load: _Load, share: int) -> int:
    """Return how much of `share` to grant now: enough to keep the trainer busy, but no more, since speeds change."""
    batch = load.speed.batch_samples
    lookahead = (4 * load.lag + _LEAST_LOOKAHEAD_SECONDS) / load.speed.seconds_a_sample
    room = math.ceil(max(2 * batch, (load.left + share) / 2, lookahead) / batch) * batch - load.left
    return share if share <= room else max(0, room // batch * batch)


def _why_left_out(load: _Load, is_backed_off: bool, seconds: float, span: float) -> Notice:
    cause = (
        "no round waits for its link"
        if is_backed_off
        else f"it needs {seconds:.2g} s for that, and the other trainers fill a step in {span:.2g} s"
    )
    return Notice(
        text=f"this peer has had no work for {load.missed_steps} steps. Its smallest micro-batch has "
        f"{load.speed.least_samples} samples, and {cause}. Taking that work late would cost loss. "
        "Lower batch_size_per_step, or ask the organiser to raise target_batch_size"
    )
