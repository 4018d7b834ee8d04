"""Moves a replica between following, taking over and leading."""

import asyncio
import contextlib
import logging

from hivetrain.errors import NetworkError, SyncError
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.messages import Contact, Farewell
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.inbox import NOT_FINITE, Sync
from hivetrain.swarm.leading import Leading
from hivetrain.swarm.membership import DIVERGED, Membership
from hivetrain.swarm.runtime import TICK_SECONDS
from hivetrain.swarm.takeover import Takeover

logger = logging.getLogger(__name__)

_NOBODY_REACHABLE = "no other peer can be reached, as in client mode, so none can lead"


class Roles:
    """Runs on the event loop."""

    def __init__(self, context: RunContext, membership: Membership, accounts: Accounts) -> None:
        self.leading: Leading | None = None
        self._context = context
        self._membership = membership
        self._accounts = accounts
        self._task: asyncio.Task[None] | None = None
        self._winner: Contact | None = None
        membership.canvassing.seated = lambda peer: self.leading is not None and self.leading.is_seated(peer)
        membership.canvassing.give_way = self._give_way

    def seek(self) -> None:
        self._context.succession.remember(self._context.peer.remembered)
        self._task = self._context.tasks.spawn(self._run())
        for contact in self._context.peer.remembered:
            self._context.tasks.spawn(self._knock(contact))

    def lead(self, rollbacks: int) -> None:
        self._start_leading(rollbacks)
        self._task = self._context.tasks.spawn(self._run())

    async def _knock(self, contact: Contact) -> None:
        """A member that has been dialling this peer in vain is backing off, until it is dialled itself."""
        with contextlib.suppress(NetworkError):
            await self._context.node.connect(contact)

    async def _run(self) -> None:
        context, membership = self._context, self._membership
        while True:
            if self.leading is None:
                await membership.following.follow_until_called()
                rollbacks = await Takeover(context, membership.rounds).run(self._accounts)
                if context.succession.leader is not None or context.manifest.founder != context.peer.peer_id:
                    logger.info("This peer leads the run now, from step %d", context.log.head.step)
                self._start_leading(rollbacks)
            await self._lead_until_relieved()
            membership.following.seek(said_farewell=True)

    def _start_leading(self, rollbacks: int) -> None:
        context, schedule = self._context, self._context.replica.schedule
        if not schedule.is_the_runs:
            logger.warning("This peer now sets the run's learning rate, and its schedule is not the last leader's")
        if schedule.scheduler is None and self._membership.groups:
            schedule.take_options(self._membership.groups)
        term = context.succession.lead(context.node.contact, rollbacks, context.runtime.now())
        if context.folder is not None:
            context.folder.write_term(term)
        self._winner = context.former = None
        self._membership.skip_to(context.log.ledger.account(context.peer.peer_id).position)
        self.leading = Leading(context, self._membership, term)
        self.leading.start()
        context.share_contacts()

    def _give_way(self, winner: Contact) -> None:
        self._winner = winner

    async def _lead_until_relieved(self) -> None:
        context, inbox, leading = self._context, self._context.inbox, self.leading
        assert leading is not None
        while True:
            await asyncio.sleep(TICK_SECONDS / 2)
            if (winner := self._winner) is not None:
                logger.warning("%s also leads, with a history that outranks this one; following it", winner.peer)
                context.succession.remember([winner])
                return await self._stop(Farewell(resumable=True, successor=winner), settle=False)
            if inbox.sync is not Sync.IN_SYNC:
                if leading.has_standby or context.manifest.durable:
                    return await self._stop(Farewell(resumable=True), settle=False)
                diverged = inbox.why_stale == NOT_FINITE
                await self._stop(Farewell(resumable=False, reason=f"its state was lost: {inbox.why_stale}"), False)
                raise SyncError(DIVERGED if diverged else f"the leader cannot go on: {inbox.why_stale}; start again")
            if leading.founder_is_back:
                logger.info("Handing the run back to its founder")
                return await self._stop(Farewell(resumable=True), settle=True)
            if leading.has_standby and self._membership.trains and inbox.backlog_full:
                logger.warning("Handing the run over, because this peer has stopped calling step()")
                return await self._stop(Farewell(resumable=True), settle=True)

    async def _stop(self, farewell: Farewell, settle: bool) -> None:
        assert self.leading is not None
        if settle:
            await self.leading.settle()
        # Before the farewell, so that no member who then canvasses is told that this peer still leads.
        self._context.succession.claim(self._context.runtime.now())
        await self.leading.stop(farewell)
        self.leading = None

    async def suspend(self) -> None:
        """Stop leading, and keep the members waiting for `lead`."""
        await self._cancel()
        if self.leading is None:
            self._task = self._context.tasks.spawn(self._run())
            raise SyncError("this peer no longer leads the run; try again")
        await self._stop(Farewell(resumable=True), settle=False)

    async def close(self) -> None:
        """A leader first serves the members that lack its last commits, and then hands over if it can."""
        context = self._context
        self._membership.closing = True
        await self._cancel()
        if (leading := self.leading) is not None:
            await leading.settle()
            finished = context.is_last(context.log.head.step)
            unreachable = not finished and context.manifest.settings.standbys == ["all"]
            resumable = context.manifest.durable or leading.has_standby
            context.succession.lost(context.runtime.now(), said_farewell=True)
            await leading.stop(Farewell(resumable=resumable, reason=_NOBODY_REACHABLE if unreachable else ""))
            self.leading = None

    async def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
