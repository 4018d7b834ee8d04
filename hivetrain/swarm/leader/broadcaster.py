"""Sends a message to every member: directly, or through forwarders if it is large."""

from collections.abc import Callable, Mapping

from hivetrain.protocol.leader.forwarding import Forwarding
from hivetrain.protocol.messages import GetBroadcast
from hivetrain.protocol.wire import Message, encode_message
from hivetrain.swarm.member.broadcast_cache import BroadcastCache
from hivetrain.transport.stream import MAX_LARGE_MESSAGE, Stream

_MAX_QUEUED_BYTES = 4 * MAX_LARGE_MESSAGE


class Broadcaster:
    """Runs on the event loop. `streams` is the leader's live mapping of its members' control streams."""

    def __init__(self, streams: Mapping[str, Stream], forwarding: Forwarding, now: Callable[[], float]) -> None:
        self._streams, self._forwarding, self._now = streams, forwarding, now
        self._cache = BroadcastCache()

    def send(self, message: Message) -> None:
        encoded = encode_message(message)
        if routes := self._forwarding.route(message, encoded, self._now()):
            self._cache.add(encoded)
        for peer, stream in self._streams.items():
            stream.send(routes.get(peer, encoded))
            if stream.queued > _MAX_QUEUED_BYTES:
                stream.close()

    async def answer(self, stream: Stream, request: GetBroadcast) -> None:
        """Serve a member whose forwarder has failed it."""
        self._forwarding.fell_back(stream.peer, request.hash, self._now())
        await self._cache.answer(stream, request)
