"""Gathers the steps that a peer must have before it leads, after `swarm/election/takeover.py`."""

from typing import TYPE_CHECKING

from hivetrain.protocol.commit import Entry, best_branch
from simulator.procedures import Procedure, Request

if TYPE_CHECKING:
    from simulator.peer import Peer


_MEMBER_WAIT_SECONDS = 30.0


def take_over(peer: "Peer") -> Procedure:
    log, replica = peer.log, peer.replica
    deadline = peer.clock.now
    if log.head.step > replica.head.step:
        deadline += _MEMBER_WAIT_SECONDS
        peer.world.progress.allow(_MEMBER_WAIT_SECONDS)
    yield from _gather(peer)
    while log.head.step > replica.head.step and peer.clock.now < deadline:
        yield 1.0
        yield from _gather(peer)
    log.cut(replica.head.step)
    peer.lead(max(peer.election.term.rollbacks, log.rollbacks_at(log.head.step)))


def _gather(peer: "Peer") -> Procedure:
    log, replica, election = peer.log, peer.replica, peer.election
    head = log.head
    branches = yield Request(
        _ahead_of(peer, head.step), lambda other: other.log.entries_after(head.step) if head in other.log else []
    )
    for entry in best_branch(filter(None, branches), election.term.rollbacks):
        peer.note("adopted commit", entry.commit.step)
        log.append(entry)
    yield from _replay(peer)
    for donor in _ahead_of(peer, replica.head.step):
        if replica.head.step < log.head.step:
            (snapshot,) = yield Request([donor], lambda other: other.replica.snapshot(replica.head.step + 1))
            if snapshot is not None and snapshot[0] in log:
                peer.trainer.discard()
                replica.load(*snapshot)
                peer.rounds.restart(replica.head)
                yield from _replay(peer)


def _ahead_of(peer: "Peer", step: int) -> list[str]:
    return [contact.peer for contact in peer.election.survivors_past(step)]


def _replay(peer: "Peer") -> Procedure:
    for entry in peer.log.entries_after(peer.replica.head.step):
        yield from _fetch(peer, entry)
        if peer.replica.head.step < entry.commit.step:
            return


def _fetch(peer: "Peer", entry: Entry) -> Procedure:
    for source in _ahead_of(peer, entry.commit.step - 1):
        (update,) = yield Request([source], lambda other: other.replica.update_of(entry))
        if update is not None:
            peer.apply(update)
            peer.rounds.restart(entry.head)
            return
