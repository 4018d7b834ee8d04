"""What a replica reports to its leader, and how it acts on the leader's messages."""

import asyncio

from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Entry, Fingerprint, Head
from hivetrain.protocol.flush import Flushed
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.limits import CONTROL_MESSAGE_RATE, TokenBucket
from hivetrain.protocol.manifest import Options
from hivetrain.protocol.messages import Hello, Status, Welcome
from hivetrain.protocol.sync import AskedForState, Cause, Welcomed
from hivetrain.protocol.wire import Message
from hivetrain.swarm.accumulator import Accumulator, PendingWork
from hivetrain.swarm.allreduce.allreduce import AllReduce
from hivetrain.swarm.election.poller import ElectionPoller
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import NO_QUOTA, Inbox
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.member.control_stream import ControlStream
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.sync_text import DIVERGED
from hivetrain.transport.runtime import TICK_SECONDS

# After this long without a leader, any peer that could take over would have done so.
_STRANDED_SECONDS = timing.CUT_OFF_SECONDS + timing.POLL_SECONDS + timing.GATHER_SECONDS
_NOWHERE = Head(step=0, hash=bytes(32))


class LeaderGoneError(SyncError):
    """The leader left before this coordinator got the state. It can still lead if it restarts from its folder."""


class MemberService:
    """Runs on the event loop. The leader has one too, which it feeds directly."""

    def __init__(
        self,
        peer: Peer,
        run: RunState,
        history: History,
        inbox: Inbox,
        allreduce: AllReduce,
        accumulator: Accumulator | None,
        link: LeaderLink,
    ) -> None:
        self._node, self._runtime, self._run = peer.node, peer.runtime, run
        self._history, self._log, self._replica = history, history.log, history.replica
        self._inbox, self._tasks = inbox, run.tasks
        self.allreduce, self.link = allreduce, link
        self.election_poller = ElectionPoller(peer, run, link, self._progress)
        self.control_stream = ControlStream(peer, run, link, self.election_poller, self)
        self.closing = False
        self._is_leaving = False
        # The run's latest optimizer options.
        self.groups: tuple[Options, ...] = ()
        self._accumulator = accumulator
        self._instance = peer.runtime.random.randbytes(32)
        self._reports = TokenBucket(CONTROL_MESSAGE_RATE / 4)
        self._report_is_due = False
        # The pending call of `join_afresh`, with its head, and the call for which the last hello was sent.
        self._wanted: tuple[asyncio.Future[Welcome], Head | None] | None = None
        self._asked_for: asyncio.Future[Welcome] | None = None
        self._has_all_accounts = self._run.may_lead(self._node.peer_id)
        self._keeps_whole_log = self._log_is_the_runs = self._history.state_dir is not None

    @property
    def trains(self) -> bool:
        return self._accumulator is not None

    @property
    def step(self) -> int:
        return self.allreduce.member.head.step

    @property
    def can_lead(self) -> bool:
        inbox = self._inbox
        return (
            inbox.sync.in_sync
            # A peer that only validates does not lead, since it would not save the model.
            and (self.trains or self._history.state_dir is not None)
            and not (self.closing or inbox.error or (self.trains and inbox.updates.is_full))
            and bool(self._node.contact.addresses)
            and self._run.may_lead(self._node.peer_id)
            and self._has_all_accounts
        )

    def _progress(self) -> tuple[int | None, int, int]:
        if not self._inbox.sync.in_sync and not self._run.leads:
            return None, 0, 0
        turn = self._run.manifest.turn_of(self._node.peer_id, self._run.election.standby_rank())
        return turn if self.can_lead else None, self.allreduce.member.held_step, self._log.ledger.samples

    def start(self) -> None:
        self.allreduce.reducer_service.start()
        self._tasks.spawn(self._keep_time())
        self.election_poller.start()

    def hello(self) -> Hello:
        node = self._node
        head = self.allreduce.member.head if not self._inbox.sync.is_stale else None
        self._asked_for, head = self._wanted or (None, head)
        return Hello(
            public_key=node.identity.public.der,
            instance=self._instance,
            head=head,
            trains=self.trains,
            addresses=node.contact.addresses,
            # A coordinator that states a bandwidth offers to reduce, so a mere upload cap is not stated as one.
            bandwidth=node.settings.usable_bandwidth if self.trains or node.settings.bandwidth else None,
            name=node.settings.name or "",
            logged=self._sample_heads(),
            part_key=self.allreduce.part_key.public,
        )

    def _sample_heads(self) -> tuple[Head, ...]:
        """Return the positions for `Hello.logged`, if this peer keeps the whole log.

        Coordinators do, and so do trainers that may stand in for one, so that they can hand it back without a gap.
        """
        if self._history.state_dir is None and not (self._run.manifest.durable and self._has_all_accounts):
            self._keeps_whole_log = False
            return ()
        self._keeps_whole_log = True
        return self._log.sample_heads(self.step) if self._log_is_the_runs else (_NOWHERE,)

    def note_fork(self) -> None:
        self._history.note_fork()

    def report_soon(self) -> None:
        """Any thread may call this."""
        self._runtime.loop.call_soon_threadsafe(self.report)

    def report(self) -> None:
        accumulator = self._accumulator
        self.allreduce.upload_if_invited()
        if self.link.local is None and not self._reports.take(now := self._runtime.now()):
            if not self._report_is_due:
                self._report_is_due = True
                self._runtime.loop.call_later(self._reports.wait(now), self._report_late)
            return
        with self._inbox.changed:
            holding = accumulator.holding(self._run.settings.staleness_limit) if accumulator else None
            pending = accumulator.pending if accumulator else PendingWork()
            status = Status(
                in_sync=self._inbox.sync.in_sync and not self._is_leaving,
                applied_step=self._replica.step,
                held_step=self.allreduce.member.held_step,
                samples=accumulator.waiting_samples(self._run.settings.staleness_limit) if accumulator else 0,
                base_step=pending.base_step,
                sealed_round=accumulator.sealed_round if accumulator else 0,
                can_lead=self.can_lead,
                changed_buffers=self._replica.buffers.changed,
                failed_batches=accumulator.failed_batches if accumulator else 0,
                speed=self._inbox.speed if self._run.settings.has_quotas else None,
                is_waiting=self._inbox.is_waiting,
                encoding=accumulator.round_being_sealed if accumulator else 0,
                holding=holding,
            )
        self.link.send(status)

    async def stop_contributing(self) -> None:
        """Leave the rounds, and wait briefly for the open one. A leader hands over instead, so it does nothing here."""
        if self.link.is_following:
            self._is_leaving = True
            self.report()
            # A plan that names this peer may be on its way.
            await asyncio.sleep(TICK_SECONDS)
            deadline, plan = self._runtime.now() + timing.GRACE_SECONDS, self.allreduce.member.plan
            while plan and (still := self.allreduce.member.plan) and still.round == plan.round:
                if self._runtime.now() > deadline:
                    return
                await asyncio.sleep(TICK_SECONDS / 5)

    def _report_late(self) -> None:
        self._report_is_due = False
        self.report()

    async def _keep_time(self) -> None:
        last_report = 0.0
        while not self._node.death.done():
            await asyncio.wait([self._node.death], timeout=TICK_SECONDS)
            now = self._runtime.now()
            self.allreduce.tick(now)
            self.control_stream.tick(now)
            if now - last_report >= timing.HEARTBEAT_SECONDS or self._run.is_last(self.step):
                last_report = now
                self.report()
        raise NetworkError(self._node.death.result())

    async def join_afresh(self, head: Head | None = None) -> Welcome:
        """Ask for the state again, or for the steps after `head`. New commits are queued while the state loads."""
        inbox = self._inbox
        # If the caller is interrupted from here on, its next `step()` starts the download again.
        inbox.update_sync(AskedForState())
        welcomed = self._runtime.loop.create_future()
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
        if (
            self._inbox.sync.reason is Cause.NOT_FINITE
            and not self._run.manifest.durable
            and waited > timing.CUT_OFF_SECONDS
        ):
            raise SyncError(DIVERGED)
        stale = not self._inbox.sync.in_sync and self._run.election.role == "seeking"
        if stale and self._history.state_dir is not None and self._has_all_accounts and waited > _STRANDED_SECONDS:
            raise LeaderGoneError("the leader has gone before this coordinator could get the run's state")

    def catch_up(self, message: Message) -> None:
        """Take the missed commits that the leader sends before its welcome, to a peer that keeps the whole log."""
        log = self._log
        if isinstance(message, messages.Rewind):
            self._history.accounts_of_replica()
        if isinstance(message, messages.Rewind) and not self._log_is_the_runs:
            log.restart(message.head, message.accounts)
            self._log_is_the_runs = True
        elif isinstance(message, messages.Rewind):
            had_head = self.allreduce.member.head in log
            log.go_to(message.head, message.accounts)
            if had_head and self.allreduce.member.head not in log:
                self._inbox.update_sync(Cause.OUTWEIGHED)
        elif isinstance(message, messages.Committed):
            log.append(Entry.open(message.commit))
        else:
            raise ProtocolError(f"the leader sent {type(message).__name__} in place of a welcome")

    def accept(self, welcome: Welcome) -> None:
        inbox, me = self._inbox, self._node.peer_id
        wanted = self._wanted[0] if self._wanted is not None and self._wanted[0] is self._asked_for else None
        was_rolled_back = welcome.term.rollbacks > self._run.election.term.rollbacks
        inbox.update_sync(Welcomed(wanted is not None, bool(welcome.donors), was_rolled_back, welcome.forked))
        if wanted is not None:
            self._wanted = None
            wanted.set_result(welcome)
        if welcome.term != self._run.election.term:
            inbox.forget_drift()
        self._history.accounts_of_replica()
        accounts_differ = self._history.state_dir is None and self._has_all_accounts != self._run.may_lead(me)
        if accounts_differ or (not self._keeps_whole_log and (wanted or welcome.donors)):
            self._log.restart(welcome.head, welcome.accounts)
        else:
            self._log.go_to(welcome.head, welcome.accounts, set_aside=False)
        self._has_all_accounts, self.groups = self._run.may_lead(me), welcome.groups
        if self._history.state_dir is not None:
            self._history.state_dir.write_manifest(self._run.description.signed)
        self.allreduce.restart(welcome.head)
        self.allreduce.has_leaders_backlog = wanted is not None and welcome.run_step > welcome.head.step + 1
        self.skip_to(welcome.accounts.get(me, Account()).position)
        self.report()

    def skip_to(self, position: int) -> None:
        if self._accumulator is not None:
            self._accumulator.skip_to(position)

    def handle(self, message: Message) -> None:
        match message:
            case messages.Plan():
                if not message.revision:
                    self._inbox.end_quota()
                self.allreduce.planned(message)
                self._inbox.set_window(None)
            case messages.Quota():
                self._inbox.set_quota(message)
            case messages.Deal() if self._accumulator is not None:
                self._accumulator.receive(message)
                self.report()
            case messages.Encoding():
                self.allreduce.reducer_service.still_encoding(message)
            case messages.Window(seconds=seconds):
                self._inbox.set_window(seconds)
            case messages.Committed(commit=signed):
                entry = Entry.open(signed)
                self._log.append(entry)
                self.committed(entry)
            case messages.NextRoundFull(step=step):
                with self._inbox.changed:
                    self._inbox.held_for = step
            case Flushed(step=step):
                with self._inbox.changed:
                    self._inbox.flushed_step = step
            case messages.Abandoned():
                self.allreduce.abandoned()
            case messages.Fingerprinted(fingerprint=signed):
                self._inbox.compare(signed.signer.open(Fingerprint, signed), leaders=True)

    def committed(self, entry: Entry) -> None:
        self.groups = entry.commit.latest_groups
        self._run.count_tokens(entry.commit)
        self.allreduce.committed(entry)

    def lost_leader(self) -> None:
        self.allreduce.lost_leader()
        self._inbox.set_window(None)
        self._inbox.set_quota(NO_QUOTA)
        if not self._inbox.sync.is_stale:
            self._log.cut(self.step, set_aside=False)
