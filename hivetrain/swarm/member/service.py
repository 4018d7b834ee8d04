"""What a replica tells its leader, and what it does with the leader's word."""

import asyncio
import secrets
from collections.abc import Callable

from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Entry, Fingerprint, Head
from hivetrain.protocol.flush import Flushed
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.limits import CONTROL_MESSAGE_RATE, TokenBucket
from hivetrain.protocol.manifest import Options
from hivetrain.protocol.messages import Hello, Status, Welcome
from hivetrain.protocol.wire import Message
from hivetrain.swarm.accumulator import Accumulator, PendingWork
from hivetrain.swarm.allreduce.allreduce import AllReduce
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.election.poller import ElectionPoller
from hivetrain.swarm.inbox import NO_QUOTA, NOT_FINITE, Sync
from hivetrain.swarm.member.control_stream import ControlStream
from hivetrain.transport.runtime import TICK_SECONDS

ROLLED_BACK = "the run was rolled back"
OUTWEIGHED = "its last steps are not in the history that the run kept, which has more samples or is all that was left"
DIVERGED = (
    "the run's weights are not finite, and with no coordinator there is no checkpoint to go back to; "
    "start again with a lower learning rate, or with max_grad_norm"
)


# By then any peer that could take over has.
_STRANDED_SECONDS = timing.CUT_OFF_SECONDS + timing.POLL_SECONDS + timing.GATHER_SECONDS
_NOWHERE = Head(step=0, hash=bytes(32))


class StrandedError(SyncError):
    """A coordinator can still lead the run, if it starts again from its folder."""


