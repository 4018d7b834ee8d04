"""One replica's part in a run. The rest of the package reaches the swarm through this class."""

import asyncio
import logging
import time
from collections.abc import Callable

from hivetrain.config.run import RunSettings
from hivetrain.devices import SINGLE_THREADED_DEVICES
from hivetrain.errors import ConfigError, SyncError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Commit, Head, Term
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Plan, RollBack
from hivetrain.protocol.overview import Overview
from hivetrain.protocol.run import Run
from hivetrain.protocol.sync import Cause, Restoring, Verified
from hivetrain.replica.replica import Replica
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm.accumulator import Accumulator
from hivetrain.swarm.allreduce.allreduce import AllReduce
from hivetrain.swarm.applier import Applier
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.swarm.buckets.history import BucketHistory
from hivetrain.swarm.deferred import DeferredExecutor
from hivetrain.swarm.history import History, inbox_for
from hivetrain.swarm.leader.order_rpc import RollbackService
from hivetrain.swarm.leader.service import LeaderService
from hivetrain.swarm.leader.status_rpc import ask_leader_for_overview
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.local_state import LocalState
from hivetrain.swarm.member.service import MemberService
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.resync import Resync
from hivetrain.swarm.roles import Roles
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.catch_up import CatchUp
from hivetrain.swarm.state_transfer.server import StateServer
from hivetrain.swarm.stats import WorkStats
from hivetrain.swarm.step_control import StepControl
from hivetrain.swarm.sync_text import explain
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.requests import Progress
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_SHARE_OF_BACKLOG_WHEN_BEHIND = 0.25


