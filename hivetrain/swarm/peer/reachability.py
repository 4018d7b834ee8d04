"""Both ends of the dial-back by which a peer learns whether others can reach it."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.limits import MAX_STANDBYS
from hivetrain.protocol.messages import Contact, DialBack, Dialled, Refusal
from hivetrain.transport.libp2p.daemon import is_loopback
from hivetrain.transport.libp2p.dial_back import DIAL_BACK_SECONDS, Prober, addresses_to_try
from hivetrain.transport.libp2p.node import Node
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import Stream

logger = logging.getLogger(__name__)

_PEERS_ASKED = 3
# The time allowed for a router to forward a port.
_MAPPING_SECONDS = 4.0


async def answer_dial_back(stream: Stream, request: DialBack, prober: Prober, relays: Sequence[Contact]) -> None:
    addresses = addresses_to_try(request.addresses, stream.address)
    try:
        address = await prober.probe(Contact(peer=stream.peer, addresses=addresses)) if addresses else None
    except NetworkError as error:
        stream.send(Refusal(reason=str(error)[:500]))
    else:
        stream.send(Dialled(address=address, relays=tuple(relays)[:MAX_STANDBYS]))


async def ask_for_dial_back(node: Node, peers: Sequence[Contact]) -> Dialled | None:
    """Ask a peer to dial this one back. Returns None if the test is pointless, or if no peer can make it."""
    if node.settings.client_mode:
        return None
    stays_here = all(is_loopback(address) for contact in peers for address in contact.addresses)
    if stays_here and set(node.contact.addresses) <= set(filter(is_loopback, node.listen_maddrs)):
        return None
    answer = await _ask(node, peers)
    if answer is not None and answer.address is None and node.maps_ports:
        before = node.contact
        await asyncio.sleep(_MAPPING_SECONDS)
        await node.learn_addresses()
        if node.contact != before:
            return await _ask(node, peers)
    return answer


async def _ask(node: Node, peers: Sequence[Contact]) -> Dialled | None:
    for contact in [contact for contact in peers if contact.peer != node.peer_id][:_PEERS_ASKED]:
        with contextlib.suppress(NetworkError, ProtocolError, TimeoutError):
            async with asyncio.timeout(DIAL_BACK_SECONDS + timing.GRACE_SECONDS):
                async with ask(node, contact, DialBack(addresses=node.contact.addresses)) as stream:
                    return (await stream.expect(Dialled))[0]
    logger.debug("No peer could dial back, so this one counts as reachable")
    return None
