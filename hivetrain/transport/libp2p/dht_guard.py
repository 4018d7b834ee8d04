"""Decides who may call this peer's DHT node, and how much. hivemind's own authorizers are not told who calls."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from hivemind.p2p import P2PContext, PeerID
from hivemind.proto.dht_pb2 import StoreRequest
from hivemind.utils import get_dht_time

from hivetrain.protocol import limits
from hivetrain.transport.libp2p.node import Node


class GuardedP2P:
    """Wraps the node's connection to check DHT calls. The proof of the secret travels in a field unused by hivemind."""

    def __init__(self, node: Node, admits: Callable[[str], bool]) -> None:
        self._node, self._admits = node, admits
        self._calls, self._bytes = limits.TokenBuckets(limits.DHT_CALL_RATE), limits.TokenBuckets(limits.DHT_BYTE_RATE)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node.p2p, name)

    async def call_protobuf_handler(self, peer_id: PeerID, name: str, request: Any, answer_type: Any) -> Any:
        request.auth.signature = self._node.keyring.prove(self._node.peer_id, peer_id.to_base58())
        return await self._node.p2p.call_protobuf_handler(peer_id, name, request, answer_type)

    async def add_protobuf_handler(
        self, name: str, handler: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any
    ) -> None:
        async def checked(request: Any, context: P2PContext) -> Any:
            if (why := self._objection(context.remote_id.to_base58(), request)) is not None:
                raise PermissionError(why)
            return await handler(request, context)

        await self._node.p2p.add_protobuf_handler(name, checked, *arguments, **options)

    def _objection(self, peer: str, request: Any) -> str | None:
        node, now = self._node, time.monotonic()
        if not self._calls.of(peer, now).take(now):
            return f"a peer may make {limits.DHT_CALL_RATE:.0f} calls a second"
        if node.keyring.objection(peer, node.peer_id, request.auth.signature) or not self._admits(peer):
            return "the run does not admit this peer"
        if not isinstance(request, StoreRequest):
            return "that is too many keys" if len(getattr(request, "keys", ())) > limits.DHT_KEYS else None
        if not all(expiry < get_dht_time() + limits.DHT_RECORD_SECONDS for expiry in request.expiration_time):
            return f"a record may live for {limits.DHT_RECORD_SECONDS:.0f} s"
        return None if self._bytes.of(peer, now).take(now, request.ByteSize()) else "that peer stores too much"
