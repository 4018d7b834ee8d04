"""Each peer's totals over a run's commits."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hivetrain.protocol.commit import Commit
from hivetrain.protocol.verdicts import Rating, Report, TrackRecord
from hivetrain.protocol.wire import Count, Name, PeerId


class Account(NamedTuple):
    samples: Count = 0
    # The index of the peer's next sample, if its loop draws its own samples.
    position: Count = 0
    # None until a validator has reported on the peer.
    record: TrackRecord | None = None
    # The display name that the peer has chosen.
    name: Name = ""


Accounts = dict[PeerId, Account]


class Ledger:
    def __init__(self, accounts: Mapping[str, tuple[Any, ...]]) -> None:
        self.accounts = {peer: Account(*account) for peer, account in accounts.items()}
        self.samples = sum(account.samples for account in self.accounts.values())

    def account(self, peer: str) -> Account:
        return self.accounts.get(peer, Account())

    def ratings(self, reports: Iterable[Report]) -> tuple[Rating, ...]:
        """Compute the changes to track records that the next commit must list if it carries these reports."""
        records: dict[str, TrackRecord] = {}
        for report in reports:
            for verdict in report.verdicts:
                account = self.account(verdict.peer)
                record = records.get(verdict.peer) or account.record or TrackRecord()
                total = min(verdict.total_samples, account.samples)
                if (new := record.after(verdict.model_copy(update={"total_samples": total}), report.step)) != record:
                    records[verdict.peer] = new
        return tuple(Rating(peer=peer, before=self.account(peer).record, after=new) for peer, new in records.items())

    def add(self, commit: Commit) -> None:
        for share in commit.shares:
            samples, position, record, name = self.account(share.peer)
            if not share.dealt:
                position = max([position, *(stop for _, stop in share.positions)])
            self.accounts[share.peer] = Account(
                samples + share.samples, position, record, commit.names.get(share.peer, name)
            )
        for rating in commit.ratings:
            self.accounts[rating.peer] = self.account(rating.peer)._replace(record=rating.after)
        self.samples += commit.samples

    def remove(self, commit: Commit) -> None:
        """Undo the newest commit. Names and sample positions stay, so that the run meets new batches after a
        rollback.
        """
        for share in commit.shares:
            account = self.account(share.peer)
            taken = min(account.samples, share.samples)
            self.accounts[share.peer] = account._replace(samples=account.samples - taken)
            self.samples -= taken
        for rating in commit.ratings:
            self.accounts[rating.peer] = self.account(rating.peer)._replace(record=rating.before)
