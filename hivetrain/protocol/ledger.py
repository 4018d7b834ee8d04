"""Each peer's totals over a run's commits."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hivetrain.protocol.commit import Commit
from hivetrain.protocol.verdicts import Rating, Report, TrackRecord
from hivetrain.protocol.wire import Count, Name, PeerId


class Account(NamedTuple):
    samples: Count = 0
    # The index of its next sample, if its loop draws its own.
    position: Count = 0
    # None until a validator has spoken of it.
    record: TrackRecord | None = None
    # What it calls itself.
    name: Name = ""


Accounts = dict[PeerId, Account]


class Ledger:
    def __init__(self, accounts: Mapping[str, tuple[Any, ...]]) -> None:
        self.accounts = {peer: Account(*account) for peer, account in accounts.items()}
        self.samples = sum(account.samples for account in self.accounts.values())

    def account(self, peer: str) -> Account:
        return self.accounts.get(peer, Account())

    def ratings(self, reports: Iterable[Report]) -> tuple[Rating, ...]:
        """For the next commit, if it is to carry these reports."""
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
        """The newest first. Names stay. So do positions, or a run that goes back would meet the same batches."""
        for share in commit.shares:
            account = self.account(share.peer)
            taken = min(account.samples, share.samples)
            self.accounts[share.peer] = account._replace(samples=account.samples - taken)
            self.samples -= taken
        for rating in commit.ratings:
            self.accounts[rating.peer] = self.account(rating.peer)._replace(record=rating.before)
