"""Each peer's totals over a run's commits."""

from collections.abc import Mapping

from hivetrain.protocol.commit import Commit
from hivetrain.protocol.wire import Count, PeerId

# A peer's committed samples, and the position of its next one.
Accounts = dict[PeerId, tuple[Count, Count]]


class Ledger:
    def __init__(self, accounts: Mapping[str, tuple[int, int]]) -> None:
        self.accounts = dict(accounts)
        self.samples = sum(samples for samples, _ in accounts.values())

    def account(self, peer: str) -> tuple[int, int]:
        return self.accounts.get(peer, (0, 0))

    def add(self, commit: Commit) -> None:
        for share in commit.shares:
            samples, position = self.account(share.peer)
            self.accounts[share.peer] = samples + share.samples, max([position, *(stop for _, stop in share.positions)])
        self.samples += commit.samples

    def remove(self, commit: Commit) -> None:
        """Positions stay, so that a run that goes back does not meet the same batches again."""
        for share in commit.shares:
            samples, position = self.account(share.peer)
            taken = min(samples, share.samples)
            self.accounts[share.peer] = samples - taken, position
            self.samples -= taken
