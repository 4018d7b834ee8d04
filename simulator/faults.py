"""Inflicts a scenario's faults, one after another. Each may still be acting when the next begins."""

import random
from collections.abc import Callable
from functools import partial

from simulator.cluster import Cluster
from simulator.liveness import Liveness
from simulator.network import Link, MemoryStream
from simulator.process import Process, identity_of
from simulator.programs import give_pause_order, give_rollback_order
from simulator.scenario import FOUNDER, NAMES, Fault

_WARM_UP_SECONDS = 4.0
_TRIGGER_WAIT_SECONDS = 4.0
# After a fault, the streams that it harmed and the waits that it began may last this long.
_AFTERMATH_SECONDS = 20.0
# libp2p notices a connection that drops everything after this long.
_KEEPALIVE_SECONDS = 40.0


class Faults:
    def __init__(self, cluster: Cluster, liveness: Liveness, chance: random.Random, note: Callable[..., None]) -> None:
        self._cluster, self._liveness, self._chance, self._note = cluster, liveness, chance, note
        self._network, self._loop = cluster.network, cluster.network.loop
        self._waiting = list(cluster.scenario.faults)
        self._armed: Fault | None = None
        self._acting = 0
        self._quiet_from = 0.0

    @property
    def are_over(self) -> bool:
        return not (self._waiting or self._acting)

    def start(self) -> None:
        self._loop.call_later(_WARM_UP_SECONDS * self._chance.uniform(0.3, 2), self._next)

    def happened(self, event: str) -> None:
        if self._armed is not None and self._armed.trigger == event:
            fault, self._armed = self._armed, None
            round_trips = self._chance.choice((0.5, 1.5, 5.0)) * self._chance.random()
            self._loop.call_later(round_trips * self._network.latency, self._inflict, fault)

    def _next(self) -> None:
        if self._waiting:
            self._loop.call_later(self._waiting[0].gap, self._arm)

    def _arm(self) -> None:
        self._armed = fault = self._waiting[0]

        def stop_waiting() -> None:
            if self._armed is fault:
                self._armed = None
                self._inflict(fault)

        self._loop.call_later(_TRIGGER_WAIT_SECONDS if fault.trigger else 0.0, stop_waiting)

    def _inflict(self, fault: Fault) -> None:
        live, now = self._cluster.live(), self._loop.time()
        running = [each for each in live if each.is_running and each.transport and not each.must_stop]
        leaders = [
            each for each in running if each.manager and each.manager.run.election.role in ("leading", "claiming")
        ]
        if running:
            victim = self._chance.choice(leaders if leaders and fault.hits_leader else running)
            self._note(victim.name, f"fault: {fault.kind}", f"{fault.seconds:.1f} s")
            self._liveness.forget_failover()
            if fault.kind in ("kill", "power_cut") and not self._acting and now >= self._quiet_from:
                self._liveness.leader_is_lost(victim, live, fault.kind, now)
            self._quiet_from = now + _AFTERMATH_SECONDS
            getattr(self, f"_{fault.kind}")(victim, fault)
        del self._waiting[0]
        self._next()

    def _until(self, seconds: float, undo: Callable[[], object]) -> None:
        def end() -> None:
            undo()
            self._acting -= 1
            self._quiet_from = self._loop.time() + _AFTERMATH_SECONDS

        self._acting += 1
        self._loop.call_later(seconds, end)

    def _restart(self, victim: Process) -> None:
        if victim.is_alive:
            return self._until(1.0, partial(self._restart, victim))
        self._liveness.forget_failover()
        self._note(victim.name, "restart")
        self._cluster.start(victim.spec)

    def _kill(self, victim: Process, fault: Fault) -> None:
        victim.kill(machine_is_up=fault.kind == "kill")
        if fault.restarts:
            self._until(fault.seconds, partial(self._restart, victim))

    _power_cut = _kill

    def _close(self, victim: Process, fault: Fault) -> None:
        """As with Ctrl-C. A process that does not stop in good order within a minute is killed."""
        victim.must_stop = True

        def check(deadline: float) -> None:
            if victim.is_alive and self._loop.time() < deadline:
                return self._until(1.0, partial(check, deadline))
            victim.kill()
            if fault.restarts:
                self._until(fault.seconds, partial(self._restart, victim))

        check(self._loop.time() + 60)

    def _suspend(self, victim: Process, fault: Fault) -> None:
        victim.loop.suspend()
        self._until(fault.seconds, victim.resume)

    def _links_out(self, victim: Process) -> list[Link]:
        """Return the links from a group around the victim to everyone else, even peers that have yet to join."""
        peers = [identity_of(name).peer_id for name in (FOUNDER, *NAMES)]
        near = [peer for peer in peers if peer == victim.peer_id or self._chance.random() < 0.3]
        return [(inside, outside) for inside in near for outside in peers if outside not in near]

    def _cut(self, links: list[Link], fault: Fault) -> None:
        self._network.cut(links)
        self._until(fault.seconds, partial(self._network.heal, links))

    def _partition(self, victim: Process, fault: Fault) -> None:
        links = self._links_out(victim)
        self._cut([*links, *((b, a) for a, b in links)], fault)

    def _one_way(self, victim: Process, fault: Fault) -> None:
        links = self._links_out(victim)
        self._cut(links if self._chance.random() < 0.5 else [(b, a) for a, b in links], fault)

    def _partial(self, victim: Process, fault: Fault) -> None:
        """Two peers cannot reach each other, although both reach the rest."""
        others = [each.peer_id for each in self._cluster.live() if each is not victim]
        for other in self._chance.sample(others, min(1, len(others))):
            self._cut([(victim.peer_id, other), (other, victim.peer_id)], fault)

    def _break(self, victim: Process, fault: Fault) -> None:
        """A few streams break. After a `black_hole`, neither end learns of it for a while."""
        assert victim.transport is not None
        streams = list(victim.transport.streams)
        ends: list[MemoryStream] = []
        for stream in self._chance.sample(streams, min(len(streams), self._chance.randint(1, 3))):
            ends += [stream, stream.other]
        for end in ends:
            end.drops_everything = True
            self._until(_KEEPALIVE_SECONDS * (fault.kind == "black_hole"), end.reset)

    _black_hole = _break

    def _slow(self, victim: Process, fault: Fault) -> None:
        assert victim.transport is not None
        victim.transport.upload_seconds = self._chance.choice((0.4, 0.8, 2.0, 6.0))
        self._until(fault.seconds, partial(setattr, victim.transport, "upload_seconds", 0.0))

    def _lag(self, victim: Process, fault: Fault) -> None:
        self._network.latency = self._chance.uniform(0.3, 1.5)
        self._until(fault.seconds, partial(setattr, self._network, "latency", self._cluster.scenario.latency))

    def _join(self, victim: Process, fault: Fault) -> None:
        for spec in [spec for spec in self._cluster.scenario.latecomers if spec.name not in self._cluster.latest][:1]:
            self._cluster.start(spec)

    def _rollback(self, victim: Process, fault: Fault) -> None:
        if not self._cluster.is_command_running and victim.manager is not None:
            step = max(0, victim.manager.replica.step - self._chance.randint(1, 3))
            self._cluster.run_command(lambda process, peer: give_rollback_order(peer, step))
            self._until(5.0, lambda: None)

    def _pause(self, victim: Process, fault: Fault) -> None:
        self._cluster.run_command(partial(give_pause_order, paused=True))
        self._until(fault.seconds, partial(self._cluster.run_command, partial(give_pause_order, paused=False)))
