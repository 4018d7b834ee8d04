"""Carries out the leader's decisions, and serves the members' control streams."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from hivetrain.config.base import quote
from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import messages, timing
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Doubt, Entry, Fingerprint, PartRecord, Statement, Term
from hivetrain.protocol.flush import Flush
from hivetrain.protocol.leader.actions import Action, Decide, Expel, Tell
from hivetrain.protocol.leader.forwarding import Forwarding
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.limits import CONTROL_MESSAGE_RATE, TokenBucket
from hivetrain.protocol.messages import Committed, Contact, Hello, Reduced, SteppedDown
from hivetrain.protocol.orders import SubmitOrder
from hivetrain.protocol.overview import GetOverview
from hivetrain.protocol.signing import PublicKey
from hivetrain.protocol.wire import Message, Payload, printable
from hivetrain.strategies.buffer_parts import check_buffers
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.leader.broadcaster import Broadcaster
from hivetrain.swarm.leader.commit_signer import CommitSigner
from hivetrain.swarm.leader.handshake import Handshake
from hivetrain.swarm.leader.order_rpc import OrderService
from hivetrain.swarm.leader.status_rpc import StatusService
from hivetrain.swarm.leader.validation import Validation
from hivetrain.swarm.member.service import MemberService
from hivetrain.swarm.peer.admission import AdmissionService
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.libp2p.load_balancing import split_by_bandwidth
from hivetrain.transport.requests import CONTROL_PROTOCOL
from hivetrain.transport.runtime import TICK_SECONDS, Tasks
from hivetrain.transport.stream import FRAME_SECONDS, Stream

logger = logging.getLogger(__name__)

_LINGER_SECONDS, _LONGEST_LINGER_SECONDS = 15.0, 120.0
_FOUNDERS_LAG = 2
_FAILED_BATCHES = 3
_SECONDS_BETWEEN_PAUSE_WARNINGS = 600.0
_ADVICE_FOR_A_SLOW_COORDINATOR = (
    "; give this coordinator more cores, a faster disk or --replica_device cuda, or raise target_batch_size"
)


class LeaderService:
    """Leads the run for one term. Runs on the event loop, beside this peer's own `MemberService`."""

    def __init__(
        self, peer: Peer, run: RunState, history: History, inbox: Inbox, own: MemberService, term: Term
    ) -> None:
        self._node, self._runtime, self._access = peer.node, peer.runtime, peer.access
        self._peer, self._run, self._history = peer, run, history
        self._log, self._format, self._inbox = history.log, history.format, inbox
        self._own = own
        self._me = self._node.peer_id
        self._validation = Validation(peer, run, history)
        self._admission = AdmissionService(self._access)
        manifest, log = self._run.manifest, self._log
        self._leader = Leader(
            self._me,
            manifest.settings,
            log.head,
            term,
            self._format.partition,
            split_by_bandwidth,
            log.ledger,
            manifest.founder,
            self._history.new_dealer(term),
        )
        self._signer = CommitSigner(peer, run, history, term, self._validation, self._leader.member_table)
        self.status_service = StatusService(peer, run, history, self._leader)
        self._streams: dict[str, Stream] = {}
        self._forwarding = Forwarding(self._me, self._leader.member_table)
        self._broadcaster = Broadcaster(self._streams, self._forwarding, self._runtime.now)
        self._requests: dict[type[Message], Any] = {
            messages.GetBroadcast: self._broadcaster.answer,
            messages.GetTrainers: self._show_trainers,
            GetOverview: self.status_service.answer,
            SubmitOrder: OrderService(peer.access, run, history.replica.schedule, self._leader).answer,
            **self._admission.requests,
        }
        self._history.recount_tokens()
        self._run.earliest_end = log.head.step
        self._leader.last_step, self._leader.halted = self._run.last_step, self._run.is_paused
        self._leader.windows.length = lambda seconds: peer.window_length(seconds)
        self._members = self._leader.member_table.members
        self._handshake = Handshake(peer, run, history, self._leader.member_table)
        self._tasks = Tasks(self._inbox.fail)
        self._unheard: list[Entry] = []
        self.founder_is_back = False
        self._joiner_may_return_until = self._next_pause_warning = 0.0
        self._settling = self._stopped = self._members_changed = False
        # Messages to and from this peer's own member are queued, so that neither side is re-entered from the other.
        self._local: asyncio.Queue[tuple[bool, Message]] = asyncio.Queue()

    @property
    def members(self) -> list[str]:
        return [peer for peer, member in list(self._members.items()) if member.in_sync and peer != self._me]

    @property
    def nobody_has_gradients(self) -> bool:
        """Whether every trainer says that its latest gradients were not finite."""
        statuses = [member.status for member in list(self._members.values()) if member.hello.trains and member.in_sync]
        return bool(statuses) and all(status and status.failed_batches >= _FAILED_BATCHES for status in statuses)

    @property
    def alone(self) -> bool:
        return not self._streams

    @property
    def has_standby(self) -> bool:
        return bool(self._leader.standby_list.standbys)

    def is_member(self, peer: str) -> bool:
        return peer in self._streams

    def relays(self) -> tuple[Contact, ...]:
        return tuple(
            member.contact for member in self._members.values() if member.hello.auxiliary and member.contact.is_direct
        )

    def trainers(self) -> messages.Trainers:
        return messages.Trainers(
            in_sync={peer: member.in_sync for peer, member in self._members.items() if member.hello.trains}
        )

    async def _show_trainers(self, stream: Stream, request: messages.GetTrainers) -> None:
        stream.send(self.trainers())

    def _broadcast_access_changes(self, news: AccessEntries) -> None:
        for ruling in news.rulings:
            if ruling.bars and ruling.subject in self._members:
                logger.warning("Banned %s: %s", ruling.subject, printable(ruling.reason))
        for claim in news.claims:
            logger.info("%s has come as %s", quote(self._access.access_list.name_of(claim.peer)), claim.peer)
        leader = self._leader
        if news.orders:
            # If rounds cover a slice each, the last must be dense. The open round is not, so the run needs another.
            passes_a_round = leader.has_open_round and self._run.settings.takes_turns
            passes_a_round &= leader.last_step != leader.head.step + 1
            self._run.earliest_end = leader.head.step + (not leader.finished) + passes_a_round
        self._broadcaster.send(
            messages.AccessListUpdate(entries=news, earliest_end=self._run.earliest_end if news.orders else 0)
        )
        if news.orders:
            now = self._runtime.now()
            self._do(leader.steer(self._run.settings, self._run.is_paused, self._run.last_step, now))

    def start(self) -> None:
        own = self._own
        self._history.keep_history_for(leading=True)
        own.link.local = self
        self._leader.joined(self._me, own.hello(), self._runtime.now())
        self._run.election.set_standby_list(self._leader.standby_list)
        own.report()
        self._peer.handlers[CONTROL_PROTOCOL] = self._serve
        self._peer.relays = self.relays
        self._peer.requests.update(self._requests)
        self._access.listeners.append(self._broadcast_access_changes)
        self._tasks.spawn(self._keep_time())
        self._tasks.spawn(self._talk_to_self())

    def receive_own(self, message: Message) -> None:
        self._local.put_nowait((True, message))

    async def _talk_to_self(self) -> None:
        while True:
            to_leader, message = await self._local.get()
            if to_leader:
                self._receive(self._me, self._node.identity.public, message)
            elif isinstance(message, Committed):
                self._own.committed(self._unheard.pop(0))
            else:
                self._own.control_stream.handle(message)

    async def _keep_time(self) -> None:
        last_heartbeat = 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = self._runtime.now()
            self.pause_if_behind()
            if not self._leader.has_open_round:
                self._signer.stopwatch.between_rounds(self.status_service.phase != "computing", now)
            self._do(self._leader.tick(now))
            if now - last_heartbeat >= timing.HEARTBEAT_SECONDS:
                last_heartbeat = now
                self._broadcaster.send(messages.Heartbeat())
                self._admission.end_expired_stays()
            if self._members_changed:
                self._members_changed = False
                self._run.share_contacts(self._members[peer].contact for peer in self.members)

    async def _end_window(self) -> None:
        """Tick exactly when the window ends, since members that have done their share are idle until then."""
        windows, now = self._leader.windows, self._runtime.now
        ends_at = windows.ends_at
        while ends_at is not None and windows.ends_at == ends_at and now() < ends_at:
            await asyncio.sleep(min(ends_at - now(), TICK_SECONDS))
        self._do(self._leader.tick(now()))

    @property
    def _is_fit(self) -> bool:
        inbox = self._inbox
        return inbox.sync.in_sync and not inbox.sync.diverged and not self._stopped

    def pause_if_behind(self) -> None:
        behind, now = self._inbox.updates.is_full, self._runtime.now()
        # A leader that is slower than the run pauses it at every step.
        if behind and not self._leader.paused and now >= self._next_pause_warning:
            self._next_pause_warning = now + _SECONDS_BETWEEN_PAUSE_WARNINGS
            advice = "" if self._own.trains else _ADVICE_FOR_A_SLOW_COORDINATOR
            logger.warning(
                "The run is paused until the leader's own replica applies the steps that wait for it%s", advice
            )
        self._leader.paused = behind or self._settling or not self._is_fit or self._inbox.error is not None

    async def _serve(self, stream: Stream) -> None:
        hello, _ = await asyncio.wait_for(stream.receive(), FRAME_SECONDS)
        if not isinstance(hello, Hello) or (key := PublicKey(hello.public_key)).peer_id != stream.peer:
            raise ProtocolError("a control stream must begin with its own peer's hello")
        if hello.logged and self._is_fit and not self._handshake.objection(stream.peer, hello):
            await self._handshake.send_history(stream, hello.logged)
        if (refusal := self._handshake.objection(stream.peer, hello)) is not None:
            stream.send(refusal)
            return await stream.finish()
        if not self._is_fit or not self._access.admits(stream.peer):
            return
        self._admit(stream, hello)
        rate_limit = TokenBucket(CONTROL_MESSAGE_RATE)
        try:
            while self._streams.get(stream.peer) is stream:
                message, _ = await stream.receive()
                if not rate_limit.take(self._runtime.now()):
                    raise ProtocolError(f"it sent more than {CONTROL_MESSAGE_RATE:.0f} messages a second")
                if self._streams.get(stream.peer) is stream:
                    self._receive(stream.peer, key, message)
        except ProtocolError as error:
            logger.warning("Dropped %s: %s", stream.peer, error)
        except NetworkError:
            pass
        except Exception as error:  # noqa: BLE001
            # The leader's own failure, such as a full disk, and not this member's.
            self._inbox.fail(error)
        finally:
            if self._streams.get(stream.peer) is stream:
                quiet = self._leader.finished or self._stopped
                logger.log(logging.DEBUG if quiet else logging.INFO, "%s left", stream.peer)
                if not self._members[stream.peer].in_sync:
                    # A joiner hangs up in order to ask for another donor, or for the steps after the state that it
                    # loaded.
                    self._joiner_may_return_until = self._runtime.now() + timing.STALL_SECONDS
                self._remove(stream.peer)
                self._update_standby_list()

    def _remove(self, peer: str) -> None:
        self._streams.pop(peer).close()
        self._do(self._leader.left(peer, self._runtime.now()))

    def _admit(self, stream: Stream, hello: Hello) -> None:
        peer = stream.peer
        # Welcome first: removing the peer's old stream may commit a round, which its freshly synced log would miss.
        self._handshake.welcome(stream, hello)
        welcomed_at = self._log.head.step
        if peer in self._streams:
            self._remove(peer)
        else:
            logger.info("%s joined", peer)
        for entry in self._log.entries_after(welcomed_at):
            stream.send(Committed(commit=entry.signed))
        self._streams[peer] = stream
        self._do(self._leader.joined(peer, hello, self._runtime.now()))
        self._update_standby_list(newcomer=peer)

    def _update_standby_list(self, newcomer: str | None = None) -> None:
        self._members_changed = True
        self._do(self._leader.update_standby_list(self._run.may_lead, newcomer))
        if not self._stopped:
            self._run.election.set_standby_list(self._leader.standby_list)

    def _receive(self, peer: str, key: PublicKey, message: Message) -> None:
        leader, now = self._leader, self._runtime.now()
        match message:
            case messages.Status():
                member = self._members[peer]
                before = member.in_sync, member.can_lead
                self._do(leader.reported(peer, message, now))
                if (member.in_sync, member.can_lead) != before:
                    self._update_standby_list()
                if peer == self._run.manifest.founder != self._me:
                    caught_up = message.applied_step >= leader.head.step - _FOUNDERS_LAG
                    self.founder_is_back = member.can_lead and caught_up and not leader.finished
            case messages.SignedStatement(statement=signed):
                statement = Statement.from_bytes(signed.body) if peer == self._me else key.open(Statement, signed)
                self._signer.stopwatch.encoded(now)
                self._do(leader.statement_received(peer, statement, now))
            case messages.SignedReport(report=signed):
                self._validation.receive(key, signed)
            case messages.AccessListUpdate() if self._run.manifest.is_coordinator(peer):
                self._access.update_access_list(message.entries)
            case SubmitOrder(order=signed):
                self._access.update_access_list(AccessEntries(orders=(signed,)))
            case messages.NoContribution():
                self._do(leader.had_nothing(peer, message.round, now))
            case Flush():
                self._do(leader.asked_to_flush(peer, now))
            case messages.UploadReceived():
                self._do(leader.upload_received(peer, message.peer, message.round, now))
            case messages.SlowFetch():
                self._forwarding.timed(peer, message.hash, message.milliseconds / 1000)
            case messages.Unreachable():
                self._do(leader.cannot_reach(peer, message.reducer, message.round, now))
            case _:
                raise ProtocolError(f"it sent {type(message).__name__}, which a leader does not expect")

    def part_held(self, reducer: str, reduced: Reduced, count: int, part_hash: bytes, payload: Payload) -> None:
        now = self._runtime.now()
        if (plan := self._own.allreduce.member.plan) is None or plan.round != reduced.round:
            return
        buffers = self._format.partition.buffer_part(plan, reduced.part)
        try:
            if reducer != self._me and buffers is not None:
                check_buffers(buffers, payload)
            elif reducer != self._me:
                self._format.codec_of(plan).check_mean(payload, count)
        except ProtocolError as error:
            why = str(error) if payload.nbytes else "no contributor's part reached it"
            self._do(self._leader.reducer_failed(reducer, reduced.round, why, now))
            return
        if buffers is None and self._validation.doubts(plan, reducer, reduced, payload, count):
            doubt = Doubt(reducer=reducer, part=reduced.part, hash=part_hash)
            return self._do(self._leader.doubted(doubt, reduced.round, now))
        if reduced.timings:
            self._leader.timed(reducer, reduced.round, reduced.timings)
        record = PartRecord(
            hash=part_hash, absent=reduced.absent, size=payload.nbytes, clipped=reduced.clipped, refused=reduced.refused
        )
        self._do(self._leader.part_held(reducer, reduced.round, reduced.part, record, now))

    def publish(self, fingerprint: Fingerprint) -> None:
        if self._streams and not self._stopped:
            self._broadcaster.send(messages.Fingerprinted(fingerprint=self._node.identity.sign(fingerprint)))

    def _do(self, actions: Iterable[Action]) -> None:
        for action in () if self._stopped else actions:
            match action:
                case Tell(None, message):
                    self._broadcaster.send(message)
                    self._local.put_nowait((False, message))
                    if isinstance(message, messages.Window):
                        self._tasks.spawn(self._end_window())
                    elif isinstance(message, messages.Plan) and not message.revision:
                        self._signer.round_opened()
                case Tell(peer, message) if peer == self._me:
                    self._local.put_nowait((False, message))
                case Tell(str(peer), message) if peer in self._streams:
                    self._streams[peer].send(message)
                case Expel(peer, reason) if not self._streams[peer].closed:
                    logger.warning("Dropped %s: %s", peer, reason)
                    self._streams[peer].close()
                    self._tasks.spawn(self._node.hang_up(peer))
                case Decide():
                    entry = self._signer.commit(action, self.alone)
                    self.status_service.committed(entry.commit)
                    self._unheard.append(entry)
                    self._leader.last_step = self._run.last_step
                    self._do([Tell(None, Committed(commit=entry.signed))])
                    self._do(self._validation.follow_up(entry.commit))
                    self._do(self._leader.committed(entry.head, self._runtime.now()))

    async def settle(self) -> None:
        """Open no more rounds, and wait a bounded time for the open one and for members that need bytes from here."""
        self._settling = self._leader.paused = True
        linger = min(_LONGEST_LINGER_SECONDS, _LINGER_SECONDS + self._format.largest_update_bytes / timing.MIN_RATE)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(linger):
                while not (self._is_settled() or self._stopped or self._node.death.done()):
                    await asyncio.sleep(TICK_SECONDS / 5)

    def _is_settled(self) -> bool:
        # At the run's end, also wait for joiners, since this is their last chance to get the state.
        joining = len(self.members) < len(self._streams) or self._runtime.now() < self._joiner_may_return_until
        return self._leader.is_settled and not (joining and self._leader.finished)

    async def stop(self, goodbye: SteppedDown) -> None:
        """End the term. It may be called again if it is cancelled."""
        own = self._own
        if not self._stopped:
            self._stopped = True
            self._peer.handlers.pop(CONTROL_PROTOCOL, None)
            self._peer.relays = tuple
            for kind in self._requests:
                self._peer.requests.pop(kind, None)
            self._access.listeners.remove(self._broadcast_access_changes)
            while self._unheard:
                own.committed(self._unheard.pop(0))
            own.link.local = None
            own.lost_leader()
            self._history.keep_history_for(leading=False)
            self._broadcaster.send(goodbye)
        await self._tasks.cancel()
        with contextlib.suppress(TimeoutError):
            # A member hangs up once it has read the goodbye. Stopping the daemon sooner could lose the message.
            async with asyncio.timeout(timing.STALL_SECONDS):
                while self._streams:
                    await asyncio.sleep(TICK_SECONDS / 25)
        for stream in self._streams.values():
            stream.close()
