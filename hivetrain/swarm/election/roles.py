"""Moves a replica between following, taking over and leading."""

import asyncio
import contextlib
import logging

from hivetrain.errors import NetworkError, SyncError
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.messages import Contact, SteppedDown
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.election.takeover import Takeover
from hivetrain.swarm.inbox import NOT_FINITE, Sync
from hivetrain.swarm.leader.service import LeaderService
from hivetrain.swarm.member.service import DIVERGED, MemberService
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_NOBODY_REACHABLE = "no other peer can be reached, as in client mode, so none can lead"


class Roles:
    """Runs on the event loop."""

    def __init__(self, context: RunContext, member_service: MemberService, accounts: Accounts) -> None:
        self.leader_service: LeaderService | None = None
        self._context = context
        self._member_service = member_service
        self._accounts = accounts
        self._task: asyncio.Task[None] | None = None
        self._winner: Contact | None = None
        member_service.election_poller.is_member = lambda peer: (
            self.leader_service is not None and self.leader_service.is_member(peer)
        )
        member_service.election_poller.step_down = self._step_down

    def seek(self) -> None:
        self._context.election.remember(self._context.peer.remembered)
        self._task = self._context.tasks.spawn(self._run())
        for contact in self._context.peer.remembered:
            self._context.tasks.spawn(self._dial(contact))

    def lead(self, rollbacks: int) -> None:
        self._start_leading(rollbacks)
        self._task = self._context.tasks.spawn(self._run())

    async def _dial(self, contact: Contact) -> None:
        """A member that has been dialling this peer in vain is backing off, until it is dialled itself."""
        with contextlib.suppress(NetworkError):
            await self._context.node.connect(contact)

    async def _run(self) -> None:
        context, member_service = self._context, self._member_service
        while True:
            if self.leader_service is None:
                await member_service.control_stream.follow_until_called()
                rollbacks = await Takeover(context, member_service.allreduce).run(self._accounts)
                if context.election.leader is not None or context.manifest.founder != context.peer.peer_id:
                    logger.info("This peer leads the run now, from step %d", context.log.head.step)
                self._start_leading(rollbacks)
            await self._lead_until_relieved()
            member_service.control_stream.seek(stepped_down=True)

    def _start_leading(self, rollbacks: int) -> None:
        context, schedule = self._context, self._context.replica.schedule
        if not schedule.is_the_runs:
            logger.warning("This peer now sets the run's learning rate, and its schedule is not the last leader's")
        if schedule.scheduler is None and self._member_service.groups:
            schedule.take_options(self._member_service.groups)
        term = context.election.lead(context.node.contact, rollbacks, context.runtime.now())
        if context.folder is not None:
            context.folder.write_term(term)
        self._winner = context.former = None
        self._member_service.skip_to(context.log.ledger.account(context.peer.peer_id).position)
        self.leader_service = LeaderService(context, self._member_service, term)
        self.leader_service.start()
        context.share_contacts()

    def _step_down(self, winner: Contact) -> None:
        self._winner = winner

    async def _lead_until_relieved(self) -> None:
        context, inbox, leader_service = self._context, self._context.inbox, self.leader_service
        assert leader_service is not None
        while True:
            await asyncio.sleep(TICK_SECONDS / 2)
            if (winner := self._winner) is not None:
                logger.warning("%s also leads, with a history that outranks this one; following it", winner.peer)
                context.election.remember([winner])
                return await self._stop(SteppedDown(resumable=True, successor=winner), settle=False)
            if inbox.sync is not Sync.IN_SYNC:
                if leader_service.has_standby or context.manifest.durable:
                    return await self._stop(SteppedDown(resumable=True), settle=False)
                diverged = inbox.why_stale == NOT_FINITE
                await self._stop(SteppedDown(resumable=False, reason=f"its state was lost: {inbox.why_stale}"), False)
                raise SyncError(DIVERGED if diverged else f"the leader cannot go on: {inbox.why_stale}; start again")
            if leader_service.founder_is_back:
                logger.info("Handing the run back to its founder")
                return await self._stop(SteppedDown(resumable=True), settle=True)
            if leader_service.has_standby and self._member_service.trains and inbox.backlog_full:
                logger.warning("Handing the run over, because this peer has stopped calling step()")
                return await self._stop(SteppedDown(resumable=True), settle=True)

    async def _stop(self, goodbye: SteppedDown, settle: bool) -> None:
        assert self.leader_service is not None
        if settle:
            await self.leader_service.settle()
        # Before the farewell, so that no member who then canvasses is told that this peer still leads.
        self._context.election.claim(self._context.runtime.now())
        await self.leader_service.stop(goodbye)
        self.leader_service = None

    async def suspend(self) -> None:
        """Stop leading, and keep the members waiting for `lead`."""
        await self._cancel()
        if self.leader_service is None:
            self._task = self._context.tasks.spawn(self._run())
            raise SyncError("this peer no longer leads the run; try again")
        await self._stop(SteppedDown(resumable=True), settle=False)

    async def close(self) -> None:
        """A leader first serves the members that lack its last commits, and then hands over if it can."""
        context = self._context
        self._member_service.closing = True
        await self._cancel()
        if (leader_service := self.leader_service) is not None:
            await leader_service.settle()
            finished = context.is_last(context.log.head.step)
            unreachable = not finished and context.manifest.settings.standbys == ["all"]
            resumable = context.manifest.durable or leader_service.has_standby
            context.election.lost(context.runtime.now(), stepped_down=True)
            await leader_service.stop(SteppedDown(resumable=resumable, reason=_NOBODY_REACHABLE if unreachable else ""))
            self.leader_service = None

    async def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
