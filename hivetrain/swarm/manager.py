"""A peer's part in a run, as the caller's thread sees it. The replica changes only inside these calls."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable

import torch

from hivetrain.errors import ConfigError, SyncError
from hivetrain.protocol.commit import Commit, Head, Update
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.overview import Overview
from hivetrain.replica.replica import FROZEN
from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm.accumulator import Accumulator
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.dealt_samples import DealtSamples, NextSamples
from hivetrain.swarm.election.roles import Roles
from hivetrain.swarm.inbox import DRIFTED, NOT_FINITE, Sync
from hivetrain.swarm.leader.service import LeaderService
from hivetrain.swarm.leader.status_rpc import ask_leader_for_overview
from hivetrain.swarm.local_state import keeping_local_state
from hivetrain.swarm.member.service import OUTWEIGHED, ROLLED_BACK, MemberService
from hivetrain.swarm.pacing import Pacer
from hivetrain.swarm.requests import Progress
from hivetrain.swarm.state_transfer.catch_up import CatchUp
from hivetrain.swarm.state_transfer.server import StateServer
from hivetrain.swarm.stats import WorkStats
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

MAX_RESYNCS, RESYNC_WINDOW_STEPS = 5, 500
MAX_RUINS_IN_A_STEP = 20
# Drift is not mended this close to the run's end, since the leader might leave during the download.
_LAST_STEPS = 100


class Manager:
    """Call one of `found`, `resume` and `join` first."""

    def __init__(self, context: RunContext, trains: bool, accounts: Accounts, on_download: Progress | None) -> None:
        self.context = context
        me = context.peer.peer_id
        self.accumulator = Accumulator(me, context.replica, context.inbox, context.deferred) if trains else None
        self.member_service = MemberService(context, self.accumulator)
        self.last_commit: Commit | None = None
        self.resyncs = 0
        self.stats = WorkStats(me, context.manifest.settings)
        self._roles = Roles(context, self.member_service, accounts)
        self._recovery = CatchUp(context, self.member_service, self._apply_until, on_download)
        self._resynced_at: deque[int] = deque(maxlen=MAX_RESYNCS)
        # The states from which this peer's local steps last ruined its weights.
        self._ruined_at: deque[Head] = deque(maxlen=MAX_RUINS_IN_A_STEP)
        self.pacer = Pacer(context.inbox)
        self._checked_at: Head | None = None
        self._closed = False

    def found(self) -> None:
        self.context.inbox.set_sync(Sync.IN_SYNC)
        self.context.runtime.run(self._start(lambda: self._roles.lead(rollbacks=0)))

    def resume(self) -> None:
        """Go on from this peer's own checkpoint and stored steps, and return when it leads or follows."""
        context = self.context
        context.inbox.set_sync(Sync.IN_SYNC)
        for entry in context.log.entries_after(context.replica.step) if context.replica.head in context.log else ():
            if (update := context.stored_update(entry)) is None:
                break
            self._apply(update)
        context.runtime.run(self._start(self._roles.seek))
        while not context.leads and self.member_service.control_stream.stream is None:
            self.apply_next(TICK_SECONDS / 5)
        self._catch_up(0)

    def join(self) -> None:
        self.context.runtime.run(self._start(self._roles.seek))
        if not (self.context.replica.step and self._recovery.from_own_state()):
            self._recovery.run()
        self._report()
        self._catch_up(0)

    async def _start(self, take_role: Callable[[], None]) -> None:
        self.member_service.allreduce.restart(self.context.replica.head)
        await self.context.bucket_history.start()
        StateServer(self.context).start()
        self.context.peer.run = self.context.run
        take_role()
        self.member_service.start()

    @property
    def committed_samples(self) -> int:
        return self.context.log.ledger.account(self.context.peer.peer_id).samples

    @property
    def finished(self) -> bool:
        return self.context.is_finished

    @property
    def members(self) -> list[str]:
        """The other peers that are in sync. Only the leader knows them."""
        return leader_service.members if (leader_service := self._roles.leader_service) is not None else []

    @property
    def leader_service(self) -> LeaderService | None:
        return self._roles.leader_service

    def commit_at(self, step: int) -> Commit:
        return self.context.log.entry_at(step).commit

    def keep_to_quotas(self, first_batch: int) -> None:
        """Call it before a loop's first micro-batch. Without it, the leader neither limits nor awaits this peer."""
        self.pacer.keep_to_quotas(first_batch)
        self.pacer.start_batch()
        self._report()

    def ignore_quotas(self) -> None:
        """For a caller that decides itself how much each peer computes, and when."""
        self.context.inbox.speed = None
        self._report()

    def fit_batch(self, largest: int, least: int) -> int:
        """The size for the next micro-batch: a multiple of `least`, as `largest` is."""
        assert self.accumulator is not None
        self.pacer.offer_sizes(largest, least)
        with self.context.inbox.changed:
            left = self._quota_left() if self._follows_quotas else 0
        return min(largest, -(-left // least) * least) if left > 0 else largest

    def next_samples(self, size: int, largest: int, timeout: float) -> NextSamples:
        """Its `batch` has fewer than `size` only at the end of the data, and none if they do not come in time."""
        inbox, accumulator = self.context.inbox, self.accumulator
        assert accumulator is not None
        with inbox.changed:
            dealt = accumulator.dealt = accumulator.dealt or DealtSamples()
            dealt.expect_batches(largest, self.pacer.seconds_a_sample(), self.context.manifest.settings.round_samples)
            if dealt.should_ask:
                self._report()
            if not dealt.next_batch(size):
                inbox.changed.wait_for(lambda: dealt.next_batch(size) or inbox.pending or inbox.error, timeout)
                self.pacer.start_batch()
            return NextSamples(dealt.next_batch(size), dealt.unfinished, dealt.ahead)

    def step(self, batch: MicroBatch, check: Callable[[], None] = lambda: None) -> None:
        """Add the micro-batch unless `check` raises, and apply commits until it is time for the next."""
        context, accumulator = self.context, self.accumulator
        assert accumulator is not None
        seconds = self.pacer.batch_seconds
        self.stats.computing_seconds += seconds

        def add() -> None:
            check()
            self.pacer.finish_batch(batch.samples, seconds)
            if not accumulator.add(batch, context.manifest.settings, seconds) or accumulator.was_unsendable:
                accumulator.was_unsendable = False
                self._check_weights()

        try:
            self._change_state(add)
            if self._follows_quotas:
                self._wait_for_quota()
            else:
                self._wait_for_round()
        finally:
            context.inbox.is_waiting = False
            self.pacer.start_batch()

    @property
    def _follows_quotas(self) -> bool:
        context, leader_service = self.context, self._roles.leader_service
        is_alone = leader_service is not None and leader_service.alone
        return context.manifest.settings.has_quotas and context.inbox.speed is not None and not is_alone

    def _quota_left(self) -> int:
        assert self.accumulator is not None
        limit = self.context.manifest.settings.staleness_limit
        return self.context.inbox.quota.samples - self.accumulator.waiting_samples(limit)

    def _wait_for_quota(self) -> None:
        context, inbox = self.context, self.context.inbox
        assert self.accumulator is not None

        def may_start() -> bool:
            has_the_weights = inbox.quota.may_be_late or inbox.awaited_step <= context.replica.step
            return self._quota_left() > 0 and has_the_weights and self.in_sync and not context.is_paused

        inbox.is_waiting = True
        self._report()
        while True:
            self._catch_up(inbox.awaited_step)
            with inbox.changed:
                if self.finished or may_start():
                    self.accumulator.may_be_late = inbox.quota.may_be_late
                    return
                inbox.changed.wait_for(lambda: may_start() or self._has_news() or self.finished)

    def _wait_for_round(self) -> None:
        """Without quotas: wait if a round is open, this peer alone has filled one, or the window is about to end.

        With overlap, an open round is waited for only once the round after it is full.
        """
        context, inbox, accumulator = self.context, self.context.inbox, self.accumulator
        assert accumulator is not None
        settings = context.manifest.settings

        def has_filled_a_round() -> bool:
            return accumulator.waiting_samples(settings.staleness_limit) >= context.manifest.settings.round_samples

        # Waking the loop costs this thread too, and a peer that is alone has nobody else's count to add to.
        leader_service = self._roles.leader_service
        if leader_service is None or not leader_service.alone or settings.window_seconds or has_filled_a_round():
            self._report()
        with inbox.changed:
            if not settings.overlaps and accumulator.waiting_samples(settings.staleness_limit):
                window = inbox.window_ends
                inbox.changed.wait_for(
                    lambda: inbox.window_ends != window or self._has_news(), self.pacer.seconds_to_sit_out()
                )
            inbox.changed.wait_for(lambda: not has_filled_a_round() or self._has_news())
            # Only the round that is open now: a slow peer that also waited for the next would never compute.
            awaited = inbox.awaited_step
            if settings.overlaps and not has_filled_a_round() and not context.is_last(awaited):
                awaited = max(awaited - 1, inbox.held_for)
        self._catch_up(awaited)
        while context.is_paused and not self.finished:
            with inbox.changed:
                inbox.changed.wait_for(lambda: not context.is_paused or self._has_news())
            self._catch_up(inbox.awaited_step)

    def _change_state(self, change: Callable[[], None]) -> None:
        """In the state thread, where no interrupt lands, and on the caller's CUDA stream."""
        device = self.context.replica.trained[0].working.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def on_the_stream() -> None:
            with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
                change()

        self.context.runtime.change_state(on_the_stream)

    def _has_news(self) -> bool:
        inbox = self.context.inbox
        return inbox.awaited_step > self.context.replica.step or not self.in_sync or bool(inbox.error or inbox.chores)

    def _catch_up(self, awaited: int) -> None:
        inbox = self.context.inbox
        while inbox.sync is Sync.IN_SYNC and (update := self._next_update(awaited)) is not None:
            self._apply(update)
        self.resync_if_stale()

    def keep_up(self) -> None:
        """Apply the commits that have come, for a trainer that has no micro-batch yet."""
        self._catch_up(0)

    def apply_received(self) -> None:
        """Apply the commits that have come, and download nothing."""
        while (update := self._next_update(0)) is not None:
            self._apply(update)

    def apply_next(self, timeout: float) -> Commit | None:
        """Apply one commit, for a peer that does not train. Returns None if none comes in time."""
        inbox = self.context.inbox
        with inbox.changed:
            inbox.changed.wait_for(lambda: inbox.pending or inbox.chores or inbox.error is not None, timeout)
        if (update := self._next_update(0)) is None or not self.context.wait_for_disk(timeout):
            return None
        self._apply(update)
        return update.entry.commit

    def _next_update(self, awaited: int, promised: bool = False) -> Update | None:
        """A whole update, waiting for one while the replica is short of `awaited` and that step may still come."""
        inbox, replica = self.context.inbox, self.context.replica
        while True:
            inbox.do_chores()
            with inbox.changed:
                while inbox.pending and inbox.pending[0].entry.commit.step <= replica.step:
                    inbox.retire(inbox.pending[0])
                if inbox.pending:
                    return inbox.pending[0]
                if inbox.error is not None and not self.finished:
                    raise inbox.error
                target = awaited if promised else min(awaited, inbox.awaited_step)
                if inbox.sync is Sync.STALE or replica.step >= target:
                    return None
                if not inbox.chores:
                    inbox.changed.wait()

    def _apply_until(self, step: int) -> None:
        while self.context.replica.step < step and (update := self._next_update(step, promised=True)) is not None:
            self._apply(update)

    def _apply(self, update: Update) -> None:
        context, commit = self.context, update.entry.commit
        take_step = context.prepare_to_apply(update)

        def apply() -> None:
            try:
                take_step()
            except Exception as error:
                # The step may be half taken, so it must not be taken again.
                context.inbox.set_sync(Sync.STALE, f"step {commit.step} raised {type(error).__name__}")
                raise
            context.inbox.retire(update)
            self.last_commit, context.replica_rollbacks = commit, commit.term.rollbacks
            self.stats.count(commit)
            # A peer that trains finds out from its next gradients, for free.
            if self.accumulator is None:
                self._check_weights()
            if commit.fingerprint_seed is None:
                return
            fingerprint = context.replica.fingerprint(commit.fingerprint_seed)
            trained = (sketch for kind, sketch in fingerprint.sketches.items() if kind != FROZEN)
            if not all(math.isfinite(sketch[0]) for sketch in trained):
                self._note_divergence()
            elif (leader_service := self._roles.leader_service) is not None:
                context.runtime.loop.call_soon_threadsafe(leader_service.publish, fingerprint)
            else:
                context.inbox.compare(fingerprint, leaders=False)

        self._change_state(apply)
        self._refresh_if_drifted()

    def _refresh_if_drifted(self) -> None:
        context, inbox = self.context, self.context.inbox
        with inbox.changed:
            has_leader = self.member_service.control_stream.stream is not None
            ends_soon = context.is_last(context.replica.step + _LAST_STEPS)
            if inbox.drift.needs_refresh and self.in_sync and has_leader and not ends_soon:
                inbox.set_sync(Sync.STALE, DRIFTED)

    def _check_weights(self) -> None:
        if not self.context.replica.has_finite_weights():
            self._note_divergence()
        elif self.accumulator is not None and self.context.replica.mend_local_weights():
            self.accumulator.discard()
            self._ruined_at.append(head := self.context.replica.head)
            if self._ruined_at.count(head) == MAX_RUINS_IN_A_STEP:
                raise SyncError(
                    f"local steps from step {head.step} gave weights that are not finite {MAX_RUINS_IN_A_STEP} times; "
                    "the run needs a lower learning rate, or this peer other hardware"
                )

    def _note_divergence(self) -> None:
        inbox = self.context.inbox
        with inbox.changed:
            if inbox.sync is Sync.IN_SYNC and self.context.folder is not None:
                inbox.diverged = True
            elif inbox.sync is Sync.IN_SYNC:
                inbox.set_sync(Sync.STALE, NOT_FINITE)

    def _report(self) -> None:
        self.context.runtime.loop.call_soon_threadsafe(self.member_service.report)

    @property
    def in_sync(self) -> bool:
        return self.context.inbox.sync is Sync.IN_SYNC

    @property
    def diverged(self) -> bool:
        """Whether a coordinator's weights are not finite. Any other peer's would count as out of sync."""
        return self.context.inbox.diverged

    def check_gradients(self, are_usable: Callable[[], bool]) -> None:
        """Weights may be finite and yet give nobody a gradient. No trainer is taken at its word for that."""
        leader_service, head = self._roles.leader_service, self.context.replica.head
        if (
            leader_service is not None
            and leader_service.nobody_has_gradients
            and head == self.context.log.head != self._checked_at
        ):
            self._checked_at = head
            has_gradients = self.context.runtime.change_state(are_usable)
            self.context.runtime.change_state(self.context.replica.buffers.reset_model)
            if has_gradients:
                logger.warning("The trainers' gradients are not finite, though this coordinator's are; waiting")
            else:
                self._note_divergence()

    def distrust_state(self) -> None:
        self.context.inbox.set_sync(Sync.STALE, NOT_FINITE)

    def resync_if_stale(self, even_if_finished: bool = False) -> None:
        inbox = self.context.inbox
        if self.in_sync or (self.finished and not even_if_finished):
            return
        if inbox.error is not None:
            raise inbox.error
        step, why = self.context.replica.step, inbox.why_stale or "its last download was interrupted"
        if why == DRIFTED:
            logger.info("This peer is downloading the run's state again, because %s", why)
            self.resyncs += 1
            with keeping_local_state(self.context):
                return self.load_state(from_leader=True)
        if len(self._resynced_at) == MAX_RESYNCS and step - self._resynced_at[0] < RESYNC_WINDOW_STEPS:
            raise SyncError(
                f"this peer lost the run's state {MAX_RESYNCS + 1} times within {RESYNC_WINDOW_STEPS} steps, lastly "
                f"because {why}; check its hardware and link, and that nothing but step() changes its weights"
            )
        logger.warning("This peer is downloading the run's state again, because %s", why)
        self.resyncs += 1
        term = self.context.election.term
        with keeping_local_state(self.context) if why != NOT_FINITE else contextlib.nullcontext():
            self.load_state()
        # Losing a partition or being rolled back is not this peer's fault.
        if why not in (OUTWEIGHED, ROLLED_BACK) and term.rollbacks == self.context.election.term.rollbacks:
            self._resynced_at.append(step)

    def load_state(self, from_leader: bool = False) -> None:
        """Replace the replica with the run's state. The leader's is that by definition, so it only catches up."""
        if not (self.context.leads and self.in_sync):
            if self.accumulator is not None:
                self.accumulator.discard()
            self._recovery.run(from_leader)
            self._report()
        self.apply_received()
        self.pacer.start_batch()

    def roll_back(self, restore: Callable[[], Accounts]) -> None:
        """Lead on from an earlier state, under a term that outranks every other. `restore` loads that state."""
        context = self.context
        context.runtime.run(self._roles.suspend())
        self._checked_at = None
        context.inbox.set_sync(Sync.SYNCING)
        try:
            if context.folder is not None:
                rollbacks = context.election.term.rollbacks
                context.folder.skip_samples(
                    context.log.outcome_at(context.log.head.step).data, rollbacks, rollbacks + 1
                )
            accounts = context.runtime.change_state(restore)
            context.log.go_to(context.replica.head, accounts)
        except BaseException as error:
            context.inbox.fail(SyncError(f"the rollback failed ({error}); start the coordinator again"))
            raise
        context.inbox.set_sync(Sync.IN_SYNC)
        context.runtime.run(self._lead_after_rollback())

    async def _lead_after_rollback(self) -> None:
        self.member_service.allreduce.restart(self.context.replica.head)
        self._roles.lead(self.context.election.term.rollbacks + 1)

    def overview(self) -> Overview | None:
        """From any thread. None while no leader answers."""

        async def look() -> Overview | None:
            leader_service = self._roles.leader_service
            return (
                leader_service.status_service.overview()
                if leader_service
                else await ask_leader_for_overview(self.context)
            )

        return None if self._closed else self.context.runtime.run(look())

    def stop_contributing(self) -> None:
        """Before `close`: take no part in later rounds, and give the open one a moment, so that it loses nothing."""
        self.context.runtime.change_state(self.context.deferred.run_jobs)
        self.context.runtime.run(self.member_service.stop_contributing())

    def close(self) -> None:
        """Leave the run. A leader first serves members that lack its last commits, and hands over."""
        if not self._closed:
            self._closed, self.stats.ended = True, time.monotonic()
            self.context.runtime.run(self._close())
            if self.finished and self.context.inbox.sync is Sync.STALE:
                logger.warning("This peer's final model is not the run's: %s", self.context.inbox.why_stale)

    async def _close(self) -> None:
        context = self.context
        try:
            await self._roles.close()
            # Its last work may be in a commit that it will never apply.
            for entry in (
                context.log.entries_after(max(context.replica.step, context.log.base.step)) if self.in_sync else ()
            ):
                self.stats.count(entry.commit)
            await asyncio.gather(context.bucket_io.close(), context.bucket_history.settle())
        finally:
            context.peer.leave_run()
            context.inbox.fail(ConfigError("this peer has left the run; make a new optimizer to join again"))
            await context.tasks.cancel()
            self.member_service.allreduce.lost_leader()
            context.accounts_of_replica()
            context.log.close()
