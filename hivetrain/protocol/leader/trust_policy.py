"""How far the leader believes its members: their counts, their weights, and their results as reducers."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Commit, Share
from hivetrain.protocol.verdicts import TrackRecord

RecordOf = Callable[[str], TrackRecord | None]

# Caps on a claimed sample count. A member stops once it alone fills a round, so honest ones rarely reach the first.
_MOST_ROUNDS_WORTH, _MOST_TYPICAL_SHARES = 4, 256
_ALWAYS_BELIEVED, _NEVER_BELIEVED_IN_A_WINDOW = 2**16, 2**24
_ROUNDS_OF_NORMS, _DOUBTED_GROWTH = 16, 3.0


class TrustPolicy:
    def __init__(self, settings: RunSettings, founder: str, record_of: RecordOf) -> None:
        self.settings = settings
        self._record_of = record_of
        self._trusted = {founder, *(settings.trusted_peers or ()), *(settings.standbys or ())}
        # When the members' counts, taken at their word, first filled the coming round.
        self._full_since: float | None = None

    def trust(self, peers: Iterable[str]) -> dict[str, float]:
        """Return the trust of each of these peers that is not fully trusted."""
        return {peer: record.trust for peer in peers if (record := self._record_of(peer)) and record.trust < 1}

    def may_reduce(self, peer: str, step: int) -> bool:
        record = self._record_of(peer)
        if record is not None and (step < record.rests_until or record.trust < 1):
            return False
        return self.settings.reducers == "all" or peer in self._trusted or (record is not None and record.is_good)

    def fills_a_round(self, counts: Mapping[str, int], working: int, now: float) -> bool:
        """Whether the counts fill a round. Each is capped at a few even shares, so a liar cannot open rounds early."""
        settings = self.settings
        if sum(counts.values()) < settings.round_samples:
            self._full_since = None
            return False
        self._full_since = now if self._full_since is None else self._full_since
        if working <= 1 or now - self._full_since > settings.averaging_timeout:
            return True
        most = min(1, (settings.max_peer_weight or math.inf) / working) * settings.round_samples
        trust = self.trust(counts)
        believed = sum(min(count, math.ceil(most)) * trust.get(peer, 1) for peer, count in counts.items())
        # A round must fill even if few peers are trusted, or none.
        reachable = most * (working - len(trust) + sum(trust.values())) * (1 - 1e-9)
        # Never require more than a majority of the working peers, or one peer could hold up the rest.
        enough_peers = len(counts) >= min(settings.min_contributors, working // 2 + 1)
        return enough_peers and believed >= min(settings.round_samples, reachable)

    def round_opened(self) -> None:
        self._full_since = None


def require_new_samples(share: Share, first_unused: int) -> None:
    if not share.positions:
        raise ProtocolError("its statement names no samples")
    for start, stop in share.positions:
        if not first_unused <= start <= stop or (start == stop and share.samples):
            raise ProtocolError("its statement counts samples that it has used before")
        first_unused = stop
    if share.claimed_samples != share.samples:
        raise ProtocolError(f"its statement counts {share.samples} samples, and names {share.claimed_samples}")


def believable(shares: Sequence[Share], settings: RunSettings) -> tuple[Share, ...]:
    """Cap the shares' sample counts, so that a false claim cannot use up the run's tokens or win an election."""
    if settings.target_batch_size is not None:
        most = _MOST_ROUNDS_WORTH * settings.target_batch_size
    else:
        typical = statistics.median_low(share.samples for share in shares)
        most = min(_MOST_TYPICAL_SHARES * typical, _NEVER_BELIEVED_IN_A_WINDOW)
    if not (settings.is_validated and settings.target_batch_size):
        most = max(most, _ALWAYS_BELIEVED)
    return tuple(share if share.samples <= most else share.model_copy(update={"samples": most}) for share in shares)


def capped_weights(weights: Sequence[float], multiple: float | None) -> list[float]:
    """Cap each weight at a multiple of the median. With only two the cap is looser, since either may be the liar."""
    if multiple is None:
        return list(weights)
    most = statistics.median_low(weights) * (multiple if len(weights) > 2 else multiple**2)
    return [min(weight, most) for weight in weights]


def capped_peers(commit: Commit, settings: RunSettings) -> list[str]:
    """Return the contributors whose weight was capped in this commit."""
    weights = capped_weights([share.weight for share in commit.shares], settings.max_peer_weight)
    return [share.peer for share, weight in zip(commit.shares, weights, strict=True) if weight < share.weight]


class NormWatch:
    """Notices a reduced part whose norm is far larger than the same values had in recent rounds.

    The rounds must all cover the same values. It compares with a median, so that a forger cannot raise the limit a
    little with each round.
    """

    def __init__(self) -> None:
        self._rounds: deque[tuple[int, int, dict[int, float]]] = deque(maxlen=_ROUNDS_OF_NORMS)

    def is_unusual(self, round_number: int, part_values: int, part: int, norm: float) -> bool:
        start, stop = part * part_values, (part + 1) * part_values
        earlier = [
            math.hypot(*(norms.get(index, 0.0) for index in range(start // values, -(-stop // values))))
            for number, values, norms in self._rounds
            if number != round_number
        ]
        return bool(earlier) and norm > _DOUBTED_GROWTH * statistics.median_high(earlier)

    def note(self, round_number: int, part_values: int, part: int, norm: float) -> None:
        if not self._rounds or self._rounds[-1][0] != round_number:
            self._rounds.append((round_number, part_values, {}))
        self._rounds[-1][2][part] = norm
