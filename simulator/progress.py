"""The invariants with deadlines: rounds end, a failover is quick and loses nothing, and the run heals."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Head
from simulator.history import Violation
from simulator.peer import Peer
from simulator.scenario import FOUNDER

if TYPE_CHECKING:
    from simulator.world import World

FAILOVER_SECONDS = 10.0
# A leader whose machine goes silent must first be missed, and a lone survivor first doubts its own link.
SILENT_FAILOVER_SECONDS = timing.SILENCE_SECONDS + timing.CUT_OFF_SECONDS + FAILOVER_SECONDS
HEALING_SECONDS = 90.0
_COMMITS_AFTER_HEALING = 2
# The survivors must be able to compute a round's samples in this time, or no protocol could be quick.
_FILLING_SECONDS = 4.0
_POLL_SECONDS = 1.0
_TICK_SLACK_SECONDS = 1.5


@dataclass
class _Failover:
    began: float
    kind: str
    survivors: list[Peer]
    # The last step that any of them applied under the lost leader.
    furthest: Head
    allowed: float = math.inf


class Progress:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._failover: _Failover | None = None
        self._healed: tuple[Peer, int] | None = None
        self._rollbacks_known = 0
        scenario = world.scenario
        reducers = len(scenario.peers) + len(scenario.latecomers)
        time_limit = timing.part_timeout(scenario.partition.update_bytes, reducers, scenario.settings.averaging_timeout)
        self._round_seconds = 2 * time_limit + 1 + _TICK_SLACK_SECONDS

    def check(self, peer: Peer) -> None:
        """After each event."""
        since = peer.leading.progress_at if peer.leading is not None else None
        if since is not None and self._world.clock.now - max(since, self._world.resumed_at) > self._round_seconds:
            raise Violation(f"{peer.name}'s round has stood still for {self._round_seconds:.0f} s")
        if (failover := self._failover) is not None:
            if self._world.clock.now > failover.began + failover.allowed:
                raise Violation(f"no commit within {failover.allowed:.0f} s of losing the leader")
            if peer in failover.survivors and peer.replica.head.step > failover.furthest.step:
                failover.furthest = peer.replica.head

    def sole_leader(self) -> Peer | None:
        """The leader, if there is one, and every live peer is in sync and follows it."""
        peers = self._world.live_peers()
        leaders = [peer for peer in peers if peer.leading is not None]
        if len(leaders) != 1 or (leading := leaders[0].leading) is None:
            return None
        for peer in peers:
            stream, member = peer.membership.stream, leading.leader.member_table.members.get(peer.name)
            if stream is None or stream.other is not leading.streams.get(peer.name) or not (member and member.in_sync):
                return None
        return leaders[0]

    def leader_is_lost(self, leader: Peer, kind: str) -> None:
        """Call just before, if no other fault is acting."""
        world = self._world
        survivors = [peer for peer in world.live_peers() if peer is not leader]
        if self.sole_leader() is not leader or not survivors or leader.leading is None:
            return
        standbys = leader.leading.leader.standby_list.standbys
        if not standbys or any(peer.election.standby_list.standbys != standbys for peer in survivors):
            return
        furthest = max((peer.replica.head for peer in survivors), key=lambda head: head.step)
        self._failover = failover = _Failover(world.clock.now, kind, survivors, furthest)
        rate = sum(peer.spec.batch_size / peer.spec.batch_seconds for peer in survivors if peer.spec.trains)
        if rate * _FILLING_SECONDS >= world.scenario.settings.round_samples:
            failover.allowed = SILENT_FAILOVER_SECONDS if kind == "power_cut" else FAILOVER_SECONDS

    def allow(self, seconds: float) -> None:
        """The lost leader is back without the bytes of its last steps, and waits this long for someone who has them."""
        if self._failover is not None:
            self._failover.allowed += seconds
            self._failover.kind = "restart without its last steps"

    def another_fault(self) -> None:
        self._failover = None

    def signed(self, peer: Peer, entry: Entry) -> None:
        failover, self._failover = self._failover, None
        if failover is not None:
            if not self._world.history.includes(entry.head, failover.furthest):
                raise Violation(f"the failover lost step {failover.furthest.step}, which a survivor had applied")
            peer.note("clean failover")
            if failover.allowed < math.inf:
                self._world.outcome.failover_seconds.append((failover.kind, self._world.clock.now - failover.began))

    def faults_have_ended(self) -> None:
        self._poll(self._world.clock.now + HEALING_SECONDS)

    def _poll(self, deadline: float) -> None:
        world = self._world
        world.rescue()
        peers = world.live_peers()
        self._rollbacks_known = max([self._rollbacks_known, *(p.election.term.rollbacks for p in peers if p.can_lead)])
        leader = self.sole_leader()
        if leader is None or (leader.name != FOUNDER and any(peer.name == FOUNDER for peer in peers)):
            self._healed = None
        elif self._healed is None or self._healed[0] is not leader:
            self._healed = leader, leader.log.head.step
        elif all(peer.replica.head.step >= self._healed[1] + _COMMITS_AFTER_HEALING for peer in peers):
            self._check_the_end(leader)
            return world.clock.stop()
        if world.clock.now > deadline:
            roles = ", ".join(f"{peer.name} {peer.election.role} at step {peer.replica.head.step}" for peer in peers)
            raise Violation(f"the run has not healed {HEALING_SECONDS:.0f} s after the last fault: {roles}")
        world.clock.after(_POLL_SECONDS, world.director, self._poll, deadline)

    def _check_the_end(self, leader: Peer) -> None:
        history, rollbacks = self._world.history, leader.election.term.rollbacks
        for peer in self._world.live_peers():
            if not history.includes(leader.log.head, peer.replica.head):
                raise Violation(f"{peer.name} is not on its leader's history")
        if rollbacks < self._rollbacks_known:
            raise Violation("a history without a rollback has won over one with it")
        if rollbacks == len(history.rollbacks) == 1:
            left, reached, _ = history.rollbacks[0]
            if left != reached and history.includes(leader.log.head, left):
                raise Violation(f"step {left.step} is back, although it was rolled back")
