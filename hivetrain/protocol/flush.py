"""A flush: one short round that takes all the trainers' local progress, before a run stops or pauses."""

from collections.abc import Collection

from hivetrain.protocol.wire import Count, Message


class Flush(Message, tag="Flush"):
    """Tells the leader that this peer is about to leave. The peer then waits for `Flushed`."""


class Flushed(Message, tag="Flushed"):
    # The step to apply before leaving. It is 0 if the run goes on without a flush.
    step: Count


class Flushes:
    """Decides when the leader flushes: when it stops, when it pauses the run, and when the last trainer leaves."""

    def __init__(self, leader: str) -> None:
        # Set once the leader itself has asked to leave. No round opens after that flush.
        self.is_stopping = False
        self._leader = leader
        self._leaving: set[str] = set()
        self._waiting: set[str] = set()
        self._is_wanted = self._is_open = False

    def ask(self, peer: str, trainers: Collection[str]) -> bool:
        """Record that `peer` is leaving, and return whether it has to wait for a flush."""
        self._leaving.add(peer)
        if peer == self._leader or (peer in trainers and self._leaving.issuperset(trainers)):
            self.want()
        self.is_stopping |= peer == self._leader
        if waits := self._is_wanted or self._is_open or self.is_stopping:
            self._waiting.add(peer)
        return waits

    def want(self) -> None:
        self._is_wanted |= not self.is_stopping

    def peer_left(self, peer: str) -> None:
        self._leaving.discard(peer)
        self._waiting.discard(peer)

    def opens(self, is_possible: bool, must_wait: bool) -> bool:
        """Whether the next round is a flush, and opens now. Call it whenever no round is open."""
        is_due = self._is_wanted and is_possible
        self._is_open, self._is_wanted = is_due and not must_wait, is_due and must_wait
        return self._is_open

    def take_answered(self) -> list[str]:
        """Return the peers whose flush is over, or turned out not to be needed. Call this after `opens`."""
        if self._is_wanted or self._is_open:
            return []
        answered, self._waiting = sorted(self._waiting), set()
        return answered
