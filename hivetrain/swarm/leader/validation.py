"""The leader's side of validation: it doubts odd results, takes reports into commits, and tells and bans peers."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator

from hivetrain.errors import ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Commit, Head
from hivetrain.protocol.leader.actions import Tell
from hivetrain.protocol.leader.trust_policy import NormWatch, capped_peers
from hivetrain.protocol.messages import Notice, Plan, Reduced
from hivetrain.protocol.signing import PublicKey, Signed
from hivetrain.protocol.verdicts import Rating, Report
from hivetrain.protocol.wire import Payload, printable
from hivetrain.swarm.history import History
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState

logger = logging.getLogger(__name__)

_REPORTS_WAITING = 16
# A peer that is clipped or capped at every step is told only this often.
_STEPS_BETWEEN_NOTICES = 100
_CLIPPED = (
    "reducers scaled this peer's work down, since it was far from the others'; "
    "if this goes on, check its data, its loss's scale and its hardware"
)
_CAPPED = "this peer's work counts for less than its samples; ask the organiser to raise max_peer_weight"


class Validation:
    """The leader's validation state for one term. Runs on the event loop."""

    def __init__(self, peer: Peer, run: RunState, history: History) -> None:
        self._node, self._access, self._run = peer.node, peer.access, run
        self._log, self._format = history.log, history.format
        self._reports: deque[tuple[Signed, Report]] = deque(maxlen=_REPORTS_WAITING)
        self._norms: dict[tuple[bool, int], NormWatch] = defaultdict(NormWatch)
        # For each peer and kind of notice: the first step at which that notice may be repeated.
        self._reported: dict[tuple[str, str], int] = {}

    def doubts(self, plan: Plan, reducer: str, reduced: Reduced, payload: Payload, count: int) -> bool:
        """Whether a reduced part looks too suspicious to take. A forged one would be applied before a validator saw
        it.
        """
        settings = self._run.settings
        if not settings.is_validated or not payload.nbytes:
            return False
        norm = self._format.codec.norm(payload, count)
        expected = len(plan.contributors) - len(plan.dropped)
        is_thin = 2 * (len(plan.contributors) - len(set(reduced.absent))) <= expected and expected > 2
        watch = self._norms[plan.dense, plan.parent.step % settings.fragments if settings.streams else 0]
        seen = plan.round, plan.part_values, reduced.part, norm
        if reducer != self._node.peer_id and (is_thin or watch.is_unusual(*seen)):
            return True
        watch.note(*seen)
        return False

    def receive(self, key: PublicKey, signed: Signed) -> None:
        if not self._run.manifest.may_validate(key.peer_id) or signed.key != key.der:
            raise ProtocolError("it sent a report, and is not one of the run's validators")
        report = key.open(Report, signed)
        if Head(step=report.step, hash=report.commit_hash) in self._log:
            self._reports.append((signed, report))

    def take_reports(self) -> tuple[tuple[Signed, ...], tuple[Rating, ...]]:
        """Return the waiting reports and the ratings that follow from them, for the next commit."""
        waiting = sorted(self._reports, key=lambda each: each[1].step)
        self._reports.clear()
        ratings = self._log.ledger.ratings(report for _, report in waiting)
        return tuple(signed for signed, _ in waiting), ratings

    def follow_up(self, commit: Commit) -> Iterator[Tell]:
        for rating in commit.ratings:
            has_failed = rating.after.failed > (rating.before.failed if rating.before else 0)
            if has_failed and self._access.access_list.why_barred(rating.peer) is None:
                yield from self._reject(rating)
        self._reported = {key: step for key, step in self._reported.items() if step > commit.step}
        update_parts = len(self._format.partition.parts_of(commit))
        for peer, parts in commit.clipped_parts.items():
            if self._is_news(peer, "clipped in a part", commit.step):
                logger.warning("Step %d: reducers clipped the work of %s in %d parts", commit.step, peer, parts)
            # One reducer's word is not enough to blame a peer.
            if 2 * parts > update_parts and self._is_news(peer, "clipped in most parts", commit.step):
                yield Tell(peer, Notice(text=_CLIPPED))
        for peer in capped_peers(commit, self._run.settings):
            if self._is_news(peer, "capped", commit.step):
                logger.warning("Step %d: max_peer_weight lowered the weight of %s", commit.step, peer)
                yield Tell(peer, Notice(text=_CAPPED))

    def _is_news(self, peer: str, subject: str, step: int) -> bool:
        is_news = (peer, subject) not in self._reported
        self._reported.setdefault((peer, subject), step + _STEPS_BETWEEN_NOTICES)
        return is_news

    def _reject(self, rating: Rating) -> Iterator[Tell]:
        access, peer, record = self._access, rating.peer, rating.after
        logger.warning("Rejected the work of %s at %s; its score is %.2f", peer, printable(record.reason), record.score)
        weight = f", and its work has {record.trust:.0%} of its weight" if record.trust < 1 else ""
        text = f"a validator rejected this peer's work at {record.reason}. Its score is {record.score:.2f}{weight}"
        yield Tell(peer, Notice(text=text))
        if record.is_bad and peer != self._run.manifest.founder:
            reason = f"its work was rejected {record.failed} time{'s' * (record.failed > 1)}, lastly at {record.reason}"
            access.update_access_list(AccessEntries(rulings=(access.access_list.ruling(peer, True, reason),)))
