"""The probe that measures the link to a peer, and how much of it a peer puts up with."""

from collections import deque
from typing import Annotated

from pydantic import Field

from hivetrain.protocol.wire import Message

# The limits on one measurement, which is one stream: its bytes each way, its probes, and its time.
MOST_BYTES = 16 << 20
MOST_PROBES = 32
MOST_SECONDS = 30.0

# Identities cost nothing in an open run, so it is the total that bounds the traffic.
_WINDOW_SECONDS, _MOST_IN_WINDOW, _MOST_OF_ONE_PEER = 600.0, 20, 4

Size = Annotated[int, Field(ge=0, le=MOST_BYTES)]


class Probe(Message, tag="Probe"):
    """`up` bytes follow in chunks. The answer is `down` bytes and an `End`. Then comes another probe, or an `End`."""

    up: Size = 0
    down: Size = 0


class ProbeLimit:
    """The measurements that a peer has answered lately."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, str]] = deque()

    def take(self, peer: str, now: float) -> float:
        """Count a measurement by `peer` and return 0, or return the seconds that it must wait first."""
        while self._recent and self._recent[0][0] <= now:
            self._recent.popleft()
        own = [expires for expires, asker in self._recent if asker == peer]
        if len(own) >= _MOST_OF_ONE_PEER:
            return own[0] - now
        if len(self._recent) >= _MOST_IN_WINDOW:
            return self._recent[0][0] - now
        self._recent.append((now + _WINDOW_SECONDS, peer))
        return 0.0
