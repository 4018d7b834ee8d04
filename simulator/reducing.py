"""Drives a `Reducer` and a `UploadBuffer`, after `swarm/allreduce/reducer_service.py`."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hivetrain.protocol.async_uploads import UploadBuffer
from hivetrain.protocol.messages import Contribution, Plan, Reduced, Subscribe, UploadReceived
from hivetrain.protocol.reducer import Reduce, Reducer
from hivetrain.protocol.wire import Payload
from simulator.network import Stream
from simulator.payloads import mean_of

if TYPE_CHECKING:
    from simulator.peer import Peer

_ROUNDS_KEPT = 2
_PLAN_WAIT_SECONDS = 18.0


@dataclass
class _Results:
    frames: list[tuple[Reduced, Payload]] = field(default_factory=list)
    subscribers: dict[str, Stream] = field(default_factory=dict)


class Reducing:
    def __init__(self, peer: "Peer", on_reduced: Callable[[str, Reduced, Payload], None]) -> None:
        self._peer = peer
        self._on_reduced = on_reduced
        self._reducer: Reducer | None = None
        self._upload_buffer = UploadBuffer(peer.name)
        self._latest = (0, 0)
        self._results: dict[int, _Results] = {}
        # The streams that are not read on until a plan comes, and what has come on each.
        self._unread: dict[Stream, deque[tuple[Subscribe | Contribution, Payload]]] = {}

    def planned(self, plan: Plan) -> None:
        peer, scenario, uploaded = self._peer, self._peer.world.scenario, []
        if self._reducer is None or self._reducer.plan.round != plan.round:
            part_bytes = scenario.partition.part_bytes(plan)
            self._reducer = Reducer(peer.name, plan, part_bytes, scenario.settings.averaging_timeout)
            uploaded = self._upload_buffer.opened(plan)
            self._results[plan.round] = _Results()
            if len(self._results) > _ROUNDS_KEPT:
                del self._results[min(self._results)]
        self._latest = plan.round, plan.revision
        self._start(self._reducer.planned(plan, peer.clock.now))
        for sender, contribution, payload in uploaded:
            self._start(self._reducer.received(sender, contribution, payload, peer.clock.now))
        unread, self._unread = self._unread, {}
        for stream, frames in unread.items():
            for message, payload in frames:
                self._read(stream, message, payload)

    def round_over(self) -> None:
        self._reducer = None

    def lost_leader(self) -> None:
        """The next leader's rounds may have lower numbers."""
        self._reducer, self._upload_buffer, self._latest, self._results = (
            None,
            UploadBuffer(self._peer.name),
            (0, 0),
            {},
        )

    def tick(self, now: float) -> None:
        if self._reducer is not None:
            self._start(self._reducer.tick(now))

    def accept(self, stream: Stream) -> bool:
        stream.on_message = partial(self._read, stream)
        return True

    def _read(self, stream: Stream, message: Subscribe | Contribution, payload: Payload) -> None:
        if stream in self._unread:
            self._unread[stream].append((message, payload))
        elif type(message) is Contribution:
            self.contribute(stream.other.host.name, message, payload)
        elif type(message) is Subscribe and self._latest < (message.round, message.revision):
            frames = self._unread[stream] = deque([(message, payload)])
            self._peer.clock.after(_PLAN_WAIT_SECONDS, self._peer, self._stop_waiting, stream, frames)
        elif (results := self._results.get(message.round)) is not None:
            member = stream.other.host.name
            if results.subscribers.get(member) is not stream:
                results.subscribers[member] = stream
                for frame in results.frames:
                    stream.send(*frame)

    def _stop_waiting(self, stream: Stream, frames: object) -> None:
        if self._unread.get(stream) is frames:
            del self._unread[stream]
            stream.close()

    def contribute(self, sender: str, contribution: Contribution, payload: Payload) -> None:
        if contribution.async_upload:
            if self._upload_buffer.wants(sender, contribution) and self._upload_buffer.received(
                sender, contribution, payload
            ):
                self._peer.membership.tell_leader(UploadReceived(round=contribution.round, peer=sender))
        elif self._reducer is not None:
            self._start(self._reducer.received(sender, contribution, payload, self._peer.clock.now))

    def _start(self, jobs: Iterable[Reduce]) -> None:
        for job in jobs:
            self._peer.clock.after(0.0, self._peer, self._reduce, job)

    def _reduce(self, job: Reduce) -> None:
        payload = mean_of(job.payloads, job.weights)
        reduced = Reduced(round=job.round, part=job.part, absent=job.absent, timings=job.timings)
        if (results := self._results.get(job.round)) is not None:
            results.frames.append((reduced, payload))
            for stream in results.subscribers.values():
                stream.send(reduced, payload)
        self._on_reduced(self._peer.name, reduced, payload)
