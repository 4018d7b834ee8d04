"""How a leader finds out that two peers draw the same samples."""

from typing import Annotated

from pydantic import Field

from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.wire import Digest, Message, PeerId

MAX_SAMPLE_HASHES = 32


class CompareSamples(Message, tag="CompareSamples"):
    """Asks the leader whether another peer draws the same samples. Answered with `SamplesCompared`."""

    # Hashes of the asker's first 16, 32, 64, ... samples, so that peers with different batch sizes can be compared.
    hashes: Annotated[tuple[Digest, ...], Field(min_length=1, max_length=MAX_SAMPLE_HASHES)]


class SamplesCompared(Message, tag="SamplesCompared"):
    # A peer that began with the same samples: the leader if it did, and otherwise any that says so.
    same_as: PeerId | None
    # Whether the leader has yet to hash its own samples, so that the asker should ask again.
    is_provisional: bool


class SampleHashes:
    """The hashes of each peer's first samples. Those of peers that have left are kept, up to a bound."""

    def __init__(self, me: str) -> None:
        self._me = me
        # None while this peer's loop is still drawing its first samples, and empty if it has no hashes to give.
        self.own: tuple[bytes, ...] | None = ()
        self._others: dict[str, tuple[bytes, ...]] = {}

    def compare(self, peer: str, hashes: tuple[bytes, ...]) -> SamplesCompared:
        own = self.own
        self._others.pop(peer, None)
        known = {self._me: own or (), **self._others}
        same_as = next((other for other, theirs in known.items() if _begin_alike(hashes, theirs)), None)
        self._others[peer] = hashes
        if len(self._others) > MAX_MEMBERS:
            del self._others[next(iter(self._others))]
        return SamplesCompared(same_as=same_as, is_provisional=own is None)


def _begin_alike(one: tuple[bytes, ...], other: tuple[bytes, ...]) -> bool:
    shorter = min(len(one), len(other))
    return shorter > 0 and one[:shorter] == other[:shorter]
