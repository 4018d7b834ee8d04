"""This peer's place in the libp2p network: its addresses, and streams to and from other peers."""

import asyncio
import contextlib
import ipaddress
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from hivemind.p2p import P2P, PeerID
from hivemind.p2p.p2p_daemon_bindings import p2pclient
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.network.daemon import Daemon, is_loopback
from hivetrain.network.identity import KeyFile
from hivetrain.network.stream import Stream, Traffic
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.wire import printable

logger = logging.getLogger(__name__)

Handler = Callable[[Stream], Awaitable[None]]

_DIAL_SECONDS = 10.0
_MAX_STREAMS_PER_PEER = 32
_MAX_ADDRESSES = 32
# A Unix socket's path has about a hundred bytes.
_LONGEST_TEMP_DIR = 60


class NotServedError(NetworkError):
    """The peer is there, but does not speak the protocol that was asked for."""


class WrongPeerError(NetworkError):
    """The address is not that peer's, and trying again will not help."""


class BackoffError(NetworkError):
    """libp2p did not dial, because an earlier dial has just failed."""


def contacts_of(addresses: Sequence[str]) -> list[Contact]:
    """Group addresses that end in /p2p/ID by their peer."""
    grouped: dict[str, list[str]] = {}
    for address in addresses:
        transport, _, peer = address.rpartition("/p2p/")
        grouped.setdefault(peer, []).append(transport)
    return [Contact(peer=peer, addresses=tuple(filter(None, found))) for peer, found in grouped.items()]


class Node:
    """`start`, use and `close` it on `loop`. `death` gets a message if the daemon dies."""

    def __init__(self, settings: PeerSettings, loop: asyncio.AbstractEventLoop) -> None:
        self.settings = settings
        self.traffic = Traffic()
        self.death: asyncio.Future[str] = loop.create_future()
        self._cleanup = contextlib.AsyncExitStack()
        self._inbound: Counter[str] = Counter()
        self._handlers: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        temp_dir = tempfile.gettempdir()
        folder = Path(
            tempfile.mkdtemp(prefix="hivetrain-", dir=temp_dir if len(temp_dir) < _LONGEST_TEMP_DIR else "/tmp")
        )
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        key_file = KeyFile(self.settings.identity_path or folder / "identity.key")
        self._cleanup.callback(key_file.close)
        self.identity = key_file.identity
        self.peer_id = self.identity.peer_id

        daemon = Daemon(self.settings, key_file.path, folder, self.death.set_result)
        self._cleanup.callback(daemon.stop)
        await daemon.wait_until_ready()
        self.listen_maddrs = daemon.listen_maddrs

        # What `P2P.replicate` does, but with our socket in the private folder, where no other user can reach it.
        self.p2p = P2P()
        self.p2p._daemon_listen_maddr = Multiaddr(daemon.control_maddr)
        self.p2p._client_listen_maddr = Multiaddr(f"/unix{folder}/client.sock")
        self.p2p._client = await p2pclient.Client.create(self.p2p._daemon_listen_maddr, self.p2p._client_listen_maddr)
        self.p2p._alive = True
        self._cleanup.push_async_callback(self.p2p.shutdown)
        self.p2p.peer_id, visible = await self.p2p._client.identify()
        direct = [maddr for maddr in map(str, visible) if not maddr.endswith("/p2p-circuit")]
        own = () if self.settings.client_mode else tuple(sorted(direct, key=_reach_rank)[:_MAX_ADDRESSES])
        self.contact = Contact(peer=self.peer_id, addresses=own)

    async def serve(self, protocol: str, handler: Handler) -> None:
        """Run `handler` on each incoming stream, and close the stream when it returns."""

        async def accept(info: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError):
                stream = await Stream.take_over(info.peer_id.to_base58(), reader, writer, self.traffic)
                task = asyncio.create_task(self._handle(handler, stream))
                self._handlers.add(task)
                task.add_done_callback(self._handlers.discard)

        await self.p2p.add_binary_stream_handler(protocol, accept)

    async def _handle(self, handler: Handler, stream: Stream) -> None:
        self._inbound[stream.peer] += 1
        try:
            if self._inbound[stream.peer] <= _MAX_STREAMS_PER_PEER:
                await handler(stream)
        except (NetworkError, ProtocolError, TimeoutError) as error:
            logger.debug("A stream from %s ended: %s", stream.peer, error)
        finally:
            self._inbound -= Counter([stream.peer])
            stream.close()

    async def open(self, contact: Contact, protocol: str, seconds: float = _DIAL_SECONDS) -> Stream:
        """Open a stream, over the connection that exists or a new one."""
        try:
            async with asyncio.timeout(seconds):
                peer = PeerID.from_base58(contact.peer)
                if contact.addresses:
                    await self.p2p._client.connect(peer, map(Multiaddr, contact.addresses))
                _, reader, writer = await self.p2p.call_binary_stream_handler(peer, protocol)
                return await Stream.take_over(contact.peer, reader, writer, self.traffic)
        except TimeoutError:
            raise NetworkError(f"no answer in {seconds:.0f} s; check the address and the firewall") from None
        except (ControlFailure, OSError, EOFError, ValueError, LookupError) as error:
            raise explain_dial_failure(str(error)) from None

    async def close(self) -> None:
        await self._cleanup.aclose()


def explain_dial_failure(failure: str) -> NetworkError:
    if "not supported" in failure:
        return NotServedError(
            "that peer is not in a hivetrain run; check the address, or give run_id if it is a DHT node"
        )
    if "peer id mismatch" in failure.lower():
        return WrongPeerError("another peer answers there; copy the address again, with its /p2p/ id")
    if "connection refused" in failure:
        return NetworkError("nobody listens there; check that the peer is running, and its host and port")
    if "dial to self" in failure:
        return WrongPeerError("that is this peer's own identity; give each peer its own identity_path")
    if "dial backoff" in failure:
        return BackoffError("it could not be reached a moment ago")
    return NetworkError(printable(" ".join(failure.split()))[:300])


def _reach_rank(maddr: str) -> int:
    """Public addresses and names first, then the local network, then loopback."""
    kind, host = maddr.split("/")[1:3]
    if is_loopback(maddr):
        return 2
    return int(kind in ("ip4", "ip6") and not ipaddress.ip_address(host).is_global)
