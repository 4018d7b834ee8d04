"""One peer's copy of the run's history: the commit log, the updates' bytes, and its replica's place in them."""

import concurrent.futures
from collections import deque
from concurrent.futures import Executor, Future
from pathlib import Path

from hivetrain.errors import CheckpointError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Entry, Head, Outcome, Term, Update
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.leader.dealer import Dealer
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.ranges import Ranges
from hivetrain.replica.replica import Replica
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm.buckets.history import BucketHistory
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.runtime import Runtime

_SMALLEST_BACKLOG_BYTES = 512 << 20
# Twice the size of a snapshot with Adam's state. A joiner that has buffered this much is not catching up.
_BACKLOG_BYTES_PER_VALUE = 24
_MEMBER_HISTORY_BYTES = 4 << 20
_LEADER_HISTORY_BYTES = 32 << 20
_UPDATES_AHEAD_OF_THE_DISK = 4


def inbox_for(runtime: Runtime, manifest: Manifest, folder: Path | None) -> Inbox:
    backlog = max(_SMALLEST_BACKLOG_BYTES, _BACKLOG_BYTES_PER_VALUE * manifest.blueprint.trained_values)
    return Inbox(runtime, backlog, _MEMBER_HISTORY_BYTES, folder)


class History:
    """An update's bytes may be in the inbox, in a coordinator's `state_dir`, or in a leader's `bucket`."""

    def __init__(
        self,
        run: RunState,
        update_format: UpdateFormat,
        replica: Replica,
        log: CommitLog,
        inbox: Inbox,
        bucket: BucketHistory,
        state_dir: StateDir | None,
        disk: Executor,
    ) -> None:
        self.format, self.replica, self.log = update_format, replica, log
        self.bucket, self.state_dir = bucket, state_dir
        # The rollback count of the replica's own history, which may be lower than the run's while it is stale.
        self.replica_rollbacks = run.election.term.rollbacks
        self._run, self._inbox, self._disk = run, inbox, disk
        self._known_accounts: Accounts | None = None
        # The replica's head when the leader said that it is on an abandoned branch.
        self._forked_at: Head | None = None
        # The writes of updates that have yet to reach the disk, with their sizes.
        self._unwritten: deque[tuple[Future[None], int]] = deque()
        self.recount_tokens()

    def accounts_of_replica(self) -> Accounts:
        """Return each peer's totals at the replica's step. They are kept for when the log restarts or closes."""
        if (accounts := self.log.accounts_if_known(self.replica.head)) is not None:
            self._known_accounts = accounts
        return self.log.ledger.accounts if self._known_accounts is None else self._known_accounts

    def note_fork(self) -> None:
        """Record that the leader has said that this peer's steps are not in the run's history."""
        self._forked_at = self.replica.head

    @property
    def is_finished(self) -> bool:
        """Whether the replica has reached the run's last step. Steps on an abandoned branch do not count."""
        return self._run.is_last(self.replica.step) and self.replica.head != self._forked_at

    def recount_tokens(self) -> None:
        """Find the run's end again from the log, which a rollback may have cut."""
        log, self._run.token_end = self.log, None
        if log.head != log.base:
            self._run.count_tokens(log.entry_at(log.head.step).commit)
        elif self._run.settings.is_spent((progress := self.data_progress()).samples, progress.tokens):
            self._run.token_end = log.head.step

    def data_progress(self) -> DataProgress:
        """Return how far the run is through its data at the log's head."""
        log = self.log
        data = log.entry_at(log.head.step).commit.data if log.head != log.base else self.replica.data
        return Outcome(None, log.ledger.samples, data).progress(self._run.settings)

    def new_dealer(self, term: Term) -> Dealer | None:
        """Make the dealer for a new term. After a rollback, it skips the samples of the steps that were undone."""
        if (dataset := self._run.manifest.dataset) is None:
            return None
        progress = self.data_progress().model_copy(update={"dataset": dataset.id})
        if self.state_dir is not None and self.log.rollbacks_at(self.log.head.step) < term.rollbacks:
            used = Ranges(progress.used) | Ranges(self.state_dir.read_skipped(term.rollbacks))
            progress = progress.model_copy(update={"used": used.spans})
        return Dealer(progress, dataset.samples, self.log.head.step)

    def skip_undone_samples(self) -> None:
        """Call it before a rollback, so that the run does not meet again the batches that may have harmed it."""
        if self.state_dir is not None:
            rollbacks = self._run.election.term.rollbacks
            self.state_dir.skip_samples(self.log.outcome_at(self.log.head.step).data, rollbacks, rollbacks + 1)

    def store_access_list(self, entries: AccessEntries) -> None:
        assert self.state_dir is not None
        try:
            self.state_dir.write_access_list(entries)
        except CheckpointError as error:
            self._inbox.fail(error)

    def keep_history_for(self, leading: bool) -> None:
        self._inbox.updates.history_budget = (
            max(_LEADER_HISTORY_BYTES, 3 * self.format.largest_update_bytes) if leading else _MEMBER_HISTORY_BYTES
        )

    def deliver(self, update: Update) -> None:
        self._inbox.deliver(update)
        self.bucket.add(update)
        if self.state_dir is None:
            return self.log.trim(keep_from=self.replica.step)
        while self._unwritten and self._unwritten[0][0].done():
            self._unwritten.popleft()
        # A follower skips writes when its disk lags. A leader cannot, since restarts and lagging members need them all.
        if self._run.leads or sum(size for _, size in self._unwritten) < self._inbox.updates.backlog_budget:
            self._unwritten.append((self._disk.submit(self.state_dir.keep_update, update), update.size))

    def wait_for_disk(self, timeout: float) -> bool:
        """Return False if a leader's disk is still behind. It then applies nothing, so its backlog pauses the run."""
        behind = [write for write, _ in list(self._unwritten)[:-_UPDATES_AHEAD_OF_THE_DISK]]
        return not (self._run.leads and behind and concurrent.futures.wait(behind[-1:], timeout).not_done)

    def can_replay_from(self, step: int) -> bool:
        """Whether this peer can supply the bytes of every step after `step`, which must be in its log."""
        while step < min(self.replica.step, self.log.head.step) and self.bucket.holds(self.log.head_at(step + 1)):
            step += 1
        on_disk = self.state_dir is not None and self.state_dir.has_update(step + 1)
        return step >= self.replica.step or self._inbox.updates.find(step + 1) is not None or on_disk

    def stored_update(self, entry: Entry) -> Update | None:
        """Reads the disk, so keep it off the event loop."""
        return (
            self.state_dir.read_update(entry, self.format.part_sizes(entry.commit))
            if self.state_dir is not None
            else None
        )

    def drop_foreign_updates(self) -> None:
        """Delete stored updates from an abandoned branch, which an audit would report as damage."""

        def is_foreign(step: int) -> bool:
            return self.log.base.step < step <= self.log.head.step and not self.stored_update(self.log.entry_at(step))

        if self.state_dir is not None:
            self._disk.submit(self.state_dir.drop_updates, is_foreign)