class Manager:
    """Get one from `found_run` or `join_run`, use it from one thread, and `close` it.

    A trainer then calls `training.step` after each micro-batch, and any other peer calls `apply_next` in a loop. The
    replica changes only inside such calls. They raise a HivetrainError once this peer is out of the run.
    """

    def __init__(
        self,
        peer: Peer,
        run: Run,
        term: Term,
        replica: Replica,
        log: CommitLog,
        state_dir: StateDir | None,
        trains: bool,
        accounts: Accounts,
        on_download: Progress | None,
    ) -> None:
        self.peer, self.replica, self.log = peer, replica, log
        runtime = self._runtime = peer.runtime
        inbox = self.inbox = inbox_for(runtime, run.manifest, peer.folder)
        self.run = RunState(peer, run, term, inbox.fail)
        self.format = UpdateFormat(run.manifest)
        self.stats = WorkStats(peer.peer_id, self.settings)
        self._bucket_io = BucketIO(peer, run.manifest, self.run.tasks)
        bucket = BucketHistory(self.run, self.format, self._bucket_io, peer.settings.max_history)
        history = self.history = History(self.run, self.format, replica, log, inbox, bucket, state_dir, runtime.disk)
        self.local_state = LocalState(runtime, peer.peer_id, self.run, history, peer.folder)

        self._deferred = DeferredExecutor(inbox, runtime)
        self.has_one_thread = any(each.working.device.type in SINGLE_THREADED_DEVICES for each in replica.parameters)
        encoder, reader = (self._deferred,) * 2 if self.has_one_thread else (runtime.encoder, runtime.state)
        accumulator = self._accumulator = (
            Accumulator(peer.peer_id, replica, inbox, self._deferred, encoder) if trains else None
        )

        # These run on the event loop.
        link = self.link = LeaderLink()
        self.allreduce = AllReduce(peer, self.run, history, inbox, self._bucket_io, accumulator, link)
        member = self.member = MemberService(peer, self.run, history, inbox, self.allreduce, accumulator, link)
        self._roles = Roles(peer, self.run, history, inbox, member, accounts)
        self.state_server = StateServer(peer, self.run, history, inbox, self._bucket_io, reader)

        # These run in the caller's thread.
        applier = self._applier = Applier(runtime, self.run, history, inbox, link, accumulator, self.stats)
        self._catch_up = CatchUp(
            peer, self.run, history, inbox, self._bucket_io, member, applier.apply_until, on_download
        )
        self._resync = Resync(self.run, history, inbox, self.local_state, self.load_state)
        self._training: StepControl | None = None
        if accumulator is not None:
            self._training = StepControl(
                self.run, history, inbox, accumulator, applier, self._resync, member, self.stats
            )
        self._gradients_checked_at: Head | None = None
        self._closed = False
        peer.access.has_account = lambda other: other in log.ledger.accounts
        peer.access.listeners.append(lambda news: inbox.wake())
        if state_dir is not None:
            # Store first, so that a restart never frees an invitation that a member has been told was used.
            peer.access.listeners.insert(0, self._store_access_list)

    def _store_access_list(self, news: AccessEntries) -> None:
        self.history.store_access_list(self.peer.access.access_list.whole())

    def found(self) -> None:
        """Lead a new run from the replica's state."""
        self.inbox.update_sync(Verified())
        self._runtime.run(self._start(lambda: self._roles.lead(rollbacks=0)))

    def resume(self) -> None:
        """Go on from this peer's own checkpoint and stored steps, and return when it leads or follows."""
        self.inbox.update_sync(Verified())
        for entry in self.log.entries_after(self.replica.step) if self.replica.head in self.log else ():
            if (update := self.history.stored_update(entry)) is None:
                break
            self._applier.apply(update)
        self._runtime.run(self._start(self._roles.seek))
        while not (self.leads or self.link.is_following):
            self.apply_next(TICK_SECONDS / 5)
        self.keep_up()

    def join(self) -> None:
        """Return when the replica has the run's state, and has passed a fingerprint."""
        self._runtime.run(self._start(self._roles.seek))
        if not (self.replica.step and self._catch_up.from_own_state()):
            self._catch_up.download()
        self.member.report_soon()
        self.keep_up()

    async def _start(self, take_role: Callable[[], None]) -> None:
        self.allreduce.restart(self.replica.head)
        await self.history.bucket.start()
        self.state_server.start()
        self.peer.run = self.run.description
        take_role()
        self.member.start()

    @property
    def training(self) -> StepControl:
        assert self._training is not None, "this peer does not train"
        return self._training

    @property
    def manifest(self) -> Manifest:
        return self.run.manifest

    @property
    def settings(self) -> RunSettings:
        return self.run.settings

    @property
    def leads(self) -> bool:
        return self.run.leads

    @property
    def finished(self) -> bool:
        return self.history.is_finished

    @property
    def in_sync(self) -> bool:
        return self.inbox.sync.in_sync

    @property
    def is_behind(self) -> bool:
        """Whether so many updates wait that the caller should put off other work, and apply them."""
        return self.inbox.updates.exceeds(_SHARE_OF_BACKLOG_WHEN_BEHIND)

    @property
    def diverged(self) -> bool:
        """Whether a coordinator's weights are not finite. Any other peer's would count as out of sync."""
        return self.inbox.sync.diverged

    @property
    def last_commit(self) -> Commit | None:
        return self._applier.last_commit

    @property
    def committed_samples(self) -> int:
        return self.log.ledger.account(self.peer.peer_id).samples

    @property
    def resyncs(self) -> int:
        return self._resync.count

    @property
    def leader_service(self) -> LeaderService | None:
        return self._roles.leader_service

    @property
    def members(self) -> list[str]:
        """The other peers that are in sync. Only the leader knows them."""
        return leader.members if (leader := self.leader_service) is not None else []

    def commit_at(self, step: int) -> Commit:
        return self.log.entry_at(step).commit

    def overview(self) -> Overview | None:
        """Any thread may call it. Returns None while no leader answers."""

        async def look() -> Overview | None:
            if (leader := self.leader_service) is not None:
                return leader.status_service.overview()
            return await ask_leader_for_overview(self.peer.node, self.run.leader)

        return None if self._closed else self._runtime.run(look())

    def watch_plans(self, listener: Callable[[Plan], None]) -> None:
        """From now on, `listener` gets each round's plan, on the event loop."""
        self.allreduce.plan_listeners.append(listener)

    def stop_watching_plans(self) -> None:
        # A new list, since the event loop may be going through the old one.
        self.allreduce.plan_listeners = []

    def set_sample_hashes(self, hashes: tuple[bytes, ...] | None) -> None:
        """A leader compares these with each member's, to notice peers that train on the same samples."""
        self.state_server.sample_hashes.own = hashes

    def apply_next(self, timeout: float) -> Commit | None:
        """Apply one commit. Returns None if none comes in time."""
        return self._applier.apply_next(timeout)

    def apply_received(self) -> None:
        """Apply the commits that have come, and download nothing."""
        self._applier.apply_received()

    def keep_up(self) -> None:
        """Apply the commits that have come, or download the state if the replica is stale."""
        if self._training is not None:
            self._applier.apply_while_in_sync(0)
        elif self.in_sync:
            # The run does not wait for this peer, so commits may come faster than it applies them.
            self._applier.apply_until(self.inbox.updates.last_step)
        self._resync.if_stale()

    def resync_if_stale(self, even_if_finished: bool = False) -> None:
        self._resync.if_stale(even_if_finished)

    def load_state(self, has_drifted: bool = False) -> None:
        """Replace the replica with the run's state. A leader already has that state, so it only catches up."""
        if not (self.leads and self.in_sync):
            if self._accumulator is not None:
                self._accumulator.discard()
            if has_drifted:
                self._catch_up.refresh()
            else:
                self._catch_up.download()
            self.member.report_soon()
        # Any other peer takes the later steps in its own loop, so that a slow coordinator saves this state first.
        if self._training is not None:
            self.apply_received()
            self._training.pacer.start_batch()

    def check_gradients(self, are_usable: Callable[[], bool]) -> None:
        """If no trainer gets a finite gradient, try one here, since weights can be finite and still be ruined."""
        leader, head = self.leader_service, self.replica.head
        if leader is not None and leader.nobody_has_gradients and head == self.log.head != self._gradients_checked_at:
            self._gradients_checked_at = head
            has_gradients = self._runtime.change_state(are_usable)
            self._runtime.change_state(self.replica.buffers.reset_model)
            if has_gradients:
                logger.warning("The trainers' gradients are not finite, though this coordinator's are; waiting")
            else:
                self._applier.note_broken_weights()

    def distrust_state(self) -> None:
        """Have a diverged replica download the state, since the run has gone on regardless."""
        self.inbox.update_sync(Cause.NOT_FINITE)

    def take_rollback_orders(self, obey: Callable[[int], None]) -> None:
        """From now on, the organiser's order calls `obey(step)` in the caller's thread, between two steps."""
        self.peer.requests[RollBack] = RollbackService(self.run, self.inbox, obey).answer

    def roll_back(self, restore: Callable[[], Accounts]) -> None:
        """Roll back and keep leading, under a term that outranks every other. `restore` loads the earlier state."""
        self._runtime.run(self._roles.suspend())
        self._gradients_checked_at = None
        self.inbox.update_sync(Restoring())
        try:
            self.history.skip_undone_samples()
            accounts = self._runtime.change_state(restore)
            self.log.go_to(self.replica.head, accounts)
        except BaseException as error:
            self.inbox.fail(SyncError(f"the rollback failed ({error}); start the coordinator again"))
            raise
        self.inbox.update_sync(Verified())
        self._runtime.run(self._lead_after_rollback())

    async def _lead_after_rollback(self) -> None:
        self.allreduce.restart(self.replica.head)
        self._roles.lead(self.run.election.term.rollbacks + 1)

    def stop_contributing(self) -> None:
        """Before `close`: take no part in later rounds, and give the open one a moment, so that it loses nothing."""
        self._runtime.change_state(self._deferred.run_jobs)
        self._runtime.run(self.member.stop_contributing())

    def close(self) -> None:
        """Leave the run. A leader first serves members that lack its last commits, and hands over."""
        if not self._closed:
            self._closed, self.stats.ended = True, time.monotonic()
            self._runtime.run(self._close())
            if self.finished and (sync := self.inbox.sync).is_stale:
                logger.warning("This peer's final model is not the run's: %s", explain(sync.reason))

    async def _close(self) -> None:
        try:
            await self._roles.close()
            # This peer's last work may be in a commit that it will never apply, so count those commits too.
            for entry in self.log.entries_after(max(self.replica.step, self.log.base.step)) if self.in_sync else ():
                self.stats.count(entry.commit)
            await asyncio.gather(self._bucket_io.close(), self.history.bucket.settle())
        finally:
            self.peer.leave_run()
            self.inbox.fail(ConfigError("this peer has left the run; make a new optimizer to join again"))
            await self.run.tasks.cancel()
            self.allreduce.lost_leader()
            self.state_server.close()
            self.history.accounts_of_replica()
            self.log.close()
