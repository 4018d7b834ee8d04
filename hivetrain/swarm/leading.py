"""Carries out the leader's decisions, and serves the members' control streams."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Iterable

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.network.balance import split_by_bandwidth
from hivetrain.network.stream import FRAME_SECONDS, MAX_LARGE_MESSAGE, Stream
from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Entry, Fingerprint, PartRecord, Statement, Update
from hivetrain.protocol.leader import Action, Decide, Expel, Leader, Tell
from hivetrain.protocol.messages import Committed, Contact, Hello, Reduced, Refusal, Welcome
from hivetrain.protocol.roster import MAX_MEMBERS
from hivetrain.protocol.signing import PublicKey
from hivetrain.protocol.wire import Message, Payload, encode_message
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.folder import StateFolder
from hivetrain.swarm.membership import Membership
from hivetrain.swarm.notary import Notary
from hivetrain.swarm.requests import CONTROL_PROTOCOL
from hivetrain.swarm.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_DONORS_OFFERED = 4
_LINGER_SECONDS, _LONGEST_LINGER_SECONDS = 15.0, 120.0
_MAX_QUEUED_BYTES = 4 * MAX_LARGE_MESSAGE


class Leading:
    """Runs on the event loop, beside the leader's own membership."""

    def __init__(self, context: RunContext, own: Membership, term: int, folder: StateFolder | None) -> None:
        self._context = context
        self._own = own
        self._folder = folder
        self._me = context.peer.peer_id
        self._notary = Notary(context)
        settings = context.manifest.settings
        self._leader = Leader(self._me, settings, context.log.head, term, context.partition, split_by_bandwidth)
        self._streams: dict[str, Stream] = {}
        self._unheard: list[Entry] = []
        self._closing = False
        # For the leader's own membership and from it: a queue, so that neither is entered from inside the other.
        self._local: asyncio.Queue[tuple[bool, Message]] = asyncio.Queue()

    @property
    def members(self) -> list[str]:
        return [peer for peer, seat in list(self._leader.roster.seats.items()) if seat.in_sync and peer != self._me]

    @property
    def alone(self) -> bool:
        return not self._streams

    def start(self) -> None:
        context, own = self._context, self._own
        own.local_leader = lambda message: self._local.put_nowait((True, message))
        own.rounds.on_part, own.rounds.on_update = self._part_held, self._update_held
        self._leader.joined(self._me, own.hello(context.log.head), context.runtime.now())
        own.report()
        context.peer.handlers[CONTROL_PROTOCOL] = self._serve
        context.tasks.spawn(self._keep_time())
        context.tasks.spawn(self._talk_to_self())

    async def _talk_to_self(self) -> None:
        while True:
            to_leader, message = await self._local.get()
            if to_leader:
                self._receive(self._me, self._context.node.identity.public, message)
            elif isinstance(message, Committed):
                self._own.committed(self._unheard.pop(0))
            else:
                self._own.handle(message)

    async def _keep_time(self) -> None:
        context, last_heartbeat = self._context, 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = context.runtime.now()
            self._pause_if_behind()
            self._do(self._leader.tick(now))
            if now - last_heartbeat >= timing.HEARTBEAT_SECONDS:
                last_heartbeat = now
                self._tell_others(messages.Heartbeat())

    def _pause_if_behind(self) -> None:
        behind = self._context.inbox.backlog_full
        if behind and not self._leader.paused:
            logger.warning("The run is paused until the leader's own replica applies the steps that wait for it")
        self._leader.paused = behind or self._closing or self._context.inbox.error is not None

    async def _serve(self, stream: Stream) -> None:
        hello, _ = await asyncio.wait_for(stream.receive(), FRAME_SECONDS)
        if not isinstance(hello, Hello) or (key := PublicKey(hello.public_key)).peer_id != stream.peer:
            raise ProtocolError("a control stream must begin with its own peer's hello")
        if (reason := self._objection(stream.peer, hello)) is not None:
            stream.send(Refusal(reason=reason))
            return await stream.finish()
        self._admit(stream, hello)
        try:
            while True:
                self._receive(stream.peer, key, (await stream.receive())[0])
        except ProtocolError as error:
            logger.warning("Dropped %s: %s", stream.peer, error)
        except NetworkError:
            pass
        except Exception as error:  # noqa: BLE001
            # The leader's own failure, such as a full disk, and not this member's.
            self._context.inbox.fail(error)
        finally:
            if self._streams.get(stream.peer) is stream:
                logger.log(logging.DEBUG if self._leader.finished else logging.INFO, "%s left", stream.peer)
                self._unseat(stream.peer)

    def _objection(self, peer: str, hello: Hello) -> str | None:
        seat = self._leader.roster.seats.get(peer)
        if seat is not None and seat.hello.instance != hello.instance:
            return "another peer is in the run with a copy of its identity file; give each peer its own"
        if seat is None and len(self._streams) >= MAX_MEMBERS:
            return f"the run is full, with {MAX_MEMBERS} members; try again later"
        return None

    def _unseat(self, peer: str) -> None:
        self._streams.pop(peer).close()
        self._do(self._leader.left(peer, self._context.runtime.now()))

    def _admit(self, stream: Stream, hello: Hello) -> None:
        context, peer = self._context, stream.peer
        if peer in self._streams:
            self._unseat(peer)
        else:
            logger.info("%s joined", peer)
        head = hello.head
        donors: tuple[Contact, ...] = ()
        if head is None or head not in context.log or not self._can_replay_from(head.step):
            head = context.replica.head
            donors = self._donors(peer)
        welcome = Welcome(
            manifest=context.run.signed,
            head=head,
            donors=donors,
            run_step=context.log.head.step,
            next_position=self._notary.next_position[peer],
            committed_samples=self._notary.committed_samples[peer],
        )
        stream.send(welcome)
        for entry in context.log.entries_after(head.step):
            stream.send(Committed(commit=entry.signed))
        self._streams[peer] = stream
        self._leader.joined(peer, hello, context.runtime.now())

    def _can_replay_from(self, step: int) -> bool:
        return step >= self._context.replica.step or self._context.inbox.find(step + 1) is not None

    def _donors(self, joiner: str) -> tuple[Contact, ...]:
        """Some members, then the leader. A member that is ahead of the leader's replica could not be checked."""
        context = self._context
        seats = self._leader.roster.seats
        able = [seats[peer].contact for peer in self.members if peer != joiner and seats[peer].contact.addresses]
        if context.log.head.step - context.replica.step > 1:
            able = []
        return (*random.SystemRandom().sample(able, min(len(able), _DONORS_OFFERED)), context.node.contact)

    def _receive(self, peer: str, key: PublicKey, message: Message) -> None:
        leader, now = self._leader, self._context.runtime.now()
        match message:
            case messages.Status():
                was_in_sync = leader.roster.seats[peer].in_sync
                self._do(leader.reported(peer, message, now))
                if message.in_sync and not was_in_sync:
                    self._remember_members()
            case messages.Attestation(statement=signed):
                statement = Statement.from_bytes(signed.body) if peer == self._me else key.open(Statement, signed)
                self._do(leader.attested(peer, statement, now))
            case messages.Abstention():
                self._do(leader.abstained(peer, message.round, now))
            case messages.Stocked():
                self._do(leader.stocked(peer, message.peer, message.round, now))
            case messages.Unreachable():
                why = "another peer cannot reach it; open its port, or use client_mode"
                self._do(leader.reducer_failed(message.reducer, message.round, why, now))
            case _:
                raise ProtocolError(f"it sent {type(message).__name__}, which a leader does not expect")

    def _remember_members(self) -> None:
        if self._folder is not None and self.members:
            contacts = [self._leader.roster.seats[peer].contact for peer in self.members]
            self._context.runtime.disk.submit(self._folder.write_members, contacts)

    def _part_held(self, reducer: str, reduced: Reduced, count: int, part_hash: bytes, payload: Payload) -> None:
        context, now = self._context, self._context.runtime.now()
        try:
            if reducer != self._me:
                context.codec.check(payload, count)
        except ProtocolError as error:
            why = str(error) if payload.nbytes else "no contributor's part reached it"
            self._do(self._leader.reducer_failed(reducer, reduced.round, why, now))
        else:
            if reduced.timings:
                self._leader.timed(reducer, reduced.round, reduced.timings)
            record = PartRecord(hash=part_hash, absent=reduced.absent)
            self._do(self._leader.part_held(reducer, reduced.round, reduced.part, record, now))

    def _update_held(self, update: Update) -> None:
        if self._folder is not None:
            self._context.runtime.disk.submit(self._folder.keep_update, update)
        self._pause_if_behind()

    def publish(self, fingerprint: Fingerprint) -> None:
        if self._streams:
            self._tell_others(messages.Fingerprinted(fingerprint=self._context.node.identity.sign(fingerprint)))

    def _do(self, actions: Iterable[Action]) -> None:
        for action in actions:
            match action:
                case Tell(None, message):
                    self._tell_others(message)
                    self._local.put_nowait((False, message))
                case Tell(peer, message) if peer == self._me:
                    self._local.put_nowait((False, message))
                case Tell(str(peer), message):
                    self._streams[peer].send(message)
                case Expel(peer, reason) if not self._streams[peer].closed:
                    logger.warning("Dropped %s: %s", peer, reason)
                    self._streams[peer].close()
                case Decide():
                    entry = self._notary.commit(action, len(self._leader.roster.trainers()), self.alone)
                    self._unheard.append(entry)
                    self._do([Tell(None, Committed(commit=entry.signed))])
                    self._do(self._leader.committed(entry.head, self._context.runtime.now()))

    def _tell_others(self, message: Message) -> None:
        encoded = encode_message(message)
        for stream in self._streams.values():
            stream.send(encoded)
            if stream.queued > _MAX_QUEUED_BYTES:
                stream.close()

    async def close(self) -> None:
        """Wait a bounded time for members that still need bytes from here, then tell them all."""
        context = self._context
        self._closing = self._leader.paused = True
        linger = min(_LONGEST_LINGER_SECONDS, _LINGER_SECONDS + context.update_bytes / timing.MIN_RATE)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(linger):
                while self._has_laggards() and not context.node.death.done():
                    await asyncio.sleep(TICK_SECONDS / 5)
        context.peer.handlers.pop(CONTROL_PROTOCOL, None)
        self._tell_others(messages.Farewell(resumable=self._folder is not None))
        with contextlib.suppress(TimeoutError):
            # A member hangs up when it has read that. Stopping the daemon sooner could lose it on the way.
            async with asyncio.timeout(timing.STALL_SECONDS):
                while self._streams:
                    await asyncio.sleep(TICK_SECONDS / 25)
        for stream in self._streams.values():
            stream.close()

    def _has_laggards(self) -> bool:
        step = self._leader.head.step
        return any(
            seat.status.held_step < step if seat.status is not None and seat.in_sync else self._leader.finished
            for peer, seat in self._leader.roster.seats.items()
            if peer != self._me
        )
