"""What the swarm needs of a network: streams to and from other peers, each of which has proved the run's secret."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from hivetrain.config.compatibility import UPGRADE
from hivetrain.config.peer import PeerSettings
from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import limits
from hivetrain.protocol.keyring import Keyring, Proof
from hivetrain.protocol.limits import TokenBuckets
from hivetrain.protocol.messages import Contact, Refusal
from hivetrain.protocol.signing import Identity
from hivetrain.transport.stream import Stream, Traffic
from hivetrain.transport.throttle import Throttle

logger = logging.getLogger(__name__)

Handler = Callable[[Stream], Awaitable[None]]

DIAL_SECONDS = 10.0
_PROOF_SECONDS, _PROOF_BYTES = 20.0, 1024
# Once a peer has this many streams, a refused one is closed without waiting for the peer to read why.
_REFUSALS_AWAITED = 2 * limits.MAX_STREAMS_PER_PEER


class NotServedError(NetworkError):
    """The peer is there, but does not speak the protocol that was asked for."""


class WrongPeerError(NetworkError):
    """The address is not that peer's, and trying again will not help."""


class NobodyListensError(NetworkError):
    """The host refused the connection: the machine is up, but the peer is not running."""


class BackoffError(NetworkError):
    """libp2p did not dial, because an earlier dial has just failed."""


class Transport(ABC):
    """Start, use and close it on `loop`. A subclass makes the connections, and this class limits and checks streams."""

    # `start` sets these.
    identity: Identity
    peer_id: str
    contact: Contact
    listen_maddrs: list[str]

    def __init__(self, settings: PeerSettings, loop: asyncio.AbstractEventLoop, keyring: Keyring) -> None:
        self.settings = settings
        self.keyring = keyring
        self.traffic = Traffic(throttle=Throttle(settings.max_upload_mbps) if settings.max_upload_mbps else None)
        # Resolves to the cause if the transport fails for good.
        self.death: asyncio.Future[str] = loop.create_future()
        self._now = loop.time
        self._incoming = TokenBuckets(limits.STREAM_RATE)
        self._outgoing = TokenBuckets(limits.STREAM_RATE / 2)
        self._inbound: dict[str, list[Stream]] = {}
        self._handlers: set[asyncio.Task[None]] = set()
        # Streams that have yet to prove the run's secret are counted apart, so that they crowd out no member.
        self._unproven = 0

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def serve(self, protocol: str, handler: Handler) -> None:
        """Pass each incoming stream of that protocol, with `handler`, to `_accept`."""

    @abstractmethod
    async def connect(self, contact: Contact, seconds: float = DIAL_SECONDS) -> None:
        """Make a connection unless there is one. Raises NetworkError."""

    @abstractmethod
    async def hang_up(self, peer: str) -> None:
        """Drop the connection to that peer, with all its streams."""

    @abstractmethod
    async def _dial(self, contact: Contact, protocol: str, seconds: float) -> Stream:
        """Open a stream, over the connection that exists or a new one. Raises NetworkError."""

    async def open(self, contact: Contact, protocol: str, seconds: float = DIAL_SECONDS) -> Stream:
        while not (rate_limit := self._outgoing.of(contact.peer, now := self._now())).take(now):
            await asyncio.sleep(rate_limit.wait(now))
        stream = await self._dial(contact, protocol, seconds)
        stream.send(Proof(proofs=self.keyring.prove(self.peer_id, contact.peer)))
        return stream

    def _accept(self, handler: Handler, stream: Stream) -> None:
        """Run `handler` on an incoming stream if its peer may open one, and close the stream afterwards."""
        task = asyncio.create_task(self._handle(handler, stream))
        self._handlers.add(task)
        task.add_done_callback(self._handlers.discard)

    async def _handle(self, handler: Handler, stream: Stream) -> None:
        (from_peer := self._inbound.setdefault(stream.peer, [])).append(stream)
        try:
            if (excess := self._excess(stream.peer)) is None:
                if await self._is_proven(stream):
                    await handler(stream)
            else:
                stream.send(Refusal(reason=excess))
                if len(self._handlers) < 2 * limits.MAX_STREAMS and len(from_peer) < _REFUSALS_AWAITED:
                    async with asyncio.timeout(1):
                        # A stream that is closed unread may be reset before the reason arrives.
                        await stream.receive(_PROOF_BYTES)
                        await stream.receive()
                        await stream.finish()
        except (NetworkError, ProtocolError, TimeoutError) as error:
            logger.debug("A stream from %s ended: %s", stream.peer, error)
        finally:
            from_peer.remove(stream)
            if not from_peer:
                del self._inbound[stream.peer]
            stream.close()

    async def _is_proven(self, stream: Stream) -> bool:
        self._unproven += 1
        try:
            async with asyncio.timeout(_PROOF_SECONDS):
                proof, _ = await stream.receive(_PROOF_BYTES)
                if not isinstance(proof, Proof):
                    refusal = Refusal(reason=f"this peer's protocol is too old; {UPGRADE}", final=True)
                elif (why := self.keyring.objection(stream.peer, self.peer_id, proof.proofs)) is None:
                    return True
                elif self.keyring.secret is None:
                    refusal = Refusal(reason="that peer is not in a run yet")
                else:
                    refusal = Refusal(reason=why, final=True, shuts_out=True)
                stream.send(refusal)
                # The request is read too, since a stream that is closed unread may be reset before the reason arrives.
                if isinstance(proof, Proof):
                    await stream.receive()
                await stream.finish()
                return False
        finally:
            self._unproven -= 1

    def streams_from(self, peer: str) -> list[Stream]:
        return list(self._inbound.get(peer, ()))

    def _excess(self, peer: str) -> str | None:
        if len(self._inbound[peer]) > limits.MAX_STREAMS_PER_PEER:
            return f"a peer may hold {limits.MAX_STREAMS_PER_PEER} streams open"
        if not self._incoming.of(peer, now := self._now()).take(now):
            return f"a peer may open {limits.STREAM_RATE:.0f} streams a second"
        is_crowded = self._unproven > limits.MAX_STREAMS and not self.keyring.knows(peer)
        if is_crowded or len(self._handlers) - self._unproven > limits.MAX_STREAMS:
            return f"it has {limits.MAX_STREAMS} streams open already"
        return None
