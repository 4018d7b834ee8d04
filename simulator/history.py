"""The invariants that hold at every moment, checked against all that any peer has sealed, signed or applied."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hivetrain.protocol.commit import Commit, Entry, Head, Share, Update
from hivetrain.protocol.messages import Welcome
from hivetrain.protocol.wire import digest
from simulator.payloads import ingredients_of
from simulator.replica import FIRST_WEIGHTS, GENESIS
from simulator.scenario import Scenario

if TYPE_CHECKING:
    from simulator.peer import Peer


class Violation(AssertionError):
    """An invariant does not hold."""


@dataclass
class _Step:
    number: int
    parent: "_Step | None"
    samples: int
    # Each (peer, position) that the history up to here has committed.
    positions: frozenset[tuple[str, int]]
    # Known once a peer has applied it.
    weights: bytes | None = None
    works: frozenset[int] = frozenset()

    def lineage(self) -> Iterator["_Step"]:
        step: _Step | None = self
        while step is not None:
            yield step
            step = step.parent


class History:
    def __init__(self, scenario: Scenario) -> None:
        # For each rollback: the head that it left, the head that it went to, and the count that it made.
        self.rollbacks: list[tuple[Head, Head, int]] = []
        self._scenario = scenario
        self._steps = {GENESIS.hash: _Step(0, None, 0, frozenset(), FIRST_WEIGHTS)}
        self._works: list[tuple[Share, list[Head]]] = []

    def includes(self, head: Head, earlier: Head) -> bool:
        wanted = self._steps[earlier.hash]
        return any(step is wanted for step in self._steps[head.hash].lineage())

    def samples_at(self, head: Head) -> int:
        return self._steps[head.hash].samples

    def sealed(self, share: Share, computed_on: list[Head]) -> int:
        self._works.append((share, computed_on))
        return len(self._works) - 1

    def rolled_back(self, left: Head, reached: Head, count: int) -> None:
        self.rollbacks.append((left, reached, count))

    def signed(self, peer: "Peer", entry: Entry) -> None:
        commit, parent = entry.commit, self._steps[entry.commit.parent]
        if not self._scenario.may_lead(peer.name):
            raise Violation(f"{peer.name} signed step {commit.step}, and may not lead")
        if not peer.replica.in_sync or not self.includes(peer.log.head, peer.replica.head):
            raise Violation(f"{peer.name} signed step {commit.step} without the run's weights")
        if peer.log.ledger.samples != parent.samples:
            raise Violation(f"{peer.name} counts {peer.log.ledger.samples} samples in a history of {parent.samples}")
        taken = [(s.peer, position) for s in commit.shares for span in s.positions for position in range(*span)]
        positions = parent.positions.union(taken)
        if len(positions) < len(parent.positions) + len(taken):
            raise Violation(f"step {commit.step} commits a sample twice")
        self._steps[entry.head.hash] = _Step(commit.step, parent, parent.samples + commit.samples, positions)

    def applied(self, peer: "Peer", before: Head, update: Update) -> None:
        commit, step = update.entry.commit, self._steps[peer.replica.head.hash]
        if (commit.parent, commit.step) != (before.hash, before.step + 1):
            raise Violation(f"{peer.name} applied step {commit.step} out of order, after step {before.step}")
        if [digest(payload) for payload in update.payloads] != [part.hash for part in commit.parts]:
            raise Violation(f"{peer.name} applied other bytes than step {commit.step} commits")
        if step.weights is None:
            step.weights = peer.replica.weights
            self._check_means(commit, update, before)

    def _check_means(self, commit: Commit, update: Update, parent: Head) -> None:
        works: dict[str, int] = {}
        for part, (record, payload) in enumerate(zip(commit.parts, update.payloads, strict=True)):
            found = ingredients_of(payload)
            shares = [self._works[ingredient.work][0] for ingredient in found]
            listed = [peer for index, peer in enumerate(commit.contributors) if index not in record.absent]
            exact = [
                (works.setdefault(share.peer, ingredient.work), commit.part_values, part, share.weight)
                for share, ingredient in zip(shares, found, strict=True)
            ]
            if [share.peer for share in shares] != listed or found != exact or not found:
                raise Violation(f"part {part} of step {commit.step} is not the mean of {listed}")
        if any(share.peer not in works or share != self._works[works[share.peer]][0] for share in commit.shares):
            raise Violation(f"step {commit.step} credits work that is in none of its parts")
        for peer, work in works.items():
            for base in self._works[work][1]:
                if not self.includes(parent, base):
                    raise Violation(f"step {commit.step} takes work that {peer} did on another history")
                if parent.step - base.step > self._scenario.settings.staleness_limit:
                    raise Violation(f"step {commit.step} takes stale work, which {peer} began at step {base.step}")
        before = self._steps[parent.hash].works
        if not before.isdisjoint(works.values()):
            raise Violation(f"step {commit.step} commits a gradient twice")
        self._steps[update.entry.head.hash].works = before.union(works.values())

    def check(self, peer: "Peer") -> None:
        """After each event."""
        replica = peer.replica
        if replica.in_sync and replica.weights != self._steps[replica.head.hash].weights:
            raise Violation(f"{peer.name}'s weights at step {replica.head.step} are not the others'")

    def gives_up(self, peer: "Peer", leader: str, welcome: Welcome) -> None:
        """The peer is about to replace its state. One that could lead must not trade a history for a lighter one."""
        if not peer.replica.in_sync or self.includes(welcome.head, peer.replica.head):
            return
        peer.note("fork dropped")
        own = peer.election.term.rollbacks, self.samples_at(peer.replica.head)
        offered = welcome.term.rollbacks, max(self.samples_at(welcome.head), _samples_of(peer, leader))
        if peer.can_lead and own > offered:
            raise Violation(f"{peer.name} left its history for {leader}'s lighter one: {own} against {offered}")


def _samples_of(peer: "Peer", other: str) -> int:
    return int(peer.world.network.hosts[other].log.ledger.samples)
