"""Finds the forwarders that meet their deadline, and yet are much slower than the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

from hivetrain.protocol import timing

# A forwarder has other askers in each round, so no one group of slow or lying members can have it replaced.
SLOW_ROUNDS = 3
# This is counted in rounds, since a run that is large enough to forward may take minutes for each.
ROUNDS_LEFT_OUT = 100


@dataclass
class Delivery:
    """One message's way through the forwarders."""

    turn: int
    # For each asker: the forwarder that it was sent to and, if it has reported a slow fetch, how long that took.
    sent_to: dict[str, str]
    seconds: dict[str, float] = field(default_factory=dict)

    def slow_forwarders(self) -> set[str]:
        """Those for which most askers waited over twice as long as is typical."""
        waits: dict[str, list[float]] = defaultdict(list)
        for asker, forwarder in self.sent_to.items():
            waits[forwarder].append(max(self.seconds.get(asker, 0.0), timing.QUICK_FETCH_SECONDS))
        medians = {forwarder: median_low(each) for forwarder, each in waits.items()}
        typical = median_low(medians.values()) if medians else 0.0
        return {forwarder for forwarder, seconds in medians.items() if seconds > 2 * typical}


class SlowForwarders:
    """Contains the peers that are not to forward for now. They still contribute, reduce and ask other forwarders."""

    def __init__(self) -> None:
        self._rounds_running: dict[str, int] = {}
        self._left_out_until: dict[str, int] = {}

    def __contains__(self, peer: str) -> bool:
        return peer in self._left_out_until

    def judge(self, deliveries: Sequence[Delivery], turn: int) -> None:
        """Call it once a round, with one round's deliveries."""
        slow = {peer for delivery in deliveries for peer in delivery.slow_forwarders()}
        self._rounds_running = {peer: self._rounds_running.get(peer, 0) + 1 for peer in slow}
        self._left_out_until = {peer: until for peer, until in self._left_out_until.items() if until > turn}
        for peer, rounds in self._rounds_running.items():
            if rounds >= SLOW_ROUNDS:
                self._left_out_until.setdefault(peer, turn + ROUNDS_LEFT_OUT)
