"""Gathers the steps that a peer must have before it leads, after a failover or a restart."""

import asyncio
import logging
from collections.abc import Sequence

from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol.commit import Entry, Update, best_branch
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.messages import Contact
from hivetrain.replica.replica import snapshot_head
from hivetrain.swarm import fetch_commits
from hivetrain.swarm.allreduce.allreduce import AllReduce
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.state_transfer.snapshot_download import SnapshotDownload
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

# Long enough for a member in client mode, which cannot be dialled, to come back by itself.
MEMBER_WAIT_SECONDS = 30.0
_ASK_SECONDS = 3.0


class CatchUpToLead:
    """Runs on the event loop. It prefers updates, which their commits prove, to a snapshot, which it must trust."""

    def __init__(self, peer: Peer, run: RunState, history: History, inbox: Inbox, allreduce: AllReduce) -> None:
        self._node, self._runtime, self._peer = peer.node, peer.runtime, peer
        self._run, self._history, self._log = run, history, history.log
        self._replica, self._inbox = history.replica, inbox
        self._allreduce = allreduce

    @property
    def _held(self) -> int:
        return self._allreduce.member.head.step

    async def run(self, accounts: Accounts) -> int:
        """Catch up, and return the rollback count of the adopted history. `accounts` are used if the log was lost."""
        log = self._log
        # Only a restarted peer can have signed steps whose bytes it lacks, and their members may not be back yet.
        waits = log.head.step > self._held and bool(self._peer.remembered)
        deadline = self._runtime.now() + (MEMBER_WAIT_SECONDS if waits else 0)
        if (head := self._allreduce.member.head) not in log:
            await self._adopt_commits()
        if head not in log:
            logger.warning("The commit log does not have the checkpoint's step %d, so it starts there", head.step)
            log.restart(head, accounts)
        while True:
            await self._adopt_commits()
            await self._replay()
            for donor in self._ahead_of(self._held):
                if self._held < log.head.step and await self._take_snapshot(donor):
                    await self._replay()
            if self._held == log.head.step or self._runtime.now() >= deadline:
                break
            await asyncio.sleep(1)
        if self._held < log.head.step:
            logger.warning(
                "Nobody has steps %d to %d, so the run goes back to step %d", self._held + 1, log.head.step, self._held
            )
            log.cut(self._held)
        return max(self._run.election.term.rollbacks, log.rollbacks_at(log.head.step))

    def _ahead_of(self, step: int) -> Sequence[Contact]:
        return self._run.election.survivors_past(step)

    async def _adopt_commits(self) -> None:
        head = self._log.head

        async def later_commits(member: Contact) -> list[Entry]:
            try:
                return await fetch_commits.download_commits(self._node, member, self._run.may_lead, head, _ASK_SECONDS)
            except (NetworkError, ProtocolError):
                return []

        branches = await asyncio.gather(*map(later_commits, self._ahead_of(head.step)))
        for entry in best_branch(branches, self._run.election.term.rollbacks):
            self._log.append(entry)

    async def _replay(self) -> None:
        for entry in self._log.entries_after(self._held):
            while self._inbox.updates.is_full:
                await asyncio.sleep(TICK_SECONDS)
            stored = await self._runtime.loop.run_in_executor(self._runtime.disk, self._history.stored_update, entry)
            if (update := stored or await self._fetch(entry)) is None:
                return
            (self._inbox.deliver if stored else self._history.deliver)(update)
            self._allreduce.restart(entry.head)

    async def _fetch(self, entry: Entry) -> Update | None:
        for source in self._ahead_of(entry.commit.step - 1):
            try:
                payloads = await fetch_commits.download_parts(self._node, source, entry, range(len(entry.commit.parts)))
            except (NetworkError, ProtocolError):
                continue
            return Update(entry, tuple(payloads))
        return None

    async def _take_snapshot(self, donor: Contact) -> bool:
        download = SnapshotDownload(self._peer, self._run, donor, self._held + 1)
        try:
            snapshot = await download.run()
            head = snapshot_head(snapshot)
            if head not in self._log or head.step <= self._held:
                raise ProtocolError("its state is not from this run's history")

            def load() -> None:
                self._runtime.change_state(lambda: self._replica.load_snapshot(snapshot, self._log.outcome_at))

            await asyncio.wrap_future(self._inbox.ask_caller(load))
        except (NetworkError, ProtocolError, SyncError) as error:
            logger.info("Cannot take the state from %s: %s", donor.peer, error)
            download.close()
            return False
        # It is not closed on cancellation, since the caller's thread may be halfway through loading it.
        download.close()
        logger.info("Took the state at step %d from %s", head.step, donor.peer)
        self._allreduce.restart(head)
        return True
