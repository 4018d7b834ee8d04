"""Makes sure that a daemon relays without libp2p's default limits, which cut a connection at 128 KiB.

The daemon starts two relays at once, one with our limits and one with the defaults, and whichever starts second stays.
"""

import asyncio
import contextlib

from hivemind.p2p import PeerID

from hivetrain.config.peer import PeerSettings
from hivetrain.protocol.messages import Contact
from hivetrain.transport.interface import DIAL_SECONDS
from hivetrain.transport.libp2p.node import Node, dialling

_HOP_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"
# Two protobufs of that protocol: a request for a slot, with its length, and the data limit 2**50 in the answer.
_RESERVE = b"\x02\x08\x00"
_OUR_DATA_LIMIT = b"\x10" + b"\x80" * 7 + b"\x02"


async def relays_freely(relay: Node) -> bool:
    """Whether the relay has our limits. It finds out by asking for a slot from a second daemon."""
    here = tuple(maddr.replace("/0.0.0.0/", "/127.0.0.1/").replace("/::/", "/::1/") for maddr in relay.listen_maddrs)
    async with contextlib.AsyncExitStack() as stack:
        asker = Node(PeerSettings(client_mode=True), asyncio.get_running_loop())
        stack.push_async_callback(asker.close)
        await asker.start()
        await asker.connect(Contact(peer=relay.peer_id, addresses=here))
        async with dialling(DIAL_SECONDS):
            _, reader, writer = await asker.p2p.call_binary_stream_handler(
                PeerID.from_base58(relay.peer_id), _HOP_PROTOCOL
            )
            stack.callback(writer.close)
            writer.write(_RESERVE)
            return _OUR_DATA_LIMIT in await reader.read()
