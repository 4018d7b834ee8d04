"""What must hold at every step, checked against all that any peer has computed, signed or applied."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hivetrain.protocol.commit import Commit, Head, Update
from hivetrain.protocol.ranges import Ranges
from hivetrain.protocol.wire import digest
from hivetrain.swarm import Manager
from simulator.toy import ToyReplica, direction, mean_multiple

# The largest error of int8, twice over, as a share of the largest value.
_CODEC_ERROR = 0.02


class Violation(AssertionError):
    """An invariant does not hold."""


@dataclass
class _Step:
    head: Head
    parent: "_Step | None"
    # Each sample that the history up to here has committed, as its owner and its index.
    samples: frozenset[tuple[str, int]] = frozenset()
    # A hash of the shared weights, once a peer has applied this step.
    weights: bytes | None = None

    def lineage(self) -> Iterator["_Step"]:
        step: _Step | None = self
        while step is not None:
            yield step
            step = step.parent


class Safety:
    def __init__(self) -> None:
        self._steps: dict[bytes, _Step] = {}
        # For each peer and sample, the states that it has been computed on.
        self._computed_on: dict[tuple[str, int], list[Head]] = {}
        # Each leader that has made a step under an order to pause, with the serial of that order.
        self._stepped_while_paused: set[tuple[str, int]] = set()

    def includes(self, head: Head, earlier: Head) -> bool:
        return earlier.step == 0 or (head.step > 0 and any(s.head == earlier for s in self._steps[head.hash].lineage()))

    def computed(self, peer: str, samples: Ranges, head: Head) -> None:
        for index in samples:
            self._computed_on.setdefault((peer, index), []).append(head)

    def signed(self, manager: Manager | None, commit: Commit, head: Head) -> None:
        """`manager` is the signer's. It is None in the moment before a restarted leader's program gets it."""
        parent = self._steps.get(commit.parent) or _Step(Head(step=0, hash=commit.parent), None)
        if commit.total_samples != len(parent.samples) + commit.samples:
            raise Violation(f"step {commit.step} miscounts the {len(parent.samples)} samples before it")
        taken = [("" if share.dealt else share.peer, index) for share in commit.shares for index in share.indices()]
        self._steps[head.hash] = step = _Step(head, parent, parent.samples.union(taken))
        if len(step.samples) < len(parent.samples) + len(taken):
            raise Violation(f"step {commit.step} commits a sample twice")
        if manager is None:
            return
        if not manager.run.may_lead(manager.peer.peer_id):
            raise Violation(f"step {commit.step} is signed by a peer that may not lead")
        if not manager.in_sync or not self.includes(parent.head, manager.replica.head):
            raise Violation(f"step {commit.step} is signed without the run's weights")
        self._check_freshness(manager, commit, parent.head)
        self._check_pause(manager, commit)
        self._check_epochs(manager, commit, step)

    def _check_freshness(self, manager: Manager, commit: Commit, parent: Head) -> None:
        oldest = parent.step - manager.settings.staleness_limit
        for share in commit.shares:
            for index in share.indices():
                heads = self._computed_on.get((share.peer, index), ())
                if not any(head.step >= oldest and self.includes(parent, head) for head in heads):
                    raise Violation(f"step {commit.step} takes work that is too old, or of another history")

    def _check_pause(self, manager: Manager, commit: Commit) -> None:
        """The round that was open when the order came may still commit, and so may a flush."""
        order = manager.run.order
        if order is None or not order.paused or commit.flush:
            return
        # Each pause counts apart, since a round may open in a short break between two of them.
        pause = (manager.peer.peer_id, order.serial)
        if pause in self._stepped_while_paused:
            raise Violation(f"step {commit.step} is made although the run is paused")
        self._stepped_while_paused.add(pause)

    def _check_epochs(self, manager: Manager, commit: Commit, step: _Step) -> None:
        """A rollback skips samples, and the next epoch makes up for them."""
        wanted = manager.settings.max_samples
        if wanted is None or not manager.run.is_last(commit.step):
            return
        is_whole = commit.term.rollbacks or {index for _, index in step.samples} == set(range(wanted))
        if len(step.samples) != wanted or not is_whole:
            raise Violation(f"the run ends with {len(step.samples)} samples, and not with each of its {wanted} once")

    def applied(self, name: str, replica: ToyReplica, update: Update, manager: Manager) -> None:
        """`manager` may be any peer's, since only the run's settings are taken from it."""
        commit, step = update.entry.commit, self._steps[replica.head.hash]
        if [digest(payload) for payload in update.payloads] != [part.hash for part in commit.parts]:
            raise Violation(f"{name} applied other bytes than step {commit.step} commits")
        if step.weights is None:
            step.weights = replica.shared_hash()
            if not manager.settings.steps_locally:
                _check_means(update, manager, direction(len(replica.weights)))
        elif step.weights != replica.shared_hash():
            raise Violation(f"{name}'s weights at step {commit.step} are not the others'")


def _check_means(update: Update, manager: Manager, unit: torch.Tensor) -> None:
    commit = update.entry.commit
    shares = {share.peer: share for share in commit.shares}
    parts = manager.format.partition.parts_of(commit)
    for number, (part, record, payload) in enumerate(zip(parts, commit.parts, update.payloads, strict=True)):
        listed = [peer for index, peer in enumerate(commit.contributors) if index not in record.absent]
        # A peer that vanished before it signed has no share, so what it sent is not known.
        if shares.keys() >= set(listed):
            present = [shares[peer] for peer in listed]
            total = sum(s.samples * mean_multiple("" if s.dealt else s.peer, s.indices()) for s in present)
            wanted = unit[part.start : part.stop] * total / sum(share.samples for share in present)
            manager.format.codec.decode(payload, found := torch.empty_like(wanted))
            if (found - wanted).abs().max() > _CODEC_ERROR * wanted.abs().max():
                raise Violation(f"part {number} of step {commit.step} is not the mean of the work that it lists")
