"""Gets the run's state into a replica: download, replay, and pass a fingerprint made afterwards."""

import asyncio
import logging
import time
from collections.abc import Callable

from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Fingerprint
from hivetrain.protocol.messages import Contact, Fingerprinted, GetFingerprint, Welcome
from hivetrain.replica.replica import snapshot_head
from hivetrain.swarm import requests
from hivetrain.swarm.allreduce.allreduce import TOO_FAR_BEHIND
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.member.service import MemberService
from hivetrain.swarm.state_transfer.bucket_snapshots import BucketSnapshotDownload
from hivetrain.swarm.state_transfer.snapshots import SnapshotDownload
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_MEMBERS_TRIED = 4
_TRIES_WITH_THE_LEADER = 3
_FAILURES = (NetworkError, ProtocolError, SyncError)


class CatchUp:
    """Runs in the caller's thread. `apply_until(step)` waits for commits and applies them, while they are kept."""

    def __init__(
        self,
        context: RunContext,
        member_service: MemberService,
        apply_until: Callable[[int], None],
        progress: requests.Progress | None,
    ) -> None:
        self._context = context
        self._member_service = member_service
        self._apply_until = apply_until
        self._progress = progress or (lambda done, total: None)

    def from_own_state(self) -> bool:
        """Replay the steps since the checkpoint that the replica holds, if the run still has them."""
        context, step = self._context, self._context.replica.step
        welcome = context.runtime.run(self._member_service.join_afresh(context.replica.head))
        try:
            if welcome.donors:
                raise SyncError(
                    "it is not of this run" if welcome.forked else "the run no longer has the steps after it"
                )
            self._verify(context.runtime.run(self._leaders_fingerprint(step)))
        except _FAILURES as error:
            logger.warning("Cannot go on from the checkpoint of step %d (%s); downloading the state", step, error)
            return False
        logger.info("Caught up from the checkpoint of step %d to step %d", step, context.replica.step)
        return True

    def run(self, from_leader: bool = False) -> None:
        """Download the state. `from_leader` passes over the other members, whose weights may have drifted."""
        context, inbox = self._context, self._context.inbox
        tried: list[str] = []
        term, failure, may_use_bucket = None, "", True
        while True:
            welcome = context.runtime.run(self._member_service.join_afresh())
            if welcome.has_bucket_snapshot and may_use_bucket:
                if self._from_bucket():
                    return
                may_use_bucket = False
                continue
            if welcome.term != term:
                # A failure under a leader that has since gone says nothing about this peer.
                term, tried = welcome.term, []
            leader = context.leader
            if tried.count(leader.peer) >= _TRIES_WITH_THE_LEADER:
                inbox.set_sync(Sync.STALE, failure)
                raise SyncError(f"cannot get the run's state: {failure}")
            untried = [donor for donor in welcome.donors if donor.peer not in (*tried, leader.peer)]
            donor = untried[0] if untried and len(tried) < _MEMBERS_TRIED and not from_leader else leader
            tried.append(donor.peer)
            started, received = time.monotonic(), context.node.traffic.received
            try:
                return self._take_state(donor, welcome)
            except _FAILURES as error:
                failure = str(error)
            if inbox.error is not None:
                raise inbox.error
            if inbox.why_stale == TOO_FAR_BEHIND:
                seconds = time.monotonic() - started
                has = (context.node.traffic.received - received) / seconds
                needs = (context.log.head.step - welcome.run_step) * context.update_bytes / seconds
                failure = (
                    f"this peer received {has * 8e-6:.1f} Mbit/s, and needs more than the {needs * 8e-6:.1f} Mbit/s "
                    "that the run's updates alone take; join from a faster link"
                )
            logger.warning("Cannot take the run's state from %s (%s)", donor.peer, failure)

    def _from_bucket(self) -> bool:
        """Load the state from the leader's bucket, and replay the history there."""
        context, inbox = self._context, self._context.inbox
        # The bucket keeps the steps that are made meanwhile, so this peer need not.
        inbox.set_sync(Sync.STALE, inbox.why_stale)
        try:
            snapshot = context.runtime.run(BucketSnapshotDownload(context, context.leader, 0, self._progress).run())
            context.runtime.change_state(lambda: context.replica.load_snapshot(snapshot, context.log.outcome_at))
        except _FAILURES as error:
            logger.warning("Cannot take the run's state from the leader's bucket (%s); asking its members", error)
            return False
        snapshot.clear()
        return self.from_own_state()

    def _take_state(self, donor: Contact, welcome: Welcome) -> None:
        context = self._context
        runtime, replica = context.runtime, context.replica
        snapshot = runtime.run(SnapshotDownload(context, donor, welcome.head.step, self._note_progress).run())
        head = snapshot_head(snapshot)
        leaders = runtime.run(self._leaders_fingerprint(head.step))
        if not welcome.head.step <= head.step <= leaders.step:
            raise SyncError(f"its state is of step {head.step}, and the leader's of step {leaders.step}")
        runtime.change_state(lambda: replica.load_snapshot(snapshot, context.log.outcome_at))
        snapshot.clear()
        self._verify(leaders)
        logger.info("Loaded the run's state at step %d from %s", replica.step, donor.peer)

    def _note_progress(self, done: int, total: int) -> None:
        self._require_syncing()
        self._progress(done, total)

    def _require_syncing(self) -> None:
        inbox = self._context.inbox
        if inbox.sync is not Sync.SYNCING or inbox.error is not None:
            raise SyncError(inbox.why_stale)

    def _verify(self, leaders: Fingerprint) -> None:
        context, replica, inbox = self._context, self._context.replica, self._context.inbox
        try:
            self._apply_until(leaders.step)
            mine = context.runtime.change_state(lambda: replica.fingerprint(leaders.seed))
        except (RuntimeError, TypeError, LookupError, ArithmeticError) as error:
            raise SyncError(f"the optimizer cannot step from it: {' '.join(str(error).split())}") from error
        with inbox.changed:
            self._require_syncing()
            if (what := inbox.fault_in(mine, leaders)) is not None:
                raise SyncError(f"its {what} did not match the leader's")
            if context.manifest.settings.steps_locally:
                replica.schedule.set_options(self._member_service.groups)
                replica.schedule.rate_scale = context.manifest.rate_scale_under(context.order)
            context.replica_rollbacks = context.election.term.rollbacks
            inbox.set_sync(Sync.IN_SYNC)

    async def _leaders_fingerprint(self, min_step: int) -> Fingerprint:
        """A change of leader is waited out, so that it does not cost the download."""
        context, control_stream = self._context, self._member_service.control_stream
        seconds = timing.GRACE_SECONDS + requests.copy_seconds(context.manifest.blueprint)
        while control_stream.stream is None:
            self._require_syncing()
            await asyncio.sleep(TICK_SECONDS / 5)
        async with requests.ask(context.node, context.leader, GetFingerprint(min_step=min_step)) as stream:
            answer, _ = await stream.expect(Fingerprinted, seconds=seconds)
        return answer.fingerprint.signer.open(Fingerprint, answer.fingerprint)
