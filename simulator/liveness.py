"""What must happen in time: rounds end, a failover is quick and loses nothing, and the run heals."""

import math
from dataclasses import dataclass

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Head
from simulator.process import Process
from simulator.safety import Safety, Violation
from simulator.scenario import FOUNDER

FAILOVER_SECONDS = 15.0
# A leader whose machine goes silent must first be missed, and a lone survivor first doubts its own link.
SILENT_FAILOVER_SECONDS = timing.SILENCE_SECONDS + timing.CUT_OFF_SECONDS + FAILOVER_SECONDS
HEALING_SECONDS = 120.0
_ROUND_SECONDS = 30.0
_COMMITS_AFTER_HEALING = 2
# The survivors must be able to compute a round's samples in this time, or no protocol could be quick.
_FILLING_SECONDS = 4.0
# Rivals compare their samples a moment before one of them steps down, and each may commit meanwhile.
_ROUNDS_OF_SLACK = 3


@dataclass
class _Failover:
    began: float
    kind: str
    # The last step that a survivor had applied.
    furthest: Head
    allowed: float


def sole_leader(live: list[Process]) -> Process | None:
    """Return the leader if there is one, and every other live peer is in sync and follows it."""
    leaders = [process for process in live if process.leads]
    if len(leaders) != 1 or (leader := leaders[0].manager) is None:
        return None
    others = [process for process in live if process is not leaders[0]]
    if all(each.manager and each.manager.link.is_following and each.peer_id in leader.members for each in others):
        return leaders[0]
    return None


class Liveness:
    def __init__(self, safety: Safety) -> None:
        # For each leader that was lost with no other fault acting: how, and the time to the next commit.
        self.failover_seconds: list[tuple[str, float]] = []
        self._safety = safety
        self._failover: _Failover | None = None
        self._healed: tuple[Process, int] | None = None
        self._most_rollbacks = 0
        # For each leader: its open round with that round's revision, and since when that has been so.
        self._rounds: dict[Process, tuple[object, float]] = {}
        # For each peer that has led: its head, and the rollbacks and samples by which a rival compares itself.
        self._led: dict[Process, tuple[Head, int, int]] = {}

    def poll(self, live: list[Process], now: float) -> None:
        if self._failover is not None and now > self._failover.began + self._failover.allowed:
            raise Violation(f"no commit within {self._failover.allowed:.0f} s of losing the leader")
        for process in live:
            if (manager := process.manager) is None:
                continue
            if self._failover is not None and manager.in_sync and manager.replica.step > self._failover.furthest.step:
                # The lost leader's last commit was still on its way.
                self._failover.furthest = manager.replica.head
            plan = manager.allreduce.member.plan if process.leads and process.is_running else None
            state, since = self._rounds.get(process, (None, now))
            if plan is None or state != (plan.round, plan.revision):
                self._rounds[process] = plan and (plan.round, plan.revision), now
            elif now - since > _ROUND_SECONDS:
                raise Violation(f"{process.name}'s round has stood still for {_ROUND_SECONDS:.0f} s")
            if process.leads:
                self._led[process] = manager.log.head, manager.run.election.term.rollbacks, manager.log.ledger.samples
            elif manager.link.is_following and process in self._led:
                self._check_the_winner(process, [each for each in live if each.peer_id == manager.run.leader.peer])

    def _check_the_winner(self, loser: Process, winners: list[Process]) -> None:
        head, rollbacks, samples = self._led.pop(loser)
        for winner in filter(None, (each.manager for each in winners if each.leads)):
            slack = _ROUNDS_OF_SLACK * winner.settings.round_samples
            is_lighter = (winner.run.election.term.rollbacks, winner.log.ledger.samples + slack) < (rollbacks, samples)
            if is_lighter and not self._safety.includes(winner.log.head, head):
                raise Violation(f"{loser.name} left its history for a lighter one")

    def leader_is_lost(self, victim: Process, live: list[Process], kind: str, now: float) -> None:
        """Call it just before a peer is killed, if no other fault is acting."""
        survivors = [(each.spec, each.manager) for each in live if each is not victim and each.manager]
        if sole_leader(live) is not victim or victim.manager is None or victim.manager.run.is_paused:
            return
        standbys = victim.manager.run.election.standby_list.standbys
        if not standbys or any(manager.run.election.standby_list.standbys != standbys for _, manager in survivors):
            return
        furthest = max((manager.replica.head for _, manager in survivors), key=lambda head: head.step)
        rate = sum(spec.batch_size / spec.batch_seconds for spec, _ in survivors if spec.trains)
        is_quick = rate * _FILLING_SECONDS >= victim.manager.settings.round_samples
        has_an_end = victim.manager.settings.max_steps or victim.manager.settings.max_samples
        allowed = SILENT_FAILOVER_SECONDS if kind == "power_cut" else FAILOVER_SECONDS
        self._failover = _Failover(now, kind, furthest, allowed if is_quick and not has_an_end else math.inf)

    def forget_failover(self) -> None:
        """Another fault or a restart has come between, so the next commit proves nothing."""
        self._failover = None

    def committed(self, head: Head, now: float) -> None:
        failover, self._failover = self._failover, None
        if failover is not None:
            if not self._safety.includes(head, failover.furthest):
                raise Violation(f"the failover lost step {failover.furthest.step}, which a survivor had applied")
            if failover.allowed < math.inf:
                self.failover_seconds.append((failover.kind, now - failover.began))

    def has_healed(self, live: list[Process]) -> bool:
        """Call it now and then once the faults are over. The founder must lead if it is there."""
        managers = [each.manager for each in live if each.manager]
        able = [manager.run.election.term.rollbacks for manager in managers if manager.member.can_lead]
        self._most_rollbacks = max([self._most_rollbacks, *able])
        leader = sole_leader(live)
        if not (leader and leader.manager) or (leader.name != FOUNDER and any(each.name == FOUNDER for each in live)):
            self._healed = None
            return False
        if self._healed is None or self._healed[0] is not leader:
            self._healed = leader, leader.manager.log.head.step
        if any(manager.replica.step < self._healed[1] + _COMMITS_AFTER_HEALING for manager in managers):
            return False
        if not all(self._safety.includes(leader.manager.log.head, manager.replica.head) for manager in managers):
            raise Violation("a peer is not on its leader's history")
        if leader.manager.run.election.term.rollbacks < self._most_rollbacks:
            raise Violation("a history without a rollback has won over one with it")
        return True
