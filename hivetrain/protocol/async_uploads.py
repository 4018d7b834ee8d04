"""How a peer on a slow link contributes without being waited for.

The leader finds such a peer from the reducers' timings and backs off from it. A plan then invites it to make an *async
upload*: to send its parts to that plan's reducers while the others compute. Once every reducer has its parts, the next
round takes them.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from hivetrain.protocol.commit import Statement
from hivetrain.protocol.messages import Contribution, Plan
from hivetrain.protocol.wire import Payload

# A contributor is slow if it takes this many times as long as is typical, and these milliseconds on top.
_SLOW_FACTOR, _SLOW_MARGIN_MS = 2, 100
_FEWEST_TO_COMPARE = 3
_MOST_TIMERS = 16


def timing_reducers(reducers: Sequence[str], round_number: int) -> Sequence[str]:
    """Pick the reducers that time a round's contributors. They take turns, since a few are enough for a median."""
    stride = math.ceil(len(reducers) / _MOST_TIMERS)
    return reducers[round_number % stride :: stride]


def find_slow(contributors: Sequence[str], timings: Iterable[Sequence[int]]) -> dict[str, float]:
    """Return how many seconds slower than typical each timed contributor was, or 0 if it does not count as slow.

    It takes medians, since a slow reducer sees everyone arrive late.
    """
    seen: dict[str, list[int]] = {}
    for milliseconds in timings:
        for peer, taken in zip(contributors, milliseconds, strict=False):
            if taken:
                seen.setdefault(peer, []).append(taken)
    if len(seen) < _FEWEST_TO_COMPARE:
        return {}
    usual = {peer: statistics.median_low(times) for peer, times in seen.items()}
    typical = statistics.median_low(usual.values())
    limit = _SLOW_FACTOR * typical + _SLOW_MARGIN_MS
    return {peer: (taken - typical) / 1000 if taken > limit else 0.0 for peer, taken in usual.items()}


@dataclass
class _Upload:
    round: int
    part_values: int
    deal: tuple[str, ...]
    invited_at: float
    lacking: set[str]
    statement: Statement | None = None

    @property
    def whole(self) -> Statement | None:
        return None if self.lacking else self.statement


class AsyncUploads:
    """The leader's record of async uploads. A peer has at most one, so that they never queue behind each other."""

    def __init__(self) -> None:
        self._open: dict[str, _Upload] = {}

    @property
    def invitations(self) -> tuple[tuple[str, int], ...]:
        return tuple((peer, async_upload.round) for peer, async_upload in self._open.items())

    @property
    def statements(self) -> list[Statement]:
        return [async_upload.statement for async_upload in self._open.values() if async_upload.statement]

    def invite(
        self, peers: Iterable[str], round_number: int, part_values: int, deal: tuple[str, ...], now: float
    ) -> None:
        for peer in peers:
            self._open.setdefault(peer, _Upload(round_number, part_values, deal, now, set(deal)))

    def awaits(self, peer: str, round_number: int) -> bool:
        return peer in self._open and self._open[peer].round == round_number

    def statement_received(self, statement: Statement) -> None:
        self._open[statement.share.peer].statement = statement

    def upload_received(self, reducer: str, peer: str, round_number: int) -> None:
        if self.awaits(peer, round_number):
            self._open[peer].lacking.discard(reducer)

    def usable(self, oldest_step: int) -> dict[str, Statement]:
        whole = {peer: statement for peer, async_upload in self._open.items() if (statement := async_upload.whole)}
        return {peer: statement for peer, statement in whole.items() if statement.share.base_step >= oldest_step}

    def too_late(self, oldest_step: int) -> list[str]:
        usable = self.usable(oldest_step)
        return [peer for peer, async_upload in self._open.items() if async_upload.whole and peer not in usable]

    def cancel(self, peers: Collection[str]) -> None:
        self._open = {peer: async_upload for peer, async_upload in self._open.items() if peer not in peers}

    def peer_left(self, peer: str) -> None:
        """Cancel the peer's own upload, and every upload for which it was a reducer."""
        self.cancel([peer, *(owner for owner, async_upload in self._open.items() if peer in async_upload.deal)])

    def cancel_misplaced(self, part_values: int, deal: tuple[str, ...], invited_before: float) -> None:
        """Cancel the uploads that do not match the next round's parts and reducers, or are overdue."""
        self.cancel(
            [
                peer
                for peer, async_upload in self._open.items()
                if (async_upload.part_values, async_upload.deal) != (part_values, deal)
                or (async_upload.invited_at < invited_before and not async_upload.whole)
            ]
        )


@dataclass
class _BufferedUpload:
    plan: Plan
    lacking: set[int]
    parts: list[tuple[Contribution, Payload]] = field(default_factory=list)


class UploadBuffer:
    """The async uploads that a reducer holds until a round takes them."""

    def __init__(self, me: str) -> None:
        self._me = me
        self._uploads: dict[str, _BufferedUpload] = {}

    def opened(self, plan: Plan) -> list[tuple[str, Contribution, Payload]]:
        """Call once a round. Returns the uploaded parts that the round takes, as contributions to it."""
        taken = [
            (peer, held.model_copy(update={"round": plan.round, "async_upload": False}), payload)
            for peer in plan.uploaded
            if peer in self._uploads
            for held, payload in self._uploads[peer].parts
        ]
        self._uploads = {
            peer: upload for peer, upload in self._uploads.items() if (peer, upload.plan.round) in plan.invited
        }
        if newly_invited := [peer for peer, round_number in plan.invited if round_number == plan.round]:
            mine = plan.parts_of(self._me)
            self._uploads |= {peer: _BufferedUpload(plan, set(mine)) for peer in newly_invited}
        return taken

    def wants(self, peer: str, contribution: Contribution) -> bool:
        upload = self._uploads.get(peer)
        return upload is not None and upload.plan.round == contribution.round and contribution.part in upload.lacking

    def invitation(self, peer: str) -> Plan:
        return self._uploads[peer].plan

    def received(self, peer: str, contribution: Contribution, payload: Payload) -> bool:
        """Call with a payload that is wanted and checked. Returns whether this reducer now has all its parts."""
        upload = self._uploads[peer]
        upload.lacking.remove(contribution.part)
        upload.parts.append((contribution, payload))
        return not upload.lacking
