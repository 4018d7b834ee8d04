"""Each peer's score and credit, and its share of whatever rewards there are."""

from collections.abc import Mapping
from typing import NamedTuple

from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.credit import RecentCredit
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.verdicts import TrackRecord


class PeerScore(NamedTuple):
    peer: str
    name: str | None
    # None until a validator has reported on the peer.
    score: float | None
    samples: int
    verified: int
    passed: int
    failed: int
    missed: int
    banned: bool
    weight: float
    reason: str


def standings(accounts: Mapping[str, Account], access_list: AccessList, weigh_by: str) -> list[PeerScore]:
    """Return each peer's score, best first. The weights sum to 1, unless nobody has earned any."""
    banned = access_list.banned_peers()
    rows = [_standing(peer, accounts.get(peer, Account()), access_list, weigh_by) for peer in accounts.keys() | banned]
    total = sum(row.weight for row in rows) or 1.0
    rows.sort(key=lambda row: (-row.weight, -(row.score or 0), -row.samples, row.peer))
    return [row._replace(weight=row.weight / total) for row in rows]


def subnet_standings(accounts: Mapping[str, Account], access_list: AccessList, credit: RecentCredit) -> list[PeerScore]:
    """The same, with the weights that go onto the chain."""
    weights = credit.weights(access_list)
    rows = (row._replace(weight=weights.get(row.peer, 0.0)) for row in standings(accounts, access_list, "verified"))
    return sorted(rows, key=lambda row: -row.weight)


def _standing(peer: str, account: Account, access_list: AccessList, weigh_by: str) -> PeerScore:
    record, why_banned = account.record or TrackRecord(), access_list.why_barred(peer)
    merits = {
        "verified": record.verified * record.trust,
        "score": record.score * bool(record.passed),
        "samples": account.samples,
    }
    return PeerScore(
        peer=peer,
        # Prefer the invitation's name, which the founder has signed, since rewards may go by the name.
        name=access_list.name_of(peer) or account.name or None,
        score=None if account.record is None else record.score,
        samples=account.samples,
        verified=record.verified,
        passed=record.passed,
        failed=record.failed,
        missed=record.missed,
        banned=why_banned is not None,
        weight=0.0 if why_banned is not None else merits[weigh_by],
        reason=why_banned or record.reason,
    )
