"""How much a peer may ask of another. docs/design.md lists these for users."""

from dataclasses import dataclass

MAX_MEMBERS = 1024
MAX_STANDBYS = 8
MAX_STREAMS_PER_PEER = 32
MAX_STREAMS = 4 * MAX_MEMBERS
# Rates per second. A sender keeps to half of each, so that it is not penalised if the network bunches them up.
STREAM_RATE = 200.0
CONTROL_MESSAGE_RATE = 2000.0
# What one caller may ask of a DHT node: calls and stored bytes a second, keys in a call, and a record's lifetime.
DHT_CALL_RATE, DHT_BYTE_RATE, DHT_KEYS, DHT_RECORD_SECONDS = 100.0, 250e3, 256, 600.0
# Seconds' worth of a rate that may come at once.
BURST_SECONDS = 5.0
# The Mbit/s of a peer that states none. With the others' mean, a lone slow link would get as much work as the rest.
UNSTATED_BANDWIDTH = 100.0


@dataclass
class TokenBucket:
    """A rate limiter that allows short bursts."""

    rate: float
    # The time at which the bucket will be full again.
    full_at: float = 0.0

    def wait(self, now: float) -> float:
        """Seconds until `take` would succeed."""
        return max(0.0, self.full_at - now - BURST_SECONDS)

    def take(self, now: float, amount: float = 1) -> bool:
        if self.wait(now):
            return False
        self.full_at = max(self.full_at, now) + amount / self.rate
        return True


class TokenBuckets:
    """A bucket for each peer. Full ones are forgotten."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._buckets: dict[str, TokenBucket] = {}
        self._sweep_at = MAX_MEMBERS

    def of(self, peer: str, now: float) -> TokenBucket:
        if len(self._buckets) > self._sweep_at:
            self._buckets = {owner: bucket for owner, bucket in self._buckets.items() if bucket.full_at > now}
            self._sweep_at = MAX_MEMBERS + 2 * len(self._buckets)
        return self._buckets.setdefault(peer, TokenBucket(self._rate))
