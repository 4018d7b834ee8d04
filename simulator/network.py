"""Reliable, ordered streams and requests between hosts, and the ways in which they fail."""

import random
from collections.abc import Callable
from typing import Any

from simulator.clock import Clock, Process

# How long the transport takes to give up on a stream whose other end says nothing.
KEEPALIVE_SECONDS = 15.0


class Host(Process):
    def __init__(self, name: str, client_mode: bool) -> None:
        super().__init__(name)
        self.client_mode = client_mode
        # Whether its machine refuses connections once the process is dead, or says nothing.
        self.machine_is_up = True
        # Seconds that each payload takes to leave.
        self.upload_seconds = 0.0
        self.streams: list[Stream] = []
        # A peer in client mode can be reached only over a connection that it has opened.
        self.dialled: set[Host] = set()


def _ignore(*arguments: Any) -> None:
    pass


class Stream:
    """One end. A message of None is the end of the stream."""

    __slots__ = ("_busy_until", "_network", "closed", "deaf", "held", "host", "on_close", "on_message", "other")
    other: "Stream"

    def __init__(self, network: "Network", host: Host) -> None:
        self.host = host
        self.on_message: Callable[[Any, Any], None] = _ignore
        self.on_close: Callable[[], None] = _ignore
        self.closed = False
        # Whatever is sent to this end is lost.
        self.deaf = False
        # What waits for a partition to heal.
        self.held: list[tuple[Any, Any]] | None = None
        self._network = network
        self._busy_until = 0.0
        host.streams.append(self)

    def send(self, message: Any, payload: Any = None) -> None:
        if not self.closed:
            self.carry(message, payload)

    def carry(self, message: Any, payload: Any) -> None:
        network, other = self._network, self.other
        if self.held is None and network.cuts and (self.host.name, other.host.name) in network.cuts:
            self.held = []
            network.stalled.append(self)
        if self.held is not None:
            self.held.append((message, payload))
            return
        arrival = network.clock.now
        if other.host is not self.host:
            arrival = max(arrival + network.delay(), self._busy_until)
            self._busy_until = arrival = arrival if payload is None else arrival + self.host.upload_seconds
        network.clock.at(arrival, other.host, other._arrive, message, payload)

    def _arrive(self, message: Any, payload: Any) -> None:
        if self.closed or self.deaf:
            return
        if self._network.trace is not None:
            self._network.trace(self.host, f"< {self.other.host.name}", message or "end of stream")
        if message is None:
            self.fail()
        else:
            self.on_message(message, payload)

    def close(self) -> None:
        self.send(None)
        self.closed = True

    def fail(self) -> None:
        if not self.closed:
            self.close()
            self.on_close()


class Network:
    def __init__(self, clock: Clock, chance: random.Random, latency: float) -> None:
        self.clock = clock
        self.latency = latency
        self.hosts: dict[str, Any] = {}
        # The (sender, receiver) pairs between which nothing passes, each with its number of causes.
        self.cuts: dict[tuple[str, str], int] = {}
        self.stalled: list[Stream] = []
        self.trace: Callable[..., None] | None = None
        self._random = chance.random

    def delay(self) -> float:
        return self.latency * (0.5 + self._random())

    def pair(self, near: Host, far: Host) -> Stream:
        stream, other = Stream(self, near), Stream(self, far)
        stream.other, other.other = other, stream
        return stream

    def call(
        self, caller: Host, name: str, question: Callable[[Any], Any], seconds: float, done: Callable[[Any, bool], None]
    ) -> None:
        """Run `question` on the named host. `done` gets its answer, or None and whether the call was refused."""
        clock, target, finished = self.clock, self.hosts[name], False

        def finish(answer: Any, refused: bool) -> None:
            nonlocal finished
            if not finished:
                finished = True
                done(answer, refused)

        def arrive() -> None:
            answer = question(target)
            if (name, caller.name) not in self.cuts:
                clock.after(self.delay(), caller, finish, answer, False)

        if target.client_mode and caller not in target.dialled:
            seconds = 0.0
        elif (caller.name, name) not in self.cuts and (name, caller.name) not in self.cuts:
            if target.alive:
                caller.dialled.add(target)
                clock.after(self.delay(), target, arrive)
                # A process that dies with the question on its way resets the connection.
                clock.after(3 * self.latency, caller, lambda: finish(None, False) if _refuses(target) else None)
            elif target.machine_is_up:
                clock.after(2 * self.delay(), caller, finish, None, True)
        clock.after(seconds, caller, finish, None, False)

    def open(
        self,
        caller: Host,
        name: str,
        accept: Callable[[Any, Stream], bool],
        seconds: float,
        done: Callable[[Stream | None], None],
    ) -> None:
        def question(target: Host) -> Stream | None:
            stream = self.pair(caller, target)
            return stream if accept(target, stream.other) else None

        self.call(caller, name, question, seconds, lambda stream, _: done(stream))

    def cut(self, pairs: list[tuple[str, str]]) -> None:
        for pair in pairs:
            self.cuts[pair] = self.cuts.get(pair, 0) + 1

    def heal(self, pairs: list[tuple[str, str]]) -> None:
        for pair in pairs:
            self.cuts[pair] -= 1
            if not self.cuts[pair]:
                del self.cuts[pair]
        stalled, self.stalled = self.stalled, []
        for stream in stalled:
            held, stream.held = stream.held or [], None
            for message, payload in held:
                stream.carry(message, payload)

    def sever(self, stream: Stream, noticed_after: float) -> None:
        """What is on its way is lost, and both ends learn of it later."""
        for end in (stream, stream.other):
            end.deaf = True
            self.clock.after(noticed_after + self.delay(), end.host, end.fail)

    def kill(self, host: Host, machine_is_up: bool) -> None:
        """Each stream delivers all that the process had written to it, or none."""
        host.alive, host.machine_is_up = False, machine_is_up
        for stream in host.streams:
            cut_off = (host.name, stream.other.host.name) in self.cuts
            if not machine_is_up or cut_off:
                stream.other.deaf |= self._random() < 0.5
                self.clock.after(KEEPALIVE_SECONDS, stream.other.host, stream.other.fail)
            elif self._random() < 0.5 and not stream.closed:
                self.sever(stream, 0.0)
            else:
                stream.close()


def _refuses(host: Host) -> bool:
    return not host.alive and host.machine_is_up
