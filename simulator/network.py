"""The swarm's `Transport` in memory. As over TCP, a stream's bytes arrive in order, and wait while its link is cut."""

import asyncio
import random
from collections import Counter, deque
from collections.abc import Iterable

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import NetworkError
from hivetrain.protocol.keyring import Keyring
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.signing import Identity
from hivetrain.transport.interface import DIAL_SECONDS, Handler, NobodyListensError, NotServedError, Transport
from hivetrain.transport.stream import Stream
from simulator.clock import VirtualLoop

_REDIAL_SECONDS = 1.0

Link = tuple[str, str]


class Network:
    """Links are named by the peer ids of their sender and receiver."""

    def __init__(self, loop: VirtualLoop, chance: random.Random, latency: float) -> None:
        self.loop, self.latency = loop, latency
        # The last process of each peer id, which may be dead.
        self.hosts: dict[str, MemoryTransport] = {}
        self._chance = chance
        self._cuts = Counter[Link]()

    def delay(self) -> float:
        return self.latency * self._chance.uniform(0.5, 1.5)

    def carries(self, sender: str, receiver: str) -> bool:
        return not self._cuts[sender, receiver] and self.hosts[receiver].machine_is_up

    def cut(self, links: Iterable[Link]) -> None:
        self._cuts.update(links)

    def heal(self, links: Iterable[Link] = ()) -> None:
        self._cuts.subtract(links)
        for host in self.hosts.values():
            for stream in list(host.streams):
                stream.deliver()
                stream.other.deliver()


class MemoryTransport(Transport):
    def __init__(
        self,
        network: Network,
        identity: Identity,
        settings: PeerSettings,
        loop: asyncio.AbstractEventLoop,
        keyring: Keyring,
    ) -> None:
        super().__init__(settings, loop, keyring)
        self.identity, self.peer_id = identity, identity.peer_id
        self.listen_maddrs = [] if settings.client_mode else settings.host_maddrs
        self.contact = Contact(peer=self.peer_id, addresses=tuple(self.listen_maddrs))
        self.network, self.loop = network, loop
        self.is_alive = self.machine_is_up = True
        # Each payload takes this much longer to leave.
        self.upload_seconds = 0.0
        # Dicts keep their order, which a replay needs.
        self.streams: dict[MemoryStream, None] = {}
        self._connected: dict[str, MemoryTransport] = {}
        self._served: dict[str, Handler] = {}

    async def start(self) -> None:
        earlier, self.network.hosts[self.peer_id] = self.network.hosts.get(self.peer_id), self
        if earlier is not None:
            # The machine is back, and answers packets of the old connections with a reset.
            earlier.die(machine_is_up=True)
            self.network.heal()

    async def close(self) -> None:
        self.die(machine_is_up=True)

    def die(self, machine_is_up: bool) -> None:
        """If the machine goes down too, the other peers hear nothing at all."""
        self.is_alive, self.machine_is_up = False, machine_is_up
        for stream in list(self.streams) if machine_is_up else ():
            stream.close()

    async def serve(self, protocol: str, handler: Handler) -> None:
        self._served[protocol] = handler

    async def connect(self, contact: Contact, seconds: float = DIAL_SECONDS) -> None:
        await self._reach(contact, seconds)

    async def hang_up(self, peer: str) -> None:
        if (other := self._connected.pop(peer, None)) is not None:
            other._connected.pop(self.peer_id, None)
        for stream in [stream for stream in self.streams if stream.peer == peer]:
            stream.close()

    async def _reach(self, contact: Contact, seconds: float) -> "MemoryTransport":
        """As in libp2p, a peer that accepts no connections can be reached over one that it has made."""
        network, me, peer = self.network, self.peer_id, contact.peer
        deadline = self.loop.time() + seconds
        is_connected = peer in self._connected and self._connected[peer] is network.hosts[peer]
        if not (is_connected or (contact.addresses and peer in network.hosts)):
            raise NetworkError("no addresses")
        await asyncio.sleep(network.delay() + network.delay())
        while not (network.carries(me, peer) and network.carries(peer, me)):
            if (left := deadline - self.loop.time()) <= 0:
                raise NetworkError(f"no answer in {seconds:.0f} s; check the address and the firewall")
            await asyncio.sleep(min(left, _REDIAL_SECONDS))
        if not (other := network.hosts[peer]).is_alive:
            raise NobodyListensError("nobody listens there")
        self._connected[peer], other._connected[me] = other, self
        return other

    async def _dial(self, contact: Contact, protocol: str, seconds: float) -> Stream:
        other = await self._reach(contact, seconds)
        if (handler := other._served.get(protocol)) is None:
            raise NotServedError("that peer is not in a hivetrain run")
        near, far = MemoryStream(self, other.peer_id), MemoryStream(other, self.peer_id)
        near.other, far.other = far, near
        other.loop.call_soon(other._accept, handler, far)
        return near


class MemoryStream(Stream):
    other: "MemoryStream"

    def __init__(self, host: MemoryTransport, peer: str) -> None:
        super().__init__(peer)
        self._host, self._network = host, host.network
        host.streams[self] = None
        # What this end has sent, with the time at which it is due. None stands for the end of the stream.
        self._on_the_way: deque[tuple[float, bytes | None]] = deque()
        self._unread = bytearray()
        self._has_ended = self.drops_everything = False
        self._readable: asyncio.Future[None] | None = None

    def _queue(self, pieces: list[memoryview]) -> None:
        data = b"".join(pieces)
        self.queued -= len(data)
        self._host.traffic.sent += len(data)
        self._send(data, self._host.upload_seconds if len(pieces) > 1 else 0.0)

    def _send(self, data: bytes | None, extra_seconds: float = 0.0) -> None:
        loop = self._network.loop
        last = self._on_the_way[-1][0] if self._on_the_way else 0.0
        self._on_the_way.append((due := max(last, loop.time() + self._network.delay()) + extra_seconds, data))
        loop.call_at(due, self.deliver)

    def deliver(self) -> None:
        """Hand the other end whatever is due, unless the link is cut."""
        now, other = self._network.loop.time(), self.other
        is_open = self._host.machine_is_up and self._network.carries(self._host.peer_id, self.peer)
        while is_open and not self.drops_everything and self._on_the_way and self._on_the_way[0][0] <= now:
            if (data := self._on_the_way.popleft()[1]) is None:
                other._has_ended = True
            else:
                other._unread += data
            other._wake()

    def reset(self) -> None:
        """Break this end, as when its connection has timed out."""
        self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        if self._readable is not None and not self._readable.done():
            self._readable.set_result(None)

    async def _read(self, size: int) -> memoryview:
        while self.closed or len(self._unread) < size:
            if self.closed or self._has_ended:
                raise NetworkError(f"the connection to {self.peer} has closed")
            self._readable = self._host.loop.create_future()
            await self._readable
        data = self._unread[:size]
        del self._unread[:size]
        self.received += size
        self._host.traffic.received += size
        return memoryview(data)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            del self._host.streams[self]
            self._send(None)
            self._wake()
