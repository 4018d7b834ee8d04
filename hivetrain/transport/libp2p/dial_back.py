"""Finds out for another peer whether it can be dialled."""

import asyncio
import contextlib
from collections.abc import Sequence

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import NetworkError
from hivetrain.protocol.messages import Contact
from hivetrain.transport.libp2p.node import Node, is_public

DIAL_BACK_SECONDS = 3.0
_IDLE_SECONDS = 10.0
_MAX_ADDRESSES = 8
_AT_ONCE = 32


def addresses_to_try(claimed: Sequence[str], seen_at: str) -> tuple[str, ...]:
    """Return the peer's public addresses, and its ports on the host that it calls from, but no other private host."""
    direct = [address for address in claimed if "/p2p" not in address and address.count("/") >= 4]
    host = "/".join(seen_at.split("/")[:3]) if "/p2p-circuit" not in seen_at else None
    moved = [f"{host}/{address.split('/', 3)[3]}" for address in direct if host]
    return tuple(dict.fromkeys([*filter(is_public, direct), *moved]))[:_MAX_ADDRESSES]


class Prober:
    """Dials from a second daemon, started on demand, since the main one would reuse its connection to the peer."""

    def __init__(self) -> None:
        self._node: Node | None = None
        self._starting = asyncio.Lock()
        self._probing: set[str] = set()
        self._stopping: asyncio.Task[None] | None = None

    async def probe(self, contact: Contact) -> str | None:
        """Return the address at which the peer answered, if any. Raises NetworkError if the test cannot be made."""
        if contact.peer in self._probing or len(self._probing) >= _AT_ONCE:
            raise NetworkError("it is busy with other dial-backs")
        self._probing.add(contact.peer)
        try:
            node = await self._started()
            with contextlib.suppress(NetworkError):
                await node.connect(contact, DIAL_BACK_SECONDS)
            address = await node.address_of(contact.peer)
            await node.hang_up(contact.peer)
            return address
        finally:
            self._probing.remove(contact.peer)
            if self._stopping is not None:
                self._stopping.cancel()
            self._stopping = asyncio.create_task(self._stop_when_idle())

    async def _started(self) -> Node:
        async with self._starting:
            if self._node is None or self._node.death.done():
                await self.close()
                self._node = Node(PeerSettings(client_mode=True), asyncio.get_running_loop())
                try:
                    await self._node.start()
                except BaseException:
                    await self.close()
                    raise
            return self._node

    async def _stop_when_idle(self) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        if not self._probing:
            await asyncio.shield(self.close())

    async def close(self) -> None:
        node, self._node = self._node, None
        if node is not None:
            await node.close()
