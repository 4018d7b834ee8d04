"""Gets the run's state into a replica: download, replay, and pass a fingerprint made afterwards."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, Protocol

from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol.commit import Fingerprint, Head
from hivetrain.protocol.manifest import Options
from hivetrain.protocol.messages import Contact, Fingerprinted, GetFingerprint, Welcome
from hivetrain.protocol.sync import AskedForState, Cause, DownloadFailed, State, Verified
from hivetrain.replica.replica import snapshot_head
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.bucket_snapshots import BucketSnapshotDownload
from hivetrain.swarm.state_transfer.snapshot_download import NoRoomError, SnapshotDownload
from hivetrain.swarm.sync_text import explain
from hivetrain.transport.requests import Progress, ask
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_MEMBERS_TRIED = 4
_TRIES_WITH_THE_LEADER = 3
# A smaller model's state comes from one donor, since it is not worth stopping several for.
_LEAST_VALUES_FOR_MIRRORS = 2_000_000
_FAILURES = (NetworkError, ProtocolError, SyncError)


class Joiner(Protocol):
    """What catching up needs of the member that talks to the leader."""

    link: LeaderLink
    groups: tuple[Options, ...]

    async def join_afresh(self, head: Head | None = None) -> Welcome: ...


class CatchUp:
    """Runs in the caller's thread. `apply_until(step)` waits for commits and applies them, while they are kept."""

    def __init__(
        self,
        peer: Peer,
        run: RunState,
        history: History,
        inbox: Inbox,
        bucket_io: BucketIO,
        member: Joiner,
        apply_until: Callable[[int], None],
        progress: Progress | None,
    ) -> None:
        self._node, self._runtime, self._run = peer.node, peer.runtime, run
        self._history, self._log, self._replica = history, history.log, history.replica
        self._format, self._inbox = history.format, inbox
        self._peer, self._bucket_io, self._member = peer, bucket_io, member
        self._apply_until = apply_until
        self._progress = progress or (lambda done, total: None)
        self._snapshots_loaded = 0

    def from_own_state(self) -> bool:
        """Replay the steps since the checkpoint that the replica holds, if the run still has them."""
        step = self._replica.step
        if (failure := self._replay()) is not None:
            logger.warning("Cannot go on from the checkpoint of step %d (%s); downloading the state", step, failure)
            return False
        logger.info("Caught up from the checkpoint of step %d to step %d", step, self._replica.step)
        return True

    def _replay(self, is_verified: bool = False) -> str | None:
        """Bring the replica up to date with updates alone. Return why that failed, if it did."""
        welcome = self._runtime.run(self._member.join_afresh(self._replica.head))
        if welcome.donors:
            return "it is not of this run" if welcome.forked else "the run no longer has the steps after it"
        try:
            if is_verified:
                self._declare_in_sync()
            else:
                self._verify(self._runtime.run(self._leaders_fingerprint(self._replica.step)))
        except _FAILURES as error:
            return str(error)
        return None

    def refresh(self) -> None:
        """Replace drifted weights with the leader's. They are still usable, so a failure does not end this peer."""
        loaded_before = self._snapshots_loaded
        try:
            self.download(from_leader=True)
        except SyncError:
            if self._inbox.error is not None:
                raise
            # Untouched weights need no new fingerprint, which a leader that is behind this peer could not give.
            if self._replay(is_verified=self._snapshots_loaded == loaded_before) is None:
                logger.warning("Cannot get the leader's weights; going on with this peer's own, which are close enough")
            else:
                self.download()

    def download(self, from_leader: bool = False) -> None:
        """Download the state. `from_leader` passes over the other members, whose weights may have drifted."""
        inbox = self._inbox
        tried: list[str] = []
        term, failure, may_use_bucket = None, "", True
        while True:
            welcome = self._runtime.run(self._member.join_afresh())
            if welcome.has_bucket_snapshot and may_use_bucket:
                if self._from_bucket():
                    return
                may_use_bucket = False
                continue
            if welcome.term != term:
                # A failure under a leader that has since gone says nothing about this peer.
                term, tried = welcome.term, []
            leader = self._run.leader
            if tried.count(leader.peer) >= _TRIES_WITH_THE_LEADER:
                inbox.update_sync(DownloadFailed(SyncError(failure)))
                raise SyncError(f"cannot get the run's state: {failure}")
            untried = [donor for donor in welcome.donors if donor.peer not in (*tried, leader.peer)]
            donor = untried[0] if untried and len(tried) < _MEMBERS_TRIED and not from_leader else leader
            tried.append(donor.peer)
            # A mirror stops to write a snapshot even if the donor then fails, so mirrors are asked only once.
            mirrors = untried[1:] if donor != leader and len(tried) == 1 else []
            started, received = inbox.clock(), self._node.traffic.received
            try:
                return self._take_state(donor, mirrors, welcome)
            except _FAILURES as error:
                failure = str(error)
                if isinstance(error, NoRoomError):
                    # Every snapshot stops its donor, so ask only the leader, whose word on the size is final.
                    from_leader = True
                    tried += [leader.peer] * _TRIES_WITH_THE_LEADER if donor == leader else []
            if inbox.error is not None:
                raise inbox.error
            if inbox.sync.reason is Cause.TOO_FAR_BEHIND:
                seconds = inbox.clock() - started
                has = (self._node.traffic.received - received) / seconds
                needs = (self._log.head.step - welcome.run_step) * self._format.update_bytes / seconds
                failure = (
                    f"this peer received {has * 8e-6:.1f} Mbit/s, and needs more than the {needs * 8e-6:.1f} Mbit/s "
                    "that the run's updates alone take; join from a faster link"
                )
            logger.warning("Cannot take the run's state from %s (%s)", donor.peer, failure)

    def _from_bucket(self) -> bool:
        """Load the state from the leader's bucket, and replay the history there."""
        inbox = self._inbox
        # The bucket keeps the steps that are made during the download, so this peer need not queue them.
        inbox.update_sync(AskedForState())
        download = BucketSnapshotDownload(self._peer, self._run, self._bucket_io, self._progress)
        try:
            with contextlib.closing(download):
                snapshot = self._runtime.run(download.run())
                self._load(snapshot)
        except _FAILURES as error:
            logger.warning("Cannot take the run's state from the leader's bucket (%s); asking its members", error)
            return False
        return self.from_own_state()

    def _take_state(self, donor: Contact, mirrors: list[Contact], welcome: Welcome) -> None:
        runtime, replica = self._runtime, self._replica
        if sum(spec.size for spec in self._run.manifest.blueprint.parameters) < _LEAST_VALUES_FOR_MIRRORS:
            mirrors = []
        download = SnapshotDownload(self._peer, self._run, donor, welcome.head.step, self._note_progress, mirrors)
        with contextlib.closing(download):
            snapshot = runtime.run(download.run())
            head = snapshot_head(snapshot)
            leaders = runtime.run(self._leaders_fingerprint(head.step))
            if not welcome.head.step <= head.step <= leaders.step:
                raise SyncError(f"its state is of step {head.step}, and the leader's of step {leaders.step}")
            self._load(snapshot)
        self._verify(leaders)
        logger.info("Loaded the run's state at step %d from %s", replica.step, donor.peer)

    def _load(self, snapshot: Any) -> None:
        self._snapshots_loaded += 1
        self._runtime.change_state(lambda: self._replica.load_snapshot(snapshot, self._log.outcome_at))

    def _note_progress(self, done: int, total: int) -> None:
        self._require_syncing()
        self._progress(done, total)

    def _require_syncing(self) -> None:
        inbox = self._inbox
        if inbox.sync.state is not State.SYNCING or inbox.error is not None:
            raise SyncError(explain(inbox.sync.reason))

    def _verify(self, leaders: Fingerprint) -> None:
        replica, inbox = self._replica, self._inbox
        try:
            self._apply_until(leaders.step)
            mine = self._runtime.change_state(lambda: replica.fingerprint(leaders.seed))
        except (RuntimeError, TypeError, LookupError, ArithmeticError) as error:
            raise SyncError(f"the optimizer cannot step from it: {' '.join(str(error).split())}") from error
        with inbox.changed:
            self._require_syncing()
            if (what := inbox.fault_in(mine, leaders)) is not None:
                raise SyncError(f"its {what} did not match the leader's")
            self._declare_in_sync()

    def _declare_in_sync(self) -> None:
        replica, inbox = self._replica, self._inbox
        with inbox.changed:
            self._require_syncing()
            if self._run.settings.steps_locally:
                replica.schedule.set_options(self._member.groups)
                replica.schedule.rate_scale = self._run.manifest.rate_scale_under(self._run.order)
            self._history.replica_rollbacks = self._run.election.term.rollbacks
            inbox.update_sync(Verified())

    async def _leaders_fingerprint(self, min_step: int) -> Fingerprint:
        """Ask the leader for a fingerprint. If there is no leader, wait for one, so that the download is not wasted."""
        link = self._member.link
        while not link.is_following:
            self._require_syncing()
            await asyncio.sleep(TICK_SECONDS / 5)
        async with ask(self._node, self._run.leader, GetFingerprint(min_step=min_step)) as stream:
            # A slow leader sends heartbeats until it has reached the step and taken the fingerprint.
            while not isinstance(answer := (await stream.answer())[0], Fingerprinted):
                self._require_syncing()
        return answer.fingerprint.signer.open(Fingerprint, answer.fingerprint)
