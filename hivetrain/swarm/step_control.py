"""What happens inside a trainer's `step()`: the micro-batch is added, and the call waits until the next may start."""

from collections.abc import Callable

from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm.accumulator import Accumulator
from hivetrain.swarm.applier import Applier
from hivetrain.swarm.dealt_samples import DealtSamples, NextSamples
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.member.service import MemberService
from hivetrain.swarm.pacing import Pacer
from hivetrain.swarm.resync import Resync
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.stats import WorkStats


class StepControl:
    """Use it in the caller's thread. If an error has put this peer out of the run, its methods raise that error."""

    def __init__(
        self,
        run: RunState,
        history: History,
        inbox: Inbox,
        accumulator: Accumulator,
        applier: Applier,
        resync: Resync,
        member: MemberService,
        stats: WorkStats,
    ) -> None:
        self.accumulator, self.pacer = accumulator, Pacer(inbox)
        self._run, self._history, self._inbox = run, history, inbox
        self._applier, self._resync, self._stats = applier, resync, stats
        self._link, self._report = member.link, member.report_soon

    def keep_to_quotas(self, first_batch: int) -> None:
        """Call it before a loop's first micro-batch. Without it, the leader neither limits nor awaits this peer."""
        self.pacer.keep_to_quotas(first_batch)
        self.pacer.start_batch()
        self._report()

    def ignore_quotas(self) -> None:
        """Stop following quotas, for a caller that decides itself how much each peer computes, and when."""
        self._inbox.speed = None
        self._report()

    def fit_batch(self, largest: int, least: int) -> int:
        """Return the size for the next micro-batch. It is a multiple of `least`, as `largest` must be."""
        self.pacer.offer_sizes(largest, least)
        with self._inbox.changed:
            left = self._quota_left() if self._follows_quotas else 0
        return min(largest, -(-left // least) * least) if left > 0 else largest

    def next_samples(self, size: int, largest: int, timeout: float) -> NextSamples:
        """Return the next dealt samples: fewer than `size` only at the end of the data, and none after a timeout."""
        inbox = self._inbox
        with inbox.changed:
            dealt = self.accumulator.dealt = self.accumulator.dealt or DealtSamples()
            dealt.expect_batches(largest, self.pacer.seconds_a_sample(), self._run.settings.round_samples)
            if dealt.should_ask:
                self._report()
            if not dealt.next_batch(size):
                inbox.changed.wait_for(lambda: dealt.next_batch(size) or inbox.updates.pending or inbox.error, timeout)
                self.pacer.start_batch()
            return NextSamples(dealt.next_batch(size), dealt.unfinished, dealt.ahead)

    def step(self, batch: MicroBatch, check: Callable[[], None] = lambda: None) -> None:
        """Add the micro-batch unless `check` raises, and apply commits until it is time for the next."""
        accumulator, seconds = self.accumulator, self.pacer.batch_seconds
        self._stats.computing_seconds += seconds

        def add() -> None:
            check()
            self.pacer.finish_batch(batch.samples, seconds)
            if not accumulator.add(batch, self._run.settings, seconds) or accumulator.was_unsendable:
                accumulator.was_unsendable = False
                self._applier.check_weights()

        try:
            self._applier.change_state(add)
            if self._follows_quotas:
                self._wait_for_quota()
            else:
                self._wait_for_round()
                self.look_ahead(self._inbox.awaited_step > self._history.replica.step)
        finally:
            self._inbox.is_waiting = False
            self.pacer.start_batch()

    def look_ahead(self, ahead: bool) -> None:
        self._applier.look_ahead(ahead and not self._history.is_finished)

    def keep_up(self, awaited: int = 0) -> None:
        """Apply the commits that have come, and those up to `awaited`. Downloads the state if that is needed."""
        self._applier.apply_while_in_sync(awaited)
        self._resync.if_stale()

    @property
    def _leads_alone(self) -> bool:
        return (leader := self._link.local) is not None and leader.alone

    @property
    def _follows_quotas(self) -> bool:
        return self._run.settings.has_quotas and self._inbox.speed is not None and not self._leads_alone

    def _quota_left(self) -> int:
        return self._inbox.quota.samples - self.accumulator.waiting_samples(self._run.settings.staleness_limit)

    def _has_news(self) -> bool:
        inbox = self._inbox
        is_behind = inbox.awaited_step > self._history.replica.step
        return is_behind or not inbox.sync.in_sync or bool(inbox.error or inbox.jobs)

    def _wait_for_quota(self) -> None:
        inbox, history = self._inbox, self._history

        def may_start() -> bool:
            has_the_weights = inbox.quota.may_be_late or inbox.awaited_step <= history.replica.step
            return self._quota_left() > 0 and has_the_weights and inbox.sync.in_sync and not self._run.is_paused

        inbox.is_waiting = True
        self._report()
        while True:
            self.keep_up(inbox.awaited_step)
            with inbox.changed:
                if history.is_finished or may_start():
                    self.accumulator.may_be_late = inbox.quota.may_be_late
                    return
                inbox.changed.wait_for(lambda: may_start() or self._has_news() or history.is_finished)

    def _wait_for_round(self) -> None:
        """Without quotas: wait if a round is open, this peer alone has filled one, or the window is about to end.

        With overlap, an open round is waited for only once the round after it is full.
        """
        run, inbox, settings = self._run, self._inbox, self._run.settings

        def has_filled_a_round() -> bool:
            return self.accumulator.waiting_samples(settings.staleness_limit) >= run.settings.round_samples

        # Waking the event loop slows this thread too, so a lone leader reports only once it has filled the round.
        if not self._leads_alone or settings.window_seconds or has_filled_a_round():
            self._report()
        with inbox.changed:
            if not settings.overlaps and self.accumulator.waiting_samples(settings.staleness_limit):
                window = inbox.window_ends
                inbox.changed.wait_for(
                    lambda: inbox.window_ends != window or self._has_news(), self.pacer.seconds_to_sit_out()
                )
            inbox.changed.wait_for(lambda: not has_filled_a_round() or self._has_news())
            # Only the round that is open now is awaited. A slow peer that also waited for the next would never compute.
            awaited = inbox.awaited_step
            if settings.overlaps and not has_filled_a_round() and not run.is_last(awaited):
                awaited = max(awaited - 1, inbox.held_for)
        self.keep_up(awaited)
        while run.is_paused and not self._history.is_finished:
            with inbox.changed:
                inbox.changed.wait_for(lambda: not run.is_paused or self._has_news())
            self.keep_up(inbox.awaited_step)
