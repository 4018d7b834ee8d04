"""A peer's copy of the run: its log of commits, and a hash that stands for its weights."""

from collections import deque
from dataclasses import dataclass

from hivetrain.protocol.commit import Entry, Head, Term, Update
from hivetrain.protocol.ledger import Accounts, Ledger
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.wire import digest

GENESIS = Head(step=0, hash=digest(b"genesis"))
FIRST_WEIGHTS = digest(b"the founder's weights")


class Log:
    def __init__(self, base: Head, accounts: Accounts) -> None:
        self.head = base
        self.ledger = Ledger(accounts)
        self._heads = [base]
        self._entries: list[Entry] = []

    @property
    def first_step(self) -> int:
        return self._heads[0].step

    def __contains__(self, head: Head) -> bool:
        return self.first_step <= head.step <= self.head.step and self.head_at(head.step).hash == head.hash

    def head_at(self, step: int) -> Head:
        return self._heads[step - self.first_step]

    def entries_after(self, step: int) -> list[Entry]:
        return self._entries[step - self.first_step :]

    def rollbacks_at(self, step: int) -> int:
        return self.entries_after(step - 1)[0].commit.term.rollbacks if step > self.first_step else 0

    def accounts_at(self, step: int) -> Accounts:
        ledger = Ledger(self.ledger.accounts)
        for entry in self.entries_after(step):
            ledger.remove(entry.commit)
        return ledger.accounts

    def append(self, entry: Entry) -> None:
        entry.require_child_of(self.head)
        self.head = entry.head
        self._heads.append(self.head)
        self._entries.append(entry)
        self.ledger.add(entry.commit)

    def cut(self, step: int) -> None:
        while self.head.step > step:
            self.ledger.remove(self._entries.pop().commit)
            self._heads.pop()
            self.head = self._heads[-1]

    def copy(self) -> "Log":
        log = Log(self.head, self.ledger.accounts)
        log._heads, log._entries = list(self._heads), list(self._entries)
        return log


class Replica:
    """Takes each update as soon as it is whole. A micro-batch in flight remembers the head that it started from."""

    def __init__(self, weights: bytes, history: int) -> None:
        self.in_sync = False
        self.head = GENESIS
        self.weights = weights
        # The states that it could go back to, the present one last.
        self.checkpoints = [(self.head, weights)]
        self._updates: deque[Update] = deque(maxlen=history)

    def load(self, head: Head, weights: bytes) -> None:
        self.head, self.weights, self.checkpoints = head, weights, [(head, weights)]
        self._updates.clear()

    def go_back(self, steps: int) -> None:
        checkpoints = self.checkpoints[: max(1, len(self.checkpoints) - steps)]
        self.load(*checkpoints[-1])
        self.checkpoints = checkpoints

    def apply(self, update: Update) -> None:
        self.head, self.weights = update.entry.head, digest(b"".join((self.weights, *update.payloads)))
        self.checkpoints.append((self.head, self.weights))
        self._updates.append(update)

    def find(self, step: int) -> Update | None:
        return next((update for update in self._updates if update.entry.commit.step == step), None)

    def update_of(self, entry: Entry) -> Update | None:
        update = self.find(entry.commit.step)
        return update if update is not None and update.entry is entry else None

    def snapshot(self, min_step: int) -> tuple[Head, bytes] | None:
        return (self.head, self.weights) if self.in_sync and self.head.step >= min_step else None


@dataclass(frozen=True)
class Disk:
    """What a coordinator finds when it starts again."""

    log: Log
    checkpoints: list[tuple[Head, bytes]]
    term: Term
    contacts: list[Contact]