class MemberService:
    """Runs on the event loop. The leader has one too, which it feeds directly."""

    def __init__(self, context: RunContext, accumulator: Accumulator | None) -> None:
        self.allreduce = AllReduce(context, accumulator, self.tell_leader)
        self.election_poller = ElectionPoller(context, self._progress)
        self.control_stream = ControlStream(context, self.election_poller, self)
        self.local_leader: Callable[[Message], None] | None = None
        self.closing = False
        self._is_leaving = False
        # The run's latest optimizer options.
        self.groups: tuple[Options, ...] = ()
        self._context = context
        self._accumulator = accumulator
        self._instance = secrets.token_bytes(32)
        self._reports = TokenBucket(CONTROL_MESSAGE_RATE / 4)
        self._report_is_due = False
        # A call of `join_afresh` that waits, with its head; and the call that the last hello was made for.
        self._wanted: tuple[asyncio.Future[Welcome], Head | None] | None = None
        self._asked_for: asyncio.Future[Welcome] | None = None
        self._has_all_accounts = context.may_lead(context.peer.peer_id)
        self._keeps_whole_log = self._log_is_the_runs = context.folder is not None

    @property
    def trains(self) -> bool:
        return self._accumulator is not None

    @property
    def step(self) -> int:
        return self.allreduce.member.head.step

    @property
    def can_lead(self) -> bool:
        context, inbox = self._context, self._context.inbox
        return (
            inbox.sync is Sync.IN_SYNC
            # Not a mere validator, which would not save the model.
            and (self.trains or context.folder is not None)
            and not (self.closing or inbox.error or (self.trains and inbox.backlog_full))
            and bool(context.node.contact.addresses)
            and context.may_lead(context.peer.peer_id)
            and self._has_all_accounts
        )

    def _progress(self) -> tuple[int | None, int, int]:
        context = self._context
        if context.inbox.sync is not Sync.IN_SYNC and not context.leads:
            return None, 0, 0
        turn = context.manifest.turn_of(context.peer.peer_id, context.election.standby_rank())
        return turn if self.can_lead else None, self.allreduce.member.held_step, context.log.ledger.samples

    def start(self) -> None:
        self.allreduce.reducer_service.start()
        self._context.tasks.spawn(self._keep_time())
        self.election_poller.start()

    def hello(self) -> Hello:
        context, node = self._context, self._context.node
        head = self.allreduce.member.head if context.inbox.sync is not Sync.STALE else None
        self._asked_for, head = self._wanted or (None, head)
        return Hello(
            public_key=node.identity.public.der,
            instance=self._instance,
            head=head,
            trains=self.trains,
            addresses=node.contact.addresses,
            # A coordinator that states a bandwidth offers to reduce, which a cap does not mean.
            bandwidth=node.settings.usable_bandwidth if self.trains or node.settings.bandwidth else None,
            name=node.settings.name or "",
            logged=self._landmarks(),
            part_key=self.allreduce.part_key.public,
        )

    def _landmarks(self) -> tuple[Head, ...]:
        """A trainer that may stand in for a coordinator keeps the whole log too, to give it back without a gap."""
        context = self._context
        if context.folder is None and not (context.manifest.durable and self._has_all_accounts):
            self._keeps_whole_log = False
            return ()
        self._keeps_whole_log = True
        return context.log.landmarks(self.step) if self._log_is_the_runs else (_NOWHERE,)

    def tell_leader(self, message: Message) -> None:
        (self.local_leader or self.control_stream.send)(message)

    def report(self) -> None:
        context, accumulator = self._context, self._accumulator
        self.allreduce.upload_if_invited()
        if self.local_leader is None and not self._reports.take(now := context.runtime.now()):
            if not self._report_is_due:
                self._report_is_due = True
                context.runtime.loop.call_later(self._reports.wait(now), self._report_late)
            return
        with context.inbox.changed:
            holding = accumulator.holding(context.manifest.settings.staleness_limit) if accumulator else None
            pending = accumulator.pending if accumulator else PendingWork()
            status = Status(
                in_sync=context.inbox.sync is Sync.IN_SYNC and not self._is_leaving,
                applied_step=context.replica.step,
                held_step=self.allreduce.member.held_step,
                samples=accumulator.waiting_samples(context.manifest.settings.staleness_limit) if accumulator else 0,
                base_step=pending.base_step,
                sealed_round=accumulator.sealed_round if accumulator else 0,
                can_lead=self.can_lead,
                changed_buffers=context.replica.buffers.changed,
                failed_batches=accumulator.failed_batches if accumulator else 0,
                speed=context.inbox.speed if context.manifest.settings.has_quotas else None,
                is_waiting=context.inbox.is_waiting,
                encoding=accumulator.round_being_sealed if accumulator else 0,
                holding=holding,
            )
        self.tell_leader(status)

    async def stop_contributing(self) -> None:
        """A leader has its own way, which is to hand over."""
        if self.control_stream.stream is not None:
            self._is_leaving = True
            self.report()
            # A plan that names this peer may be on its way.
            await asyncio.sleep(TICK_SECONDS)
            deadline, plan = self._context.runtime.now() + timing.GRACE_SECONDS, self.allreduce.member.plan
            while plan and (still := self.allreduce.member.plan) and still.round == plan.round:
                if self._context.runtime.now() > deadline:
                    return
                await asyncio.sleep(TICK_SECONDS / 5)

    def _report_late(self) -> None:
        self._report_is_due = False
        self.report()

    async def _keep_time(self) -> None:
        context, last_report = self._context, 0.0
        while not context.node.death.done():
            await asyncio.wait([context.node.death], timeout=TICK_SECONDS)
            now = context.runtime.now()
            self.allreduce.tick(now)
            self.control_stream.tick(now)
            if now - last_report >= timing.HEARTBEAT_SECONDS or context.is_last(self.step):
                last_report = now
                self.report()
        raise NetworkError(context.node.death.result())

    async def join_afresh(self, head: Head | None = None) -> Welcome:
        """Ask for the state again, or for the steps after `head`. They are kept for the replica that will come."""
        inbox = self._context.inbox
        # If the caller is interrupted from here on, its next `step()` starts the download again.
        inbox.set_sync(Sync.STALE, inbox.why_stale)
        welcomed = self._context.runtime.loop.create_future()
        self._wanted = welcomed, head
        self.control_stream.greet_again()
        try:
            while not welcomed.done():
                if inbox.error is not None:
                    raise inbox.error
                await asyncio.wait([welcomed], timeout=TICK_SECONDS)
        finally:
            self._wanted = None
        return welcomed.result()

    def check_wait(self, waited: float) -> None:
        context = self._context
        if context.inbox.why_stale == NOT_FINITE and not context.manifest.durable and waited > timing.CUT_OFF_SECONDS:
            raise SyncError(DIVERGED)
        stale = context.inbox.sync is not Sync.IN_SYNC and context.election.role == "seeking"
        if stale and context.folder is not None and self._has_all_accounts and waited > _STRANDED_SECONDS:
            raise StrandedError("the leader has gone before this coordinator could get the run's state")

    def catch_up(self, message: Message) -> None:
        """A peer that keeps the whole log first gets the commits that it missed."""
        log = self._context.log
        if isinstance(message, messages.Rewind):
            self._context.accounts_of_replica()
        if isinstance(message, messages.Rewind) and not self._log_is_the_runs:
            log.restart(message.head, message.accounts)
            self._log_is_the_runs = True
        elif isinstance(message, messages.Rewind):
            had_head = self.allreduce.member.head in log
            log.go_to(message.head, message.accounts)
            if had_head and self.allreduce.member.head not in log:
                self._context.inbox.set_sync(Sync.STALE, OUTWEIGHED)
        elif isinstance(message, messages.Committed):
            log.append(Entry.open(message.commit))
        else:
            raise ProtocolError(f"the leader sent {type(message).__name__} in place of a welcome")

    def accept(self, welcome: Welcome) -> None:
        context, inbox, me = self._context, self._context.inbox, self._context.peer.peer_id
        wanted = self._wanted[0] if self._wanted is not None and self._wanted[0] is self._asked_for else None
        if wanted is not None:
            self._wanted = None
            # Kept for `check_patience`, since the leader may turn out to have the same weights.
            inbox.set_sync(Sync.SYNCING, NOT_FINITE if inbox.why_stale == NOT_FINITE else "")
            wanted.set_result(welcome)
        elif welcome.donors and welcome.term.rollbacks > context.election.term.rollbacks:
            inbox.set_sync(Sync.STALE, ROLLED_BACK)
        elif welcome.donors and (inbox.sync is not Sync.STALE or inbox.why_stale == OUTWEIGHED):
            inbox.set_sync(Sync.STALE, OUTWEIGHED if welcome.forked else "the run has moved on while it was away")
        if welcome.term != context.election.term:
            inbox.forget_drift()
        context.accounts_of_replica()
        accounts_differ = context.folder is None and self._has_all_accounts != context.may_lead(me)
        if accounts_differ or (not self._keeps_whole_log and (wanted or welcome.donors)):
            context.log.restart(welcome.head, welcome.accounts)
        else:
            context.log.go_to(welcome.head, welcome.accounts, set_aside=False)
        self._has_all_accounts, self.groups = context.may_lead(me), welcome.groups
        if context.folder is not None:
            context.folder.write_manifest(context.run.signed)
        self.allreduce.restart(welcome.head)
        self.skip_to(welcome.accounts.get(me, Account()).position)
        self.report()

    def skip_to(self, position: int) -> None:
        if self._accumulator is not None:
            self._accumulator.skip_to(position)

    def handle(self, message: Message) -> None:
        context = self._context
        match message:
            case messages.Plan():
                if not message.revision:
                    context.inbox.end_quota()
                self.allreduce.planned(message)
                context.inbox.set_window(None)
            case messages.Quota():
                context.inbox.set_quota(message)
            case messages.Deal() if self._accumulator is not None:
                self._accumulator.receive(message)
                self.report()
            case messages.Encoding():
                self.allreduce.reducer_service.still_encoding(message)
            case messages.Window(seconds=seconds):
                context.inbox.set_window(seconds)
            case messages.Committed(commit=signed):
                entry = Entry.open(signed)
                context.log.append(entry)
                self.committed(entry)
            case messages.NextRoundFull(step=step):
                with context.inbox.changed:
                    context.inbox.held_for = step
            case Flushed(step=step):
                with context.inbox.changed:
                    context.inbox.flushed_step = step
            case messages.Abandoned():
                self.allreduce.abandoned()
            case messages.Fingerprinted(fingerprint=signed):
                context.inbox.compare(signed.signer.open(Fingerprint, signed), leaders=True)

    def committed(self, entry: Entry) -> None:
        self.groups = entry.commit.latest_groups
        self._context.count_tokens(entry.commit)
        self.allreduce.committed(entry)

    def lost_leader(self) -> None:
        self.allreduce.lost_leader()
        self._context.inbox.set_window(None)
        self._context.inbox.set_quota(NO_QUOTA)
        if self._context.inbox.sync is not Sync.STALE:
            self._context.log.cut(self.step, set_aside=False)
