"""A member's connection to its leader, which may be another peer or this one."""

from typing import Protocol

from hivetrain.protocol.commit import Fingerprint
from hivetrain.protocol.messages import Reduced
from hivetrain.protocol.wire import Message, Payload
from hivetrain.transport.stream import Stream


class LocalLeader(Protocol):
    """What a leader needs to hear from its own replica, beyond what any member tells it."""

    @property
    def alone(self) -> bool: ...

    def publish(self, fingerprint: Fingerprint) -> None: ...

    def receive_own(self, message: Message) -> None: ...

    def part_held(self, reducer: str, reduced: Reduced, count: int, part_hash: bytes, payload: Payload) -> None: ...

    def pause_if_behind(self) -> None: ...

    def is_member(self, peer: str) -> bool: ...


class LeaderLink:
    """Change it on the event loop only. While there is no leader, both fields are None and messages are dropped."""

    def __init__(self) -> None:
        # The control stream, while this peer follows another.
        self.stream: Stream | None = None
        # This peer's own leader service, while it leads.
        self.local: LocalLeader | None = None

    @property
    def is_following(self) -> bool:
        return self.stream is not None

    def send(self, message: Message) -> None:
        if self.local is not None:
            self.local.receive_own(message)
        elif self.stream is not None:
            self.stream.send(message)
