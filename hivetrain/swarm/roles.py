"""Moves a replica between following, taking over and leading."""

import asyncio
import contextlib
import logging

from hivetrain.errors import NetworkError, SyncError
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.messages import Contact, SteppedDown
from hivetrain.protocol.sync import Cause
from hivetrain.swarm.election.catch_up_to_lead import CatchUpToLead
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.leader.service import LeaderService
from hivetrain.swarm.member.service import MemberService
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.sync_text import DIVERGED, explain
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_NOBODY_REACHABLE = "no other peer can be reached, as in client mode, so none can lead"


class Roles:
    """Runs on the event loop."""

    def __init__(
        self,
        peer: Peer,
        run: RunState,
        history: History,
        inbox: Inbox,
        member: MemberService,
        accounts: Accounts,
    ) -> None:
        self._node, self._runtime, self._peer = peer.node, peer.runtime, peer
        self._run, self._history, self._log = run, history, history.log
        self._replica, self._inbox, self._tasks = history.replica, inbox, run.tasks
        self.leader_service: LeaderService | None = None
        self._member = member
        self._accounts = accounts
        self._task: asyncio.Task[None] | None = None

    def seek(self) -> None:
        self._run.election.remember(self._peer.remembered)
        self._task = self._tasks.spawn(self._follow_and_lead())
        for contact in self._peer.remembered:
            self._tasks.spawn(self._dial(contact))

    def lead(self, rollbacks: int) -> None:
        self._start_leading(rollbacks)
        self._task = self._tasks.spawn(self._follow_and_lead())

    async def _dial(self, contact: Contact) -> None:
        """Dial a former member. If it has dialled this peer in vain, libp2p backs off until it is dialled in turn."""
        with contextlib.suppress(NetworkError):
            await self._node.connect(contact)

    async def _follow_and_lead(self) -> None:
        member = self._member
        while True:
            if self.leader_service is None:
                await member.control_stream.follow_until_elected()
                catch_up = CatchUpToLead(self._peer, self._run, self._history, self._inbox, member.allreduce)
                rollbacks = await catch_up.run(self._accounts)
                if self._run.election.leader is not None or self._run.manifest.founder != self._node.peer_id:
                    logger.info("This peer leads the run now, from step %d", self._log.head.step)
                self._start_leading(rollbacks)
            await self._lead_until_relieved()
            member.control_stream.seek(stepped_down=True)

    def _start_leading(self, rollbacks: int) -> None:
        schedule = self._replica.schedule
        if not schedule.is_the_runs:
            logger.warning("This peer now sets the run's learning rate, and its schedule is not the last leader's")
        if schedule.scheduler is None and self._member.groups:
            schedule.take_options(self._member.groups)
        term = self._run.election.lead(self._node.contact, rollbacks, self._runtime.now())
        if self._history.state_dir is not None:
            self._history.state_dir.write_term(term)
        self._member.election_poller.outranked_by = self._run.former = None
        self._member.skip_to(self._log.ledger.account(self._node.peer_id).position)
        self.leader_service = LeaderService(self._peer, self._run, self._history, self._inbox, self._member, term)
        self.leader_service.start()
        self._run.share_contacts()

    async def _lead_until_relieved(self) -> None:
        inbox, leader_service = self._inbox, self.leader_service
        assert leader_service is not None
        while True:
            await asyncio.sleep(TICK_SECONDS / 2)
            if (winner := self._member.election_poller.outranked_by) is not None:
                logger.warning("%s also leads, with a history that outranks this one; following it", winner.peer)
                self._run.election.remember([winner])
                return await self._stop(SteppedDown(resumable=True, successor=winner), settle=False)
            if not inbox.sync.in_sync:
                if leader_service.has_standby or self._run.manifest.durable:
                    return await self._stop(SteppedDown(resumable=True), settle=False)
                reason, why = inbox.sync.reason, explain(inbox.sync.reason)
                await self._stop(SteppedDown(resumable=False, reason=f"its state was lost: {why}"), settle=False)
                is_diverged = reason is Cause.NOT_FINITE
                raise SyncError(DIVERGED if is_diverged else f"the leader cannot go on: {why}; start again")
            if leader_service.founder_is_back:
                logger.info("Handing the run back to its founder")
                return await self._stop(SteppedDown(resumable=True), settle=True)
            if leader_service.has_standby and self._member.trains and inbox.updates.is_full:
                logger.warning("Handing the run over, because this peer has stopped calling step()")
                return await self._stop(SteppedDown(resumable=True), settle=True)

    async def _stop(self, goodbye: SteppedDown, settle: bool) -> None:
        assert self.leader_service is not None
        if settle:
            await self.leader_service.settle()
        # Change the role before the goodbye, so that no member who then polls is told that this peer still leads.
        self._run.election.claim(self._runtime.now())
        await self.leader_service.stop(goodbye)
        self.leader_service = None

    async def suspend(self) -> None:
        """Stop leading, and keep the members waiting for `lead`."""
        await self._cancel()
        if self.leader_service is None:
            self._task = self._tasks.spawn(self._follow_and_lead())
            raise SyncError("this peer no longer leads the run; try again")
        await self._stop(SteppedDown(resumable=True), settle=False)

    async def close(self) -> None:
        """A leader first serves the members that lack its last commits, and then hands over if it can."""
        self._member.closing = True
        await self._cancel()
        if (leader_service := self.leader_service) is not None:
            await leader_service.settle()
            finished = self._run.is_last(self._log.head.step)
            unreachable = not finished and self._run.settings.standbys == ["all"]
            resumable = self._run.manifest.durable or leader_service.has_standby
            self._run.election.lost(self._runtime.now(), stepped_down=True)
            await leader_service.stop(SteppedDown(resumable=resumable, reason=_NOBODY_REACHABLE if unreachable else ""))
            self.leader_service = None

    async def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
