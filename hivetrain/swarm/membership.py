"""A member's control stream: joining the leader, following it, and finding it again when it is lost."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.network.stream import MAX_LARGE_MESSAGE, RefusedError, Stream
from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Commit, Entry, Fingerprint, Head
from hivetrain.protocol.messages import Hello, Status, Welcome
from hivetrain.protocol.wire import Message, printable
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.contributor import Contributor, Tally
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.requests import CONTROL_PROTOCOL, DATA_PROTOCOL
from hivetrain.swarm.rounds import Rounds
from hivetrain.swarm.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Membership:
    """Runs on the event loop. The leader has one too, which it feeds directly through `handle`."""

    def __init__(self, context: RunContext, contributor: Contributor | None) -> None:
        self.rounds = Rounds(context, contributor, self.tell_leader)
        self.committed_samples = 0
        self.local_leader: Callable[[Message], None] | None = None
        self._context = context
        self._contributor = contributor
        self._instance = secrets.token_bytes(32)
        self._stream: Stream | None = None
        self._follower: asyncio.Task[None] | None = None
        self._last_heard = 0.0
        self._welcomed = False
        self._last_notice = ""
        # The step up to which the leader has counted `committed_samples`.
        self._counted_until = 0

    def start(self) -> None:
        self._context.peer.handlers[DATA_PROTOCOL] = self.rounds.reducing.serve
        self._context.tasks.spawn(self._keep_time())

    def hello(self, head: Head | None) -> Hello:
        node = self._context.node
        return Hello(
            public_key=node.identity.public.der,
            instance=self._instance,
            head=head,
            trains=self._contributor is not None,
            addresses=node.contact.addresses,
            bandwidth=node.settings.bandwidth,
        )

    def tell_leader(self, message: Message) -> None:
        if self.local_leader is not None:
            self.local_leader(message)
        elif self._stream is not None:
            self._stream.send(message)

    def report(self) -> None:
        context, contributor = self._context, self._contributor
        self.rounds.deposit_if_invited()
        with context.inbox.changed:
            tally = contributor.tally if contributor else Tally()
            status = Status(
                in_sync=context.inbox.sync is Sync.IN_SYNC,
                applied_step=context.replica.step,
                held_step=self.rounds.member.held_step,
                samples=contributor.waiting_samples(context.manifest.settings.staleness_limit) if contributor else 0,
                base_step=tally.base_step,
                sealed_round=contributor.sealed_round if contributor else 0,
            )
        self.tell_leader(status)

    async def _keep_time(self) -> None:
        context, last_report = self._context, 0.0
        while not context.node.death.done():
            await asyncio.wait([context.node.death], timeout=TICK_SECONDS)
            now = context.runtime.now()
            self.rounds.tick(now)
            if now - last_report >= timing.HEARTBEAT_SECONDS or context.is_last(self.rounds.member.head.step):
                last_report = now
                self.report()
            if self._stream is not None and now - self._last_heard > timing.SILENCE_SECONDS:
                self._stream.close()
        raise NetworkError(context.node.death.result())

    async def join_afresh(self) -> Welcome:
        """Ask for the state again. Commits after the welcome's head are kept for the replica that will come."""
        if self._follower is not None:
            self._follower.cancel()
        # If the caller is interrupted from here on, its next `step()` starts the download again.
        self._context.inbox.set_sync(Sync.STALE)
        settings = self._context.peer.settings
        welcome = await self._greet(None, settings.leader_timeout if self._welcomed else settings.join_timeout)
        self._context.inbox.set_sync(Sync.SYNCING)
        self._follower = self._context.tasks.spawn(self._follow())
        return welcome

    async def _greet(self, head: Head | None, patience: float) -> Welcome:
        context = self._context
        started = context.runtime.now()
        while True:
            try:
                with contextlib.ExitStack() as on_failure:
                    stream = await context.node.open(context.run.leader, CONTROL_PROTOCOL)
                    on_failure.callback(stream.close)
                    stream.send(self.hello(head))
                    welcome, _ = await stream.expect(Welcome)
                    context.adopt(welcome.manifest)
                    on_failure.pop_all()
                break
            except NetworkError as error:
                waited = context.runtime.now() - started
                if context.node.death.done():
                    raise NetworkError(context.node.death.result()) from None
                # A refusal lasts until the leader notices that this peer's earlier process has gone.
                if isinstance(error, RefusedError) and waited > timing.SILENCE_SECONDS + 1:
                    raise NetworkError(f"the leader refused this peer: {error}") from None
                if waited > patience:
                    raise NetworkError(
                        f"the run's leader has not answered for {waited:.0f} s; start this peer again when it is back"
                    ) from None
            await asyncio.sleep(_RETRY_SECONDS)
        self.leave()
        self._stream, self._last_heard, self._welcomed = stream, context.runtime.now(), True
        self._accept(welcome)
        return welcome

    def _accept(self, welcome: Welcome) -> None:
        if welcome.donors:
            self._context.inbox.set_sync(Sync.STALE, "the run has moved on, or was rolled back, while it was away")
            self._context.log.restart(welcome.head)
            self.rounds.restart(welcome.head)
        self.committed_samples = welcome.committed_samples
        self._counted_until = welcome.run_step
        if self._contributor is not None and welcome.next_position > self._contributor.position:
            self._contributor.position = welcome.next_position
        self.report()

    async def _follow(self) -> None:
        context = self._context
        while True:
            assert self._stream is not None
            try:
                while True:
                    message, _ = await self._stream.receive(MAX_LARGE_MESSAGE)
                    self._last_heard = context.runtime.now()
                    if isinstance(message, messages.Farewell):
                        resumable = message.resumable
                        break
                    self.handle(message)
            except NetworkError:
                resumable = True
            self.leave()
            self.rounds.lost_leader()
            step = self.rounds.member.head.step
            if context.is_last(step) and self.rounds.member.held_step < step:
                raise NetworkError(f"the run ended at step {step} before its last bytes came; use its checkpoint")
            if not resumable or context.is_last(step):
                raise NetworkError(f"the leader closed the run at step {step}; save the model to keep it")
            patience = context.peer.settings.leader_timeout
            logger.warning("Lost the leader at step %d; waiting up to %.0f s for it", step, patience)
            await self._greet(self.rounds.member.head, patience)
            logger.info("The leader is back")

    def handle(self, message: Message) -> None:
        founder = self._context.run.founder
        match message:
            case messages.Plan():
                self.rounds.planned(message)
            case messages.Committed(commit=signed):
                entry = Entry(founder.open(Commit, signed), signed)
                self._context.log.append(entry)
                self.committed(entry)
            case messages.Enough(step=step):
                with self._context.inbox.changed:
                    self._context.inbox.held_for = step
            case messages.Abandoned():
                self.rounds.abandoned()
            case messages.Fingerprinted(fingerprint=signed):
                self._context.inbox.compare(founder.open(Fingerprint, signed), leaders=True)
            case messages.Notice(text=text):
                logger.log(
                    logging.DEBUG if text == self._last_notice else logging.WARNING,
                    "The leader says: %s",
                    printable(text),
                )
                self._last_notice = text
            case messages.Heartbeat():
                pass
            case _:
                raise ProtocolError(f"the leader sent {type(message).__name__}, which a member does not expect")

    def committed(self, entry: Entry) -> None:
        if entry.commit.step > self._counted_until:
            me = self._context.peer.peer_id
            self.committed_samples += sum(share.samples for share in entry.commit.shares if share.peer == me)
        self.rounds.committed(entry)

    def leave(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
