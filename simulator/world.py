"""One schedule: its peers, its network, and the checks on them."""

import random
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hivetrain.protocol.commit import Entry
from hivetrain.protocol.messages import Contact
from simulator.clock import Clock, Process
from simulator.faults import Faults
from simulator.history import History, Violation
from simulator.network import Network
from simulator.peer import Peer
from simulator.progress import Progress
from simulator.scenario import FOUNDER, PeerSpec, draw_scenario
from simulator.trace import describe


@dataclass
class Outcome:
    seed: int
    # Why the schedule failed, if it did.
    failure: str | None = None
    events: Counter[str] = field(default_factory=Counter)
    # For each leader that was lost with no other fault acting: how, and the time to the next commit.
    failover_seconds: list[tuple[str, float]] = field(default_factory=list)


class World:
    def __init__(self, seed: int, trace: Callable[[str], None] | None = None) -> None:
        self.outcome = Outcome(seed)
        self.chance = random.Random(seed)
        self.scenario = draw_scenario(self.chance)
        self.clock = Clock()
        self.network = Network(self.clock, self.chance, self.scenario.latency)
        self.director = Process("-")
        self.history = History(self.scenario)
        self.progress = Progress(self)
        self.faults = Faults(self)
        self.resumed_at = 0.0
        if trace is not None:
            trace(repr(self.scenario))
            self.network.trace = lambda peer, *what: trace(f"{self.clock.now:8.3f} {peer.name} {describe(*what)}")

    def run(self) -> None:
        founder, *others = self.scenario.peers
        Peer(self, founder).found()
        for spec in others:
            self.clock.after(0.3 * self.chance.random(), self.director, self.add, spec)
        self.faults.start()
        self.clock.run(self._check)

    def _check(self, process: Process) -> None:
        if type(process) is Peer:
            self.history.check(process)
            self.progress.check(process)

    def note(self, peer: Peer, event: str, *details: object) -> None:
        self.outcome.events[event] += 1
        self.faults.happened(event)
        if self.network.trace is not None:
            self.network.trace(peer, event.upper(), *details)

    def signed(self, peer: Peer, entry: Entry) -> None:
        peer.note("commit", entry)
        self.history.signed(peer, entry)
        self.progress.signed(peer, entry)

    def live_peers(self) -> list[Peer]:
        return [peer for peer in self.network.hosts.values() if peer.alive]

    def add(self, spec: PeerSpec) -> None:
        Peer(self, spec).join(self._introduction())

    def _introduction(self) -> list[Contact]:
        """What a joiner learns from its initial peer."""
        reachable = [peer for peer in self.live_peers() if not peer.client_mode and peer.replica.in_sync]
        if not reachable:
            return []
        initial = self.chance.choice(reachable)
        return [initial.contact, *filter(None, [initial.election.leader]), *initial.election.standby_list.standbys]

    def crash(self, peer: Peer, machine_is_up: bool = True) -> None:
        peer.note("exit")
        peer.save()
        self.network.kill(peer, machine_is_up)

    def restart(self, dead: Peer) -> None:
        peer = Peer(self, dead.spec, dead.disk)
        peer.note("restart" if dead.disk is None else "restart from disk", peer.replica.head.step)
        peer.join(self._introduction() if dead.disk is None else ())

    def resume(self, peer: Peer) -> None:
        self.resumed_at = self.clock.now
        self.clock.resume(peer)

    def rescue(self) -> None:
        """What people do when no protocol could help: nobody can lead, nobody trains, or a peer knows nobody alive."""
        peers, founder = self.live_peers(), self.network.hosts[FOUNDER]
        is_idle = not founder.alive or founder.election.role == "seeking"
        if is_idle and not any(peer.leading or peer.election_status().turn is not None for peer in peers):
            if founder.alive:
                founder.note("stranded")
                self.crash(founder)
            return self.restart(founder)
        for peer in peers:
            knows_nobody = not any(self.network.hosts[contact.peer].alive for contact in peer.election.contacts)
            if knows_nobody and peer.election.role == "seeking" and peer.election_status().turn is None:
                peer.note("stranded")
                peer.election.remember(self._introduction())
        if not any(peer.spec.trains for peer in peers) and "z" not in self.network.hosts:
            self.add(replace(founder.spec, name="z", trains=True, has_disk=False))


def run_schedule(seed: int, trace: Callable[[str], None] | None = None) -> Outcome:
    world = World(seed, trace)
    try:
        world.run()
    except Exception as error:  # noqa: BLE001
        # No peer lies here, so a machine that raises has a bug too.
        world.outcome.failure = f"{type(error).__name__} at {world.clock.now:.3f} s: {error}"
        if trace is not None and not isinstance(error, Violation):
            trace(traceback.format_exc())
    return world.outcome
