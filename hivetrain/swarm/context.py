"""What the pieces of one replica's part in a run have in common."""

import concurrent.futures
import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future

from hivetrain.errors import CheckpointError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Commit, Entry, Head, Outcome, Term, Update
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.leader.dealer import Dealer
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.ranges import Ranges
from hivetrain.protocol.run import Run
from hivetrain.protocol.sample_hashes import SampleHashes
from hivetrain.replica.replica import Replica
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.strategies.layout import part_sizes
from hivetrain.swarm.deferred import SINGLE_THREADED_DEVICES, DeferredExecutor
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.session import Session
from hivetrain.swarm.state_transfer.bucket_history import BucketHistory

_SMALLEST_BACKLOG_BYTES = 512 << 20
# Twice an Adam snapshot: a joiner that has buffered this much is not catching up.
_BACKLOG_BYTES_PER_VALUE = 24
_MEMBER_HISTORY_BYTES = 4 << 20
_LEADER_HISTORY_BYTES = 32 << 20
_UPDATES_AHEAD_OF_THE_DISK = 4


class RunContext(Session):
    def __init__(
        self, peer: Peer, run: Run, term: Term, replica: Replica, log: CommitLog, folder: StateDir | None
    ) -> None:
        self.replica = replica
        self.log = log
        # Only a coordinator has one.
        self.folder = folder
        self.inbox = Inbox(
            backlog_budget=max(
                _SMALLEST_BACKLOG_BYTES, _BACKLOG_BYTES_PER_VALUE * run.manifest.blueprint.trained_values
            ),
            history_budget=_MEMBER_HISTORY_BYTES,
        )
        self._bytes_reported = 0
        self.sample_hashes = SampleHashes(peer.peer_id)
        super().__init__(peer, run, term, self.inbox.fail)
        self.deferred = DeferredExecutor(self.inbox, self.runtime)
        defers = any(each.working.device.type in SINGLE_THREADED_DEVICES for each in replica.parameters)
        # Where background tasks encode this peer's work, and where they read its replica.
        self.encoder: Executor = self.deferred if defers else self.runtime.encoder
        self.reader: Executor = self.deferred if defers else self.runtime.state
        # The rollbacks in the history that the replica is of, which a stale replica does not share with the run.
        self.replica_rollbacks = term.rollbacks
        self._known_accounts: Accounts | None = None
        # Where the replica was when the run turned out to have left its history.
        self._forked_at: Head | None = None
        # The writes of updates that have yet to reach the disk, with their sizes.
        self._unwritten: deque[tuple[Future[None], int]] = deque()
        self.bucket_history = BucketHistory(self)
        self.recount_tokens()
        peer.access.has_account = lambda member: member in self.log.ledger.accounts
        peer.access.listeners.append(lambda news: self.inbox.wake())
        if folder is not None:
            peer.access.listeners.insert(0, self._store_access_list)

    def _store_access_list(self, news: AccessEntries) -> None:
        """Before anyone hears the news, so that a restart never frees an invitation that was bound."""
        assert self.folder is not None
        try:
            self.folder.write_access_list(self.peer.access.access_list.whole())
        except CheckpointError as error:
            self.inbox.fail(error)

    def accounts_of_replica(self) -> Accounts:
        """Every peer's totals at the replica's step. Call it before the log starts again or closes, to keep them."""
        if (accounts := self.log.accounts_if_known(self.replica.head)) is not None:
            self._known_accounts = accounts
        return self.log.ledger.accounts if self._known_accounts is None else self._known_accounts

    def note_fork(self) -> None:
        self._forked_at = self.replica.head

    @property
    def is_finished(self) -> bool:
        """Steps that were rolled back do not count toward the run's end."""
        return self.is_last(self.replica.step) and self.replica.head != self._forked_at

    def recount_tokens(self) -> None:
        """From the log, which a rollback may have cut."""
        log, self.token_end = self.log, None
        if log.head != log.base:
            self.count_tokens(log.entry_at(log.head.step).commit)
        elif self.manifest.settings.is_spent((progress := self.data_progress()).samples, progress.tokens):
            self.token_end = log.head.step

    def data_progress(self) -> DataProgress:
        """At the log's head."""
        log = self.log
        data = log.entry_at(log.head.step).commit.data if log.head != log.base else self.replica.data
        return Outcome(None, log.ledger.samples, data).progress(self.manifest.settings)

    def new_dealer(self, term: Term) -> Dealer | None:
        """The first leader after a rollback skips the samples of the steps that were undone."""
        if (dataset := self.manifest.dataset) is None:
            return None
        progress = self.data_progress().model_copy(update={"dataset": dataset.id})
        if self.folder is not None and self.log.rollbacks_at(self.log.head.step) < term.rollbacks:
            used = Ranges(progress.used) | Ranges(self.folder.read_skipped(term.rollbacks))
            progress = progress.model_copy(update={"used": used.spans})
        return Dealer(progress, dataset.samples, self.log.head.step)

    def keep_history_for(self, leader_service: bool) -> None:
        self.inbox.history_budget = (
            max(_LEADER_HISTORY_BYTES, 3 * self.largest_update_bytes) if leader_service else _MEMBER_HISTORY_BYTES
        )

    def prepare_to_apply(self, update: Update) -> Callable[[], None]:
        """Call it in the thread that runs backward, and what it returns through `runtime.change_state`."""
        commit = update.entry.commit
        parts = self.partition.parts_of(commit)
        self.replica.before_commit()
        self.replica.drop_gradients()
        room = self.replica.strategy.make_room(parts)
        return functools.partial(self.replica.apply, update, parts, room, self.leads, self.is_last(commit.step))

    def deliver(self, update: Update) -> None:
        self.inbox.deliver(update)
        self.bucket_history.add(update)
        if self.folder is None:
            return self.log.trim(keep_from=self.replica.step)
        while self._unwritten and self._unwritten[0][0].done():
            self._unwritten.popleft()
        # A leader waits for its disk instead, since its restart and its laggards need every update.
        if self.leads or sum(size for _, size in self._unwritten) < self.inbox.backlog_budget:
            self._unwritten.append((self.runtime.disk.submit(self.folder.keep_update, update), update.size))

    def wait_for_disk(self, timeout: float) -> bool:
        """False if a leader's disk is still behind. It then applies nothing, so its backlog pauses the run."""
        behind = [write for write, _ in list(self._unwritten)[:-_UPDATES_AHEAD_OF_THE_DISK]]
        return not (self.leads and behind and concurrent.futures.wait(behind[-1:], timeout).not_done)

    def can_replay_from(self, step: int) -> bool:
        """Whether this peer can give the bytes of every step after that one, which is in its log."""
        while step < min(self.replica.step, self.log.head.step) and self.bucket_history.holds(
            self.log.head_at(step + 1)
        ):
            step += 1
        on_disk = self.folder is not None and self.folder.has_update(step + 1)
        return step >= self.replica.step or self.inbox.find(step + 1) is not None or on_disk

    def stored_update(self, entry: Entry) -> Update | None:
        """Reads the disk, so keep it off the event loop."""
        return self.folder.read_update(entry, self.part_sizes(entry.commit)) if self.folder is not None else None

    def drop_foreign_updates(self) -> None:
        """Those of a history that the run has left, which an audit could not tell from damaged ones."""

        def is_foreign(step: int) -> bool:
            return self.log.base.step < step <= self.log.head.step and not self.stored_update(self.log.entry_at(step))

        if self.folder is not None:
            self.runtime.disk.submit(self.folder.drop_updates, is_foreign)

    def part_sizes(self, commit: Commit) -> list[int]:
        return part_sizes(commit, self.partition, self.manifest.settings)

    def take_bytes_sent(self) -> int:
        """The bytes that this peer has sent since the last call."""
        before, self._bytes_reported = self._bytes_reported, self.node.traffic.sent
        return self._bytes_reported - before
