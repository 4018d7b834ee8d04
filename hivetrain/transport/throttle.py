"""Keeps all that a peer sends within one rate."""

import time

# The share of a link that is left for payload after encryption, multiplexing and TCP/IP.
_PAYLOAD_SHARE = 0.94
# Streams take turns of this long, so that a heartbeat never waits behind a whole part.
_TURN_SECONDS = 0.01
# The event loop may wake this late without any bandwidth being lost.
_SLACK_SECONDS = 0.05


class Throttle:
    def __init__(self, megabits: float) -> None:
        self._rate = megabits * 125_000 * _PAYLOAD_SHARE
        self.turn_bytes = int(self._rate * _TURN_SECONDS)
        self._free_at = 0.0

    def reserve(self, size: int) -> float:
        """Reserve bandwidth for `size` bytes, and return the seconds to wait before sending them."""
        now = time.monotonic()
        self._free_at = max(self._free_at, now - _SLACK_SECONDS) + size / self._rate
        return max(0.0, self._free_at - now)
