"""Inflicts a scenario's faults, one after another. Each may still be acting when the next begins."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from simulator.network import KEEPALIVE_SECONDS
from simulator.peer import Peer
from simulator.scenario import Fault

if TYPE_CHECKING:
    from simulator.world import World

_WARM_UP_SECONDS = 2.5
_TRIGGER_WAIT_SECONDS = 4.0
# After a fault, the streams that it harmed and the waits that it began may last this long.
_AFTERMATH_SECONDS = 20.0


class Faults:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._chance = world.chance
        self._waiting = list(world.scenario.faults)
        self._armed: Fault | None = None
        self._acting = 0
        self._quiet_from = 0.0

    def start(self) -> None:
        self._after(_WARM_UP_SECONDS * self._chance.uniform(0.2, 1.5), self._next)

    def happened(self, event: str) -> None:
        if self._armed is not None and self._armed.trigger == event:
            fault, self._armed = self._armed, None
            round_trips = self._chance.choice((0.5, 1.5, 5.0)) * self._chance.random()
            self._after(round_trips * self._world.network.latency, partial(self._inflict, fault))

    def _after(self, seconds: float, callback: Callable[[], None]) -> None:
        self._world.clock.after(seconds, self._world.director, callback)

    def _next(self) -> None:
        if self._waiting:
            self._after(self._waiting[0].gap, self._arm)
        elif not self._acting:
            self._world.progress.faults_have_ended()

    def _arm(self) -> None:
        self._armed = fault = self._waiting[0]

        def stop_waiting() -> None:
            if self._armed is fault:
                self._armed = None
                self._inflict(fault)

        self._after(_TRIGGER_WAIT_SECONDS if fault.trigger else 0.0, stop_waiting)

    def _inflict(self, fault: Fault) -> None:
        world = self._world
        running = [peer for peer in world.live_peers() if peer.backlog is None and not peer.closing]
        leaders = [peer for peer in running if peer.election.role in ("leading", "claiming")]
        if running:
            victim = self._chance.choice(leaders if leaders and fault.hits_leader else running)
            world.note(victim, f"fault: {fault.kind}", f"{fault.seconds:.1f} s")
            world.progress.another_fault()
            if fault.kind in ("kill", "power_cut") and not self._acting and world.clock.now >= self._quiet_from:
                world.progress.leader_is_lost(victim, fault.kind)
            self._quiet_from = world.clock.now + _AFTERMATH_SECONDS
            getattr(self, f"_{fault.kind}")(victim, fault)
        del self._waiting[0]
        self._next()

    def _until(self, seconds: float, undo: Callable[[], None]) -> None:
        def end() -> None:
            undo()
            self._acting -= 1
            self._quiet_from = self._world.clock.now + _AFTERMATH_SECONDS
            if not self._waiting:
                self._next()

        self._acting += 1
        self._after(seconds, end)

    def _kill(self, victim: Peer, fault: Fault) -> None:
        self._world.crash(victim, machine_is_up=fault.kind == "kill")
        if fault.restarts:
            self._until(fault.seconds, partial(self._world.restart, victim))

    _power_cut = _kill

    def _close(self, victim: Peer, fault: Fault) -> None:
        victim.close()

        def restart_once_closed() -> None:
            if victim.alive:
                self._until(1.0, restart_once_closed)
            elif fault.restarts:
                self._world.restart(victim)

        self._until(fault.seconds if fault.restarts else 0.0, restart_once_closed)

    def _pause(self, victim: Peer, fault: Fault) -> None:
        self._world.clock.pause(victim)
        self._until(fault.seconds, partial(self._world.resume, victim))

    def _sides(self, victim: Peer) -> list[tuple[str, str]]:
        """The links from a group around the victim to everyone else, including peers that have yet to join."""
        scenario = self._world.scenario
        names = [spec.name for spec in (*scenario.peers, *scenario.latecomers)]
        near = [name for name in names if name == victim.name or self._chance.random() < 0.3]
        return [(inside, outside) for inside in near for outside in names if outside not in near]

    def _cut(self, pairs: list[tuple[str, str]], fault: Fault) -> None:
        self._world.network.cut(pairs)
        self._until(fault.seconds, partial(self._world.network.heal, pairs))

    def _partition(self, victim: Peer, fault: Fault) -> None:
        pairs = self._sides(victim)
        self._cut([*pairs, *((b, a) for a, b in pairs)], fault)

    def _one_way(self, victim: Peer, fault: Fault) -> None:
        pairs = self._sides(victim)
        self._cut(pairs if self._chance.random() < 0.5 else [(b, a) for a, b in pairs], fault)

    def _partial(self, victim: Peer, fault: Fault) -> None:
        """Two peers cannot reach each other, although both reach the rest."""
        others = [peer.name for peer in self._world.live_peers() if peer is not victim]
        for other in self._chance.sample(others, min(1, len(others))):
            self._cut([(victim.name, other), (other, victim.name)], fault)

    def _break(self, victim: Peer, fault: Fault) -> None:
        noticed_after = KEEPALIVE_SECONDS if fault.kind == "black_hole" else 0.0
        streams = [stream for stream in victim.streams if not stream.closed and stream.other.host is not victim]
        for stream in self._chance.sample(streams, min(len(streams), self._chance.randint(1, 3))):
            self._world.network.sever(stream, noticed_after)
        self._until(noticed_after, lambda: None)

    _black_hole = _break

    def _slow(self, victim: Peer, fault: Fault) -> None:
        """Its payloads crawl, or it is not waited for at all."""
        victim.upload_seconds = self._chance.choice((0.4, 0.8, 2.0, 6.0))
        self._until(fault.seconds, partial(setattr, victim, "upload_seconds", 0.0))

    def _lag(self, victim: Peer, fault: Fault) -> None:
        network = self._world.network
        network.latency = self._chance.uniform(0.3, 1.5)
        self._until(fault.seconds, partial(setattr, network, "latency", self._world.scenario.latency))

    def _join(self, victim: Peer, fault: Fault) -> None:
        hosts = self._world.network.hosts
        if (spec := next((s for s in self._world.scenario.latecomers if s.name not in hosts), None)) is not None:
            self._world.add(spec)

    def _rollback(self, victim: Peer, fault: Fault) -> None:
        if victim.leading is not None and victim.spec.has_disk:
            seconds = self._chance.uniform(0.05, 2.0)
            victim.roll_back(self._chance.randint(1, 3), seconds)
            self._until(seconds, lambda: None)
