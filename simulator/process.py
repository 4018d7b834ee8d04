"""A simulated process: one peer with its own event loop, and a program that stands for the user's."""

import asyncio
import functools
from collections.abc import Callable
from typing import Protocol

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import HivetrainError, ProtocolError
from hivetrain.protocol.signing import Identity, Signed
from hivetrain.protocol.wire import TaggedRecord
from hivetrain.swarm import Manager, Peer
from simulator.clock import Clock, VirtualLoop
from simulator.keys import fixed_key
from simulator.network import MemoryTransport, Network
from simulator.runtime import Killed, VirtualRuntime
from simulator.scenario import PeerSpec


class Observer(Protocol):
    def signed(self, process: "Process", record: TaggedRecord, signed: Signed) -> None: ...

    def fail(self, error: BaseException) -> None: ...


@functools.cache
def identity_of(name: str) -> Identity:
    return Identity(fixed_key(ord(name)))


class _WatchedIdentity(Identity):
    def __init__(self, name: str, on_signed: Callable[[TaggedRecord, Signed], None]) -> None:
        vars(self).update(vars(identity_of(name)))
        self._on_signed = on_signed

    def sign(self, record: TaggedRecord) -> Signed:
        self._on_signed(record, signed := super().sign(record))
        return signed


class Process:
    def __init__(self, spec: PeerSpec, clock: Clock, network: Network, observer: Observer, seed: int) -> None:
        self.spec, self.name, self.peer_id = spec, spec.name, identity_of(spec.name).peer_id
        self.loop = VirtualLoop(spec.name, clock)
        self.loop.set_exception_handler(
            lambda _, context: observer.fail(context.get("exception") or Exception(context))
        )
        self.runtime = VirtualRuntime(self.loop, seed)
        self.is_alive = True
        # The program sets this once it has joined, and stops in good order when it is asked to.
        self.manager: Manager | None = None
        self.must_stop = False
        self.has_finished = False
        # The message with which it gave up, as a user would see it.
        self.error: HivetrainError | None = None
        self.transport: MemoryTransport | None = None
        self._network, self._observer = network, observer

    @property
    def is_running(self) -> bool:
        return self.is_alive and self.loop.backlog is None

    @property
    def leads(self) -> bool:
        return self.is_alive and self.manager is not None and self.manager.leads

    def open_peer(self, initial_peers: list[str] | None) -> Peer:
        address = f"/ip4/10.0.0.{ord(self.name)}/tcp/1"
        settings = PeerSettings(initial_peers=initial_peers, host_maddrs=[address], client_mode=self.spec.client_mode)
        identity = _WatchedIdentity(self.name, functools.partial(self._observer.signed, self))
        peer = Peer(
            settings, runtime=self.runtime, make_transport=functools.partial(MemoryTransport, self._network, identity)
        )
        assert isinstance(peer.node, MemoryTransport)
        self.transport = peer.node
        return peer

    def start(self, program: Callable[[], None]) -> None:
        def run() -> None:
            try:
                program()
            except Killed:
                return
            except BaseException as error:  # noqa: BLE001
                # No peer lies here, so one that accuses another has met a bug too.
                if isinstance(error, HivetrainError) and not isinstance(error, ProtocolError):
                    self.error = error
                else:
                    self._observer.fail(error)
            self.kill()

        self.runtime.start(run)

    def resume(self) -> None:
        if self.is_alive:
            self.loop.resume()

    def kill(self, machine_is_up: bool = True) -> None:
        self.is_alive = False
        self.loop.suspend()
        if self.transport is not None and self.transport.is_alive:
            self.transport.die(machine_is_up)

    def unwind(self, clock: Clock) -> None:
        """Once the schedule is over, end the program and its tasks, so that the garbage collector runs none."""
        self.loop.resume()
        self.runtime.kill_caller()
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            clock.run_ready()
        if self.manager is not None:
            self.manager.log.close()
        self.loop.suspend()
        clock.current = None
        self.loop.close()
