"""Carries out the leader's decisions, and serves the members' control streams."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterable
from typing import Any

from hivetrain.config.base import quote
from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.network.balance import split_by_bandwidth
from hivetrain.network.stream import FRAME_SECONDS, MAX_LARGE_MESSAGE, Stream
from hivetrain.protocol import messages, timing
from hivetrain.protocol.actions import Action, Decide, Expel, Tell
from hivetrain.protocol.commit import Doubt, Entry, Fingerprint, PartRecord, Statement, Term
from hivetrain.protocol.flush import Flush
from hivetrain.protocol.leader import Leader
from hivetrain.protocol.limits import CONTROL_MESSAGE_RATE, Allowance
from hivetrain.protocol.messages import Committed, Contact, Farewell, Hello, Reduced
from hivetrain.protocol.overview import GetOverview
from hivetrain.protocol.register import Entries
from hivetrain.protocol.signing import PublicKey
from hivetrain.protocol.steering import Steer
from hivetrain.protocol.wire import Message, Payload, encode_message, printable
from hivetrain.strategies.buffer_parts import check_buffers
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.enrolling import Registrar
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.judging import Judging
from hivetrain.swarm.membership import Membership
from hivetrain.swarm.notary import Notary
from hivetrain.swarm.orders import answer_order
from hivetrain.swarm.overseeing import Overseeing
from hivetrain.swarm.requests import CONTROL_PROTOCOL
from hivetrain.swarm.runtime import TICK_SECONDS, Tasks
from hivetrain.swarm.welcoming import Welcoming

logger = logging.getLogger(__name__)

_LINGER_SECONDS, _LONGEST_LINGER_SECONDS = 15.0, 120.0
_FOUNDERS_LAG = 2
_FAILED_BATCHES = 3
_MAX_QUEUED_BYTES = 4 * MAX_LARGE_MESSAGE


class Leading:
    """One term. Runs on the event loop, beside the leader's own membership."""

    def __init__(self, context: RunContext, own: Membership, term: Term) -> None:
        self._context = context
        self._own = own
        self._me = context.peer.peer_id
        self._judging = Judging(context)
        self._registrar = Registrar(context.peer.gate)
        manifest, log = context.manifest, context.log
        self._leader = Leader(
            self._me,
            manifest.settings,
            log.head,
            term,
            context.partition,
            split_by_bandwidth,
            log.ledger,
            manifest.founder,
            context.new_dealer(term),
        )
        self._notary = Notary(context, term, self._judging, self._leader.roster)
        self.overseeing = Overseeing(context, self._leader)
        self._requests: dict[type[Message], Any] = {
            messages.GetSeats: self._show_seats,
            GetOverview: self.overseeing.answer,
            Steer: functools.partial(answer_order, context, self._leader),
            **self._registrar.requests,
        }
        context.recount_tokens()
        context.earliest_end = log.head.step
        self._leader.last_step, self._leader.halted = context.last_step, context.is_paused
        self._seats = self._leader.roster.seats
        self._welcoming = Welcoming(context, self._leader.roster)
        self._tasks = Tasks(context.inbox.fail)
        self._streams: dict[str, Stream] = {}
        self._unheard: list[Entry] = []
        self.founder_is_back = False
        self._joiner_may_return_until = 0.0
        self._settling = self._stopped = self._members_changed = False
        # For the leader's own membership and from it: a queue, so that neither is entered from inside the other.
        self._local: asyncio.Queue[tuple[bool, Message]] = asyncio.Queue()

    @property
    def members(self) -> list[str]:
        return [peer for peer, seat in list(self._seats.items()) if seat.in_sync and peer != self._me]

    @property
    def nobody_has_gradients(self) -> bool:
        """Whether every trainer says that its latest gradients were not finite."""
        statuses = [seat.status for seat in list(self._seats.values()) if seat.hello.trains and seat.in_sync]
        return bool(statuses) and all(status and status.failed_batches >= _FAILED_BATCHES for status in statuses)

    @property
    def alone(self) -> bool:
        return not self._streams

    @property
    def has_standby(self) -> bool:
        return bool(self._leader.roll.standbys)

    def is_seated(self, peer: str) -> bool:
        return peer in self._streams

    def relays(self) -> tuple[Contact, ...]:
        return tuple(seat.contact for seat in self._seats.values() if seat.hello.auxiliary and seat.contact.is_direct)

    def seats(self) -> messages.Seats:
        return messages.Seats(in_sync={peer: seat.in_sync for peer, seat in self._seats.items() if seat.hello.trains})

    async def _show_seats(self, stream: Stream, request: messages.GetSeats) -> None:
        stream.send(self.seats())

    def _spread(self, news: Entries) -> None:
        for ruling in news.rulings:
            if ruling.bars and ruling.subject in self._seats:
                logger.warning("Banned %s: %s", ruling.subject, printable(ruling.reason))
        for claim in news.claims:
            logger.info("%s has come as %s", quote(self._context.peer.gate.register.name_of(claim.peer)), claim.peer)
        context, leader = self._context, self._leader
        if news.orders:
            # Where rounds take turns the last one is dense, which an open round was not planned to be.
            passes_a_round = leader.has_open_round and context.manifest.settings.takes_turns
            passes_a_round &= leader.last_step != leader.head.step + 1
            context.earliest_end = leader.head.step + (not leader.finished) + passes_a_round
        self._tell_others(messages.Amendment(entries=news, earliest_end=context.earliest_end if news.orders else 0))
        if news.orders:
            now = context.runtime.now()
            self._do(leader.steer(context.manifest.settings, context.is_paused, context.last_step, now))

    def start(self) -> None:
        context, own = self._context, self._own
        context.keep_history_for(leading=True)
        own.local_leader = lambda message: self._local.put_nowait((True, message))
        own.rounds.on_part, own.rounds.on_update = self._part_held, self._pause_if_behind
        self._leader.joined(self._me, own.hello(), context.runtime.now())
        context.succession.called_roll(self._leader.roll)
        own.report()
        context.peer.handlers[CONTROL_PROTOCOL] = self._serve
        context.peer.relays = self.relays
        context.peer.requests.update(self._requests)
        context.peer.gate.listeners.append(self._spread)
        self._tasks.spawn(self._keep_time())
        self._tasks.spawn(self._talk_to_self())

    async def _talk_to_self(self) -> None:
        while True:
            to_leader, message = await self._local.get()
            if to_leader:
                self._receive(self._me, self._context.node.identity.public, message)
            elif isinstance(message, Committed):
                self._own.committed(self._unheard.pop(0))
            else:
                self._own.following.handle(message)

    async def _keep_time(self) -> None:
        context, last_heartbeat = self._context, 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = context.runtime.now()
            self._pause_if_behind()
            if not self._leader.has_open_round:
                self._notary.stopwatch.between_rounds(self.overseeing.phase != "computing", now)
            self._do(self._leader.tick(now))
            if now - last_heartbeat >= timing.HEARTBEAT_SECONDS:
                last_heartbeat = now
                self._tell_others(messages.Heartbeat())
                self._registrar.end_expired_stays()
            if self._members_changed:
                self._members_changed = False
                context.share_contacts(self._seats[peer].contact for peer in self.members)

    async def _end_window(self) -> None:
        """On time, since members that have done their share are idle until then."""
        windows, now = self._leader.windows, self._context.runtime.now
        ends_at = windows.ends_at
        while ends_at is not None and windows.ends_at == ends_at and now() < ends_at:
            await asyncio.sleep(min(ends_at - now(), TICK_SECONDS))
        self._do(self._leader.tick(now()))

    @property
    def _is_fit(self) -> bool:
        inbox = self._context.inbox
        return inbox.sync is Sync.IN_SYNC and not inbox.diverged and not self._stopped

    def _pause_if_behind(self) -> None:
        behind = self._context.inbox.backlog_full
        if behind and not self._leader.paused:
            logger.warning("The run is paused until the leader's own replica applies the steps that wait for it")
        self._leader.paused = behind or self._settling or not self._is_fit or self._context.inbox.error is not None

    async def _serve(self, stream: Stream) -> None:
        hello, _ = await asyncio.wait_for(stream.receive(), FRAME_SECONDS)
        if not isinstance(hello, Hello) or (key := PublicKey(hello.public_key)).peer_id != stream.peer:
            raise ProtocolError("a control stream must begin with its own peer's hello")
        if hello.logged and self._is_fit and not self._welcoming.objection(stream.peer, hello):
            await self._welcoming.send_history(stream, hello.logged)
        if (refusal := self._welcoming.objection(stream.peer, hello)) is not None:
            stream.send(refusal)
            return await stream.finish()
        if not self._is_fit or not self._context.peer.gate.admits(stream.peer):
            return
        self._admit(stream, hello)
        allowance = Allowance(CONTROL_MESSAGE_RATE)
        try:
            while self._streams.get(stream.peer) is stream:
                message, _ = await stream.receive()
                if not allowance.take(self._context.runtime.now()):
                    raise ProtocolError(f"it sent more than {CONTROL_MESSAGE_RATE:.0f} messages a second")
                if self._streams.get(stream.peer) is stream:
                    self._receive(stream.peer, key, message)
        except ProtocolError as error:
            logger.warning("Dropped %s: %s", stream.peer, error)
        except NetworkError:
            pass
        except Exception as error:  # noqa: BLE001
            # The leader's own failure, such as a full disk, and not this member's.
            self._context.inbox.fail(error)
        finally:
            if self._streams.get(stream.peer) is stream:
                quiet = self._leader.finished or self._stopped
                logger.log(logging.DEBUG if quiet else logging.INFO, "%s left", stream.peer)
                if not self._seats[stream.peer].in_sync:
                    # It hangs up in order to ask for the steps after a state that it has loaded, or for another donor.
                    self._joiner_may_return_until = self._context.runtime.now() + timing.STALL_SECONDS
                self._unseat(stream.peer)
                self._call_roll()

    def _unseat(self, peer: str) -> None:
        self._streams.pop(peer).close()
        self._do(self._leader.left(peer, self._context.runtime.now()))

    def _admit(self, stream: Stream, hello: Hello) -> None:
        peer = stream.peer
        # First, since the unseating may end a round, and a log that was just brought level would miss that commit.
        self._welcoming.welcome(stream, hello)
        welcomed_at = self._context.log.head.step
        if peer in self._streams:
            self._unseat(peer)
        else:
            logger.info("%s joined", peer)
        for entry in self._context.log.entries_after(welcomed_at):
            stream.send(Committed(commit=entry.signed))
        self._streams[peer] = stream
        self._do(self._leader.joined(peer, hello, self._context.runtime.now()))
        self._call_roll(newcomer=peer)

    def _call_roll(self, newcomer: str | None = None) -> None:
        self._members_changed = True
        self._do(self._leader.call_roll(self._context.may_lead, newcomer))
        if not self._stopped:
            self._context.succession.called_roll(self._leader.roll)

    def _receive(self, peer: str, key: PublicKey, message: Message) -> None:
        leader, now = self._leader, self._context.runtime.now()
        match message:
            case messages.Status():
                seat = self._seats[peer]
                before = seat.in_sync, seat.can_lead
                self._do(leader.reported(peer, message, now))
                if (seat.in_sync, seat.can_lead) != before:
                    self._call_roll()
                if peer == self._context.manifest.founder != self._me:
                    caught_up = message.applied_step >= leader.head.step - _FOUNDERS_LAG
                    self.founder_is_back = seat.can_lead and caught_up and not leader.finished
            case messages.Attestation(statement=signed):
                statement = Statement.from_bytes(signed.body) if peer == self._me else key.open(Statement, signed)
                self._notary.stopwatch.encoded(now)
                self._do(leader.attested(peer, statement, now))
            case messages.Judged(report=signed):
                self._judging.receive(key, signed)
            case messages.Amendment() if self._context.manifest.is_coordinator(peer):
                self._context.peer.gate.amend(message.entries)
            case Steer(order=signed):
                self._context.peer.gate.amend(Entries(orders=(signed,)))
            case messages.Abstention():
                self._do(leader.abstained(peer, message.round, now))
            case Flush():
                self._do(leader.asked_to_flush(peer, now))
            case messages.Stocked():
                self._do(leader.stocked(peer, message.peer, message.round, now))
            case messages.Unreachable():
                self._do(leader.cannot_reach(peer, message.reducer, message.round, now))
            case _:
                raise ProtocolError(f"it sent {type(message).__name__}, which a leader does not expect")

    def _part_held(self, reducer: str, reduced: Reduced, count: int, part_hash: bytes, payload: Payload) -> None:
        context, now = self._context, self._context.runtime.now()
        if (plan := self._own.rounds.member.plan) is None or plan.round != reduced.round:
            return
        buffers = context.partition.buffer_part(plan, reduced.part)
        try:
            if reducer != self._me and buffers is not None:
                check_buffers(buffers, payload)
            elif reducer != self._me:
                context.codec_of(plan).check_mean(payload, count)
        except ProtocolError as error:
            why = str(error) if payload.nbytes else "no contributor's part reached it"
            self._do(self._leader.reducer_failed(reducer, reduced.round, why, now))
            return
        if buffers is None and self._judging.doubts(plan, reducer, reduced, payload, count):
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
            self._tell_others(messages.Fingerprinted(fingerprint=self._context.node.identity.sign(fingerprint)))

    def _do(self, actions: Iterable[Action]) -> None:
        for action in () if self._stopped else actions:
            match action:
                case Tell(None, message):
                    self._tell_others(message)
                    self._local.put_nowait((False, message))
                    if isinstance(message, messages.Window):
                        self._tasks.spawn(self._end_window())
                    elif isinstance(message, messages.Plan) and not message.revision:
                        self._notary.round_opened()
                case Tell(peer, message) if peer == self._me:
                    self._local.put_nowait((False, message))
                case Tell(str(peer), message) if peer in self._streams:
                    self._streams[peer].send(message)
                case Expel(peer, reason) if not self._streams[peer].closed:
                    logger.warning("Dropped %s: %s", peer, reason)
                    self._streams[peer].close()
                    self._tasks.spawn(self._context.node.hang_up(peer))
                case Decide():
                    entry = self._notary.commit(action, self.alone)
                    self.overseeing.committed(entry.commit)
                    self._unheard.append(entry)
                    self._leader.last_step = self._context.last_step
                    self._do([Tell(None, Committed(commit=entry.signed))])
                    self._do(self._judging.follow_up(entry.commit))
                    self._do(self._leader.committed(entry.head, self._context.runtime.now()))

    def _tell_others(self, message: Message) -> None:
        encoded = encode_message(message)
        for stream in self._streams.values():
            stream.send(encoded)
            if stream.queued > _MAX_QUEUED_BYTES:
                stream.close()

    async def settle(self) -> None:
        """Open no more rounds, and wait a bounded time for the open one and for members that need bytes from here."""
        context = self._context
        self._settling = self._leader.paused = True
        linger = min(_LONGEST_LINGER_SECONDS, _LINGER_SECONDS + context.largest_update_bytes / timing.MIN_RATE)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(linger):
                while not (self._is_settled() or self._stopped or context.node.death.done()):
                    await asyncio.sleep(TICK_SECONDS / 5)

    def _is_settled(self) -> bool:
        # At the run's end a joiner's last chance is here too.
        joining = len(self.members) < len(self._streams) or self._context.runtime.now() < self._joiner_may_return_until
        return self._leader.is_settled and not (joining and self._leader.finished)

    async def stop(self, farewell: Farewell) -> None:
        """End the term. It may be called again if it is cancelled."""
        context, own = self._context, self._own
        if not self._stopped:
            self._stopped = True
            context.peer.handlers.pop(CONTROL_PROTOCOL, None)
            context.peer.relays = tuple
            for kind in self._requests:
                context.peer.requests.pop(kind, None)
            context.peer.gate.listeners.remove(self._spread)
            while self._unheard:
                own.committed(self._unheard.pop(0))
            own.local_leader = own.rounds.on_part = own.rounds.on_update = None
            own.lost_leader()
            context.keep_history_for(leading=False)
            self._tell_others(farewell)
        await self._tasks.cancel()
        with contextlib.suppress(TimeoutError):
            # A member hangs up when it has read that. Stopping the daemon sooner could lose it on the way.
            async with asyncio.timeout(timing.STALL_SECONDS):
                while self._streams:
                    await asyncio.sleep(TICK_SECONDS / 25)
        for stream in self._streams.values():
            stream.close()
