"""Keeps all that a peer sends within one rate."""

import time

# What encryption, multiplexing and TCP/IP leave of a link.
_PAYLOAD_SHARE = 0.94
# Streams take turns of this long, so that a heartbeat never waits behind a whole part.
_TURN_SECONDS = 0.01
# The loop may wake this late without the link's time being lost.
_SLACK_SECONDS = 0.05


class Throttle:
    def __init__(self, megabits: float) -> None:
        self._rate = megabits * 125_000 * _PAYLOAD_SHARE
        self.turn_bytes = int(self._rate * _TURN_SECONDS)
        self._free_at = 0.0

    def reserve(self, size: int) -> float:
        """The seconds after which these bytes may go."""
        now = time.monotonic()
        self._free_at = max(self._free_at, now - _SLACK_SECONDS) + size / self._rate
        return max(0.0, self._free_at - now)
