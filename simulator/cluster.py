"""Starts and restarts a scenario's peers."""

import functools
import random
from collections.abc import Callable
from pathlib import Path

from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Update
from hivetrain.protocol.dataset import Dataset
from hivetrain.swarm import Peer
from simulator.clock import Clock
from simulator.network import Network
from simulator.process import Observer, Process, identity_of
from simulator.programs import Coordinator, Disk, train
from simulator.safety import Safety
from simulator.scenario import FOUNDER, PeerSpec, Scenario
from simulator.toy import ToyReplica

_ORGANISER = PeerSpec("o", trains=False, client_mode=True, batch_seconds=0, batch_size=0)


class Cluster:
    def __init__(
        self,
        scenario: Scenario,
        chance: random.Random,
        clock: Clock,
        network: Network,
        safety: Safety,
        observer: Observer,
        folder: Path,
    ) -> None:
        self.scenario, self.network = scenario, network
        # Every process that has been started, and the last one of each peer.
        self.all: list[Process] = []
        self.latest: dict[str, Process] = {}
        self._chance, self._clock, self._safety, self._observer = chance, clock, safety, observer
        self._folder = folder
        self._disks: dict[str, Disk] = {}
        self._organiser: Process | None = None

    def live(self) -> list[Process]:
        return [process for process in self.latest.values() if process.is_alive]

    def start(self, spec: PeerSpec) -> None:
        """Does nothing if that peer is running."""
        if spec.name not in self.latest or not self.latest[spec.name].is_alive:
            process = self.latest[spec.name] = self._new_process(spec)
            process.start(functools.partial(self._run_peer, process))

    def run_command(self, command: Callable[[Process, Peer], None]) -> None:
        """The organiser gives one command at a time, and interrupts the last if it is still running."""
        if self._organiser is not None:
            self._organiser.kill()
        process = self._organiser = self._new_process(_ORGANISER)
        process.start(lambda: command(process, process.open_peer(self._join_line())))

    @property
    def is_command_running(self) -> bool:
        return self._organiser is not None and self._organiser.is_alive

    def _new_process(self, spec: PeerSpec) -> Process:
        self.all.append(Process(spec, self._clock, self.network, self._observer, self._chance.getrandbits(32)))
        return self.all[-1]

    def _join_line(self) -> list[str]:
        """The founder's address, and those of the other peers that have been in the run."""
        members = {each.name: each.manager for each in self.all if each.manager is not None}
        return [address for manager in members.values() for address in manager.peer.addresses]

    def _run_peer(self, process: Process) -> None:
        name, scenario = process.name, self.scenario
        if name not in self._disks:
            (folder := self._folder / name).mkdir()
            self._disks[name] = Disk(folder)
        replica = ToyReplica(scenario.values, functools.partial(self._applied, name))
        with process.open_peer(None if name == FOUNDER else self._join_line()) as peer:
            if process.spec.trains:
                train(process, peer, replica, self._disks[name], self._safety.computed)
            elif name == FOUNDER:
                dataset = Dataset(id="toy", samples=scenario.epoch) if scenario.epoch else None
                Coordinator(process, peer, replica, self._disks[name]).found(self._settings(), dataset)
            else:
                Coordinator(process, peer, replica, self._disks[name]).stand_by()

    def _settings(self) -> RunSettings:
        standbys = [identity_of(name).peer_id if len(name) == 1 else name for name in self.scenario.standbys]
        return RunSettings.parse(self.scenario.settings | {"standbys": standbys}).with_epoch(self.scenario.epoch)

    def _applied(self, name: str, replica: ToyReplica, update: Update) -> None:
        founder = self.all[0].manager
        assert founder is not None
        try:
            self._safety.applied(name, replica, update, founder)
        except AssertionError as error:
            # The swarm would take an exception here for a failed step, and recover from it.
            self._observer.fail(error)
