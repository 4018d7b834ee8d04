"""This peer's place in the libp2p network: its addresses, and streams to and from other peers."""

import asyncio
import contextlib
import ipaddress
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from hivemind.p2p import P2P, PeerID
from hivemind.p2p.p2p_daemon_bindings import p2pclient
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from hivetrain.config.addresses import secret_of, without_secret
from hivetrain.config.peer import PeerSettings
from hivetrain.errors import NetworkError
from hivetrain.protocol.keyring import Keyring
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.wire import printable
from hivetrain.transport.interface import (
    DIAL_SECONDS,
    BackoffError,
    Handler,
    NobodyListensError,
    NotServedError,
    Transport,
    WrongPeerError,
)
from hivetrain.transport.libp2p.daemon import Daemon, PortTakenError, is_loopback
from hivetrain.transport.libp2p.key_file import KeyFile
from hivetrain.transport.libp2p.socket_stream import SocketStream
from hivetrain.transport.stream import Stream

_RELAY_SECONDS = 5.0
_MAX_ADDRESSES = 32
_PORT_RETRIES = 3
# A Unix socket's path is limited to about a hundred bytes.
_LONGEST_TEMP_DIR = 60
_P2P_CODE = b"\xa5\x03"


def contacts_of(addresses: Sequence[str]) -> list[Contact]:
    """Group addresses that end in /p2p/ID by their peer."""
    grouped: dict[str, list[str]] = {}
    for address in addresses:
        transport, _, peer = without_secret(address).rpartition("/p2p/")
        grouped.setdefault(peer, []).append(transport)
    return [Contact(peer=peer, addresses=tuple(filter(None, found))) for peer, found in grouped.items()]


