"""Lets a task that waits for other peers read from top to bottom, as a coroutine does in the real driver."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hivetrain.protocol import timing
from simulator.network import Host, Network


@dataclass(frozen=True)
class Request:
    """Ask these peers at once. The procedure goes on with their answers, and None for each that gave none."""

    peers: Sequence[str]
    question: Callable[[Any], Any]
    seconds: float = timing.POLL_SECONDS


# A number is seconds to sleep.
Procedure = Generator[Request | float, Any, None]


class Procedures:
    def __init__(self, host: Host, network: Network) -> None:
        self._host = host
        self._network = network
        self._epoch = 0

    def start(self, procedure: Procedure) -> None:
        self._resume(procedure, self._epoch, None)

    def cancel_all(self) -> None:
        self._epoch += 1

    def _resume(self, procedure: Procedure, epoch: int, result: Any) -> None:
        if epoch != self._epoch:
            return
        try:
            wanted = procedure.send(result)
        except StopIteration:
            return
        if not isinstance(wanted, Request):
            self._network.clock.after(wanted, self._host, self._resume, procedure, epoch, None)
            return
        peers, answers = wanted.peers, {}

        def collect(peer: str, answer: Any, refused: bool) -> None:
            answers[peer] = answer
            if len(answers) == len(peers):
                self._resume(procedure, epoch, [answers[peer] for peer in peers])

        for peer in peers:
            self._network.call(self._host, peer, wanted.question, wanted.seconds, partial(collect, peer))
        if not peers:
            self._resume(procedure, epoch, [])