class Node(Transport):
    """The transport that real peers use: hivemind's libp2p daemon."""

    def __init__(
        self,
        settings: PeerSettings,
        loop: asyncio.AbstractEventLoop,
        relays: Sequence[Contact] = (),
        offers_relay: bool = False,
        keyring: Keyring | None = None,
    ) -> None:
        super().__init__(settings, loop, keyring or Keyring(secret_of(settings.initial_peers or ())))
        self.offers_relay = offers_relay
        self._relays = [f"{a}/p2p/{relay.peer}" for relay in relays for a in relay.addresses if _is_well_formed(a)]
        self._cleanup = contextlib.AsyncExitStack()

    async def start(self) -> None:
        for _ in range(_PORT_RETRIES):
            try:
                return await self._start()
            except PortTakenError:
                await self.close()
        await self._start()

    async def _start(self) -> None:
        temp_dir = tempfile.gettempdir()
        folder = Path(
            tempfile.mkdtemp(prefix="hivetrain-", dir=temp_dir if len(temp_dir) < _LONGEST_TEMP_DIR else "/tmp")
        )
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        key_file = KeyFile(self.settings.identity_path or folder / "identity.key")
        self._cleanup.callback(key_file.close)
        self.identity = key_file.identity
        self.peer_id = self.identity.peer_id

        daemon = Daemon(self.settings, key_file.path, folder, self.death.set_result, self._relays, self.offers_relay)
        self._cleanup.callback(daemon.stop)
        await daemon.wait_until_ready()
        self.listen_maddrs, self.maps_ports = daemon.listen_maddrs, daemon.maps_ports

        # What `P2P.replicate` does, but with our socket in the private folder, where no other user can reach it.
        self.p2p = P2P()
        self.p2p._daemon_listen_maddr = Multiaddr(daemon.control_maddr)
        self.p2p._client_listen_maddr = Multiaddr(f"/unix{folder}/client.sock")
        self.p2p._client = await p2pclient.Client.create(self.p2p._daemon_listen_maddr, self.p2p._client_listen_maddr)
        self.p2p._alive = True
        self._cleanup.push_async_callback(self.p2p.shutdown)
        await self.learn_addresses()

    async def learn_addresses(self) -> None:
        self.p2p.peer_id, visible = await self.p2p._client.identify()
        direct = [maddr for maddr in map(str, visible) if not maddr.endswith("/p2p-circuit")]
        own = () if self.settings.client_mode else tuple(by_reach(direct)[:_MAX_ADDRESSES])
        self.contact = Contact(peer=self.peer_id, addresses=own)

    def confirm_address(self, address: str) -> None:
        """Add an address at which another peer reached this one. It may be a router's, which this peer could not
        know.
        """
        others = [own for own in self.contact.addresses if is_loopback(address) or not is_loopback(own)]
        own = by_reach(list(dict.fromkeys([address, *others])))
        self.contact = Contact(peer=self.peer_id, addresses=tuple(own[:_MAX_ADDRESSES]))

    async def wait_for_relay(self) -> bool:
        """Wait until the daemon lists an address through a relay, which means that the relay has accepted it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELAY_SECONDS):
                while True:
                    visible = map(str, (await self.p2p._client.identify())[1])
                    if circuits := [a for a in visible if a.endswith("/p2p-circuit") and "/p2p/" in a]:
                        self.contact = Contact(peer=self.peer_id, addresses=tuple(circuits[:_MAX_ADDRESSES]))
                        return True
                    await asyncio.sleep(0.05)
        return False

    async def serve(self, protocol: str, handler: Handler) -> None:
        async def accept(info: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError):
                stream = await SocketStream.take_over(info.peer_id.to_base58(), reader, writer, self.traffic)
                stream.address = str(info.addr)
                self._accept(handler, stream)

        await self.p2p.add_binary_stream_handler(protocol, accept)

    async def _dial(self, contact: Contact, protocol: str, seconds: float) -> Stream:
        async with dialling(seconds):
            if contact.addresses:
                await self.connect(contact, seconds)
            _, reader, writer = await self.p2p.call_binary_stream_handler(PeerID.from_base58(contact.peer), protocol)
            return await SocketStream.take_over(contact.peer, reader, writer, self.traffic)

    async def connect(self, contact: Contact, seconds: float = DIAL_SECONDS) -> None:
        async with dialling(seconds):
            await self.p2p._client.connect(PeerID.from_base58(contact.peer), map(_for_the_daemon, contact.addresses))

    async def address_of(self, peer: str) -> str | None:
        """Return the remote address of the connection to a peer, if there is one."""
        async with dialling(DIAL_SECONDS):
            connected = await self.p2p._client.list_peers()
        return next((str(info.addrs[0]) for info in connected if info.peer_id.to_base58() == peer), None)

    async def hang_up(self, peer: str) -> None:
        with contextlib.suppress(NetworkError):
            async with dialling(1):
                await self.p2p._client.disconnect(PeerID.from_base58(peer))

    async def close(self) -> None:
        await self._cleanup.aclose()


@contextlib.asynccontextmanager
async def dialling(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise NetworkError(f"no answer in {seconds:.0f} s; check the address and the firewall") from None
    except (ControlFailure, OSError, EOFError, ValueError, LookupError) as error:
        raise explain_dial_failure(str(error)) from None


def explain_dial_failure(failure: str) -> NetworkError:
    if "not supported" in failure:
        return NotServedError(
            "that peer is not in a hivetrain run; check the address, or give run_id if it is a DHT node"
        )
    if "peer id mismatch" in failure.lower():
        return WrongPeerError("another peer answers there; copy the address again, with its /p2p/ id")
    if "connection refused" in failure:
        # One of several addresses may refuse, such as a loopback one, while the peer is merely out of reach.
        out_of_reach = any(words in failure for words in ("unreachable", "timeout", "no route"))
        kind = NetworkError if out_of_reach else NobodyListensError
        return kind("nobody listens there; check that the peer is running, and its host and port")
    if "dial to self" in failure:
        return WrongPeerError("that is this peer's own identity; give each peer its own identity_path")
    if "dial backoff" in failure:
        return BackoffError("it could not be reached a moment ago")
    return NetworkError(printable(" ".join(failure.split()))[:300])


def _for_the_daemon(maddr: str) -> Multiaddr:
    """Encode a relay's id as the bare multihash that the daemon wants. hivemind writes a CID, which it cannot read."""
    transport, through, rest = maddr.partition("/p2p/")
    if not through:
        return Multiaddr(maddr)
    relay, _, beyond = rest.partition("/")
    relay_id = PeerID.from_base58(relay).to_bytes()
    return Multiaddr.join(transport, _P2P_CODE + bytes([len(relay_id)]) + relay_id, f"/{beyond}")


def _is_well_formed(maddr: str) -> bool:
    try:
        return "," not in maddr and bool(Multiaddr(maddr))
    except (ValueError, LookupError):
        return False


def is_public(maddr: str) -> bool:
    """Whether the address is globally routable. Any DNS name but localhost counts."""
    kind, host = maddr.split("/")[1:3]
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return kind.startswith("dns") and not is_loopback(maddr)


def by_reach(maddrs: Sequence[str]) -> list[str]:
    """Public addresses and names first, then the interface of the default route, then other ones, then loopback."""
    outward = _outward_host()
    return sorted(maddrs, key=lambda maddr: (not is_public(maddr), is_loopback(maddr), maddr.split("/")[2] != outward))


def _outward_host() -> str | None:
    # Connecting a UDP socket sends nothing, and only reads the routing table. The address is reserved for
    # documentation.
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(("203.0.113.1", 9))
        return str(probe.getsockname()[0])
    return None
