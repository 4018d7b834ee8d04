"""Reduces the parts that were dealt to this peer, and hands the results to whoever asks."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hivetrain.errors import ProtocolError
from hivetrain.protocol.async_uploads import UploadBuffer
from hivetrain.protocol.messages import (
    Contribution,
    Encoding,
    GetInputs,
    Plan,
    Reduced,
    Refusal,
    Subscribe,
    UploadReceived,
)
from hivetrain.protocol.reducer_inputs import Reduce, Reducer
from hivetrain.protocol.wire import Message, Payload, encode_message
from hivetrain.strategies.averaging import Mean
from hivetrain.strategies.buffer_parts import check_buffers, mean_of_buffers
from hivetrain.swarm.allreduce.data_stream import DataStream
from hivetrain.swarm.allreduce.mean_device import MeanDevice
from hivetrain.swarm.allreduce.retained_inputs import RetainedInputs, is_signed
from hivetrain.swarm.buckets.bucket_io import BucketIO, OutgoingPart
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.requests import DATA_PROTOCOL
from hivetrain.transport.stream import FRAME_SECONDS, Stream

logger = logging.getLogger(__name__)

_ROUNDS_KEPT = 2


@dataclass
class _Results:
    frames: list[tuple[bytes, OutgoingPart]] = field(default_factory=list)
    subscribers: dict[str, DataStream[Contribution]] = field(default_factory=dict)


class ReducerService:
    def __init__(
        self,
        peer: Peer,
        run: RunState,
        update_format: UpdateFormat,
        bucket_io: BucketIO,
        on_reduced: Callable[[str, Reduced, Payload], None],
        tell_leader: Callable[[Message], None],
        mean_device: MeanDevice,
    ) -> None:
        self.mean = mean_device.mean
        self._node, self._runtime, self._peer = peer.node, peer.runtime, peer
        self._run, self._format, self._bucket_io = run, update_format, bucket_io
        self._tasks = run.tasks
        self._tell_leader = tell_leader
        self._on_reduced = on_reduced
        self._me = self._node.peer_id
        self._reducer: Reducer | None = None
        self._upload_buffer = UploadBuffer(self._me)
        self._latest = (0, 0)
        self._planned = asyncio.Event()
        self._results: dict[int, _Results] = {}
        self.retained_inputs = RetainedInputs()

    def start(self) -> None:
        self._peer.handlers[DATA_PROTOCOL] = self.serve
        self._peer.requests[GetInputs] = self._show_inputs

    async def _show_inputs(self, stream: Stream, request: GetInputs) -> None:
        if self._run.manifest.may_validate(stream.peer):
            await self.retained_inputs.send(stream, request)
        else:
            stream.send(Refusal(reason="only the run's validators may see a peer's own contribution"))

    def planned(self, plan: Plan) -> None:
        uploaded = []
        self._bucket_io.planned(plan)
        if self._reducer is None or self._reducer.plan.round != plan.round:
            timeout = self._run.settings.averaging_timeout
            self._reducer = Reducer(self._me, plan, self._format.partition.part_bytes(plan), timeout)
            uploaded = self._upload_buffer.opened(plan)
            if plan.keys:
                self.retained_inputs.opened(plan.round)
            self._results[plan.round] = _Results()
            if len(self._results) > _ROUNDS_KEPT:
                del self._results[min(self._results)]
        self._latest = plan.round, plan.revision
        self._planned.set()
        self._planned = asyncio.Event()
        now = self._runtime.now()
        self._start(self._reducer.planned(plan, now))
        for peer, contribution, payload in uploaded:
            if self._reducer.wants(peer, contribution):
                self.retained_inputs.keep_input(peer, contribution, payload)
            self._start(self._reducer.received(peer, contribution, payload, now))

    def still_encoding(self, news: Encoding) -> None:
        if self._reducer is not None and self._reducer.plan.round == news.round:
            self._reducer.still_encoding(news.peers, self._runtime.now())

    def round_over(self) -> None:
        self._reducer = None

    def lost_leader(self) -> None:
        """Forget all rounds, since the next leader's may have lower numbers."""
        self._reducer, self._upload_buffer, self._latest, self._results = None, UploadBuffer(self._me), (0, 0), {}

    def tick(self, now: float) -> None:
        if self._reducer is not None:
            self._start(self._reducer.tick(now))

    async def serve(self, stream: Stream) -> None:
        """Serve one member's data stream."""
        wants, take = functools.partial(self._wants, stream.peer), functools.partial(self.contribute, stream.peer)
        with contextlib.closing(
            DataStream(self._bucket_io, self._format, stream, Contribution, wants, take)
        ) as data_stream:
            while isinstance(message := await data_stream.receive(), Subscribe):
                await self._subscribe(data_stream, message)
        raise ProtocolError(f"{type(message).__name__} does not belong on a data stream")

    async def _subscribe(self, data_stream: DataStream[Contribution], request: Subscribe) -> None:
        # The member may get the plan before this peer does. Stop reading until then, which bounds what it can send.
        async with asyncio.timeout(FRAME_SECONDS):
            while self._latest < (request.round, request.revision):
                await self._planned.wait()
        results = self._results.get(request.round)
        if results is not None and results.subscribers.get(data_stream.stream.peer) is not data_stream:
            results.subscribers[data_stream.stream.peer] = data_stream
            for frame in results.frames:
                data_stream.send(*frame)

    def _wants(self, peer: str, contribution: Contribution) -> bool:
        taker = self._upload_buffer if contribution.async_upload else self._reducer
        return taker is not None and taker.wants(peer, contribution)

    def contribute(self, peer: str, contribution: Contribution, payload: Payload) -> None:
        reducer = self._reducer
        if contribution.async_upload:
            if (
                self._upload_buffer.wants(peer, contribution)
                and self._is_its_own(peer, self._upload_buffer.invitation(peer), contribution, payload)
                and self._is_sound(peer, self._upload_buffer.invitation(peer), contribution.part, payload)
                and self._upload_buffer.received(peer, contribution, payload)
            ):
                self._tell_leader(UploadReceived(round=contribution.round, peer=peer))
        elif reducer is not None and reducer.wants(peer, contribution):
            if is_its_own := self._is_its_own(peer, reducer.plan, contribution, payload):
                self.retained_inputs.keep_input(peer, contribution, payload)
            if is_its_own and self._is_sound(peer, reducer.plan, contribution.part, payload):
                self._start(reducer.received(peer, contribution, payload, self._runtime.now()))
            else:
                self._start(reducer.gave_up_on(peer))

    def _is_its_own(self, peer: str, plan: Plan, contribution: Contribution, payload: Payload) -> bool:
        """Check the sender's signature in a validated run, where a reducer is blamed for any unsigned input."""
        if peer == self._me or not self._run.settings.is_validated:
            return True
        # The plan that takes a peer's async upload may also invite its next one, which is signed for this round.
        as_invited = plan.model_copy(update={"signed_for": {}}) if contribution.async_upload else plan
        if not (signed := is_signed(as_invited, peer, contribution, payload)):
            logger.warning("Left out a part from %s: it is not signed", peer)
        return signed

    def _is_sound(self, peer: str, plan: Plan, part: int, payload: Payload) -> bool:
        try:
            if (buffers := self._format.partition.buffer_part(plan, part)) is not None:
                check_buffers(buffers, payload)
            elif peer != self._me:
                self._format.codec_of(plan).check(payload, len(self._format.partition.parts_of(plan)[part]))
        except ProtocolError as error:
            logger.warning("Left out a part from %s: %s", peer, error)
            return False
        return True

    def _start(self, jobs: Iterable[Reduce]) -> None:
        for job in jobs:
            self._tasks.spawn(self._reduce(job))

    async def _reduce(self, job: Reduce) -> None:
        if len(job.payloads) > 1 and (buffers := self._format.partition.buffer_part(job, job.part)) is not None:
            given = self._run.settings, buffers, job.payloads, job.weights, job.trust
            payload, clipped = await self._runtime.loop.run_in_executor(self._runtime.reducer, mean_of_buffers, *given)
        elif len(job.payloads) > 1:
            count = len(self._format.partition.parts_of(job)[job.part])
            inputs = self._run.settings, self._format.codec_of(job), job.payloads, job.weights, job.trust, count
            payload, clipped = await self._runtime.loop.run_in_executor(self._runtime.reducer, self.mean, *inputs)
        else:
            payload, clipped = Mean(job.payloads[0] if job.payloads else memoryview(b""), ())
        reduced = Reduced(
            round=job.round,
            part=job.part,
            absent=job.absent,
            timings=job.timings,
            clipped=tuple(job.present[index] for index in clipped),
            refused=job.refused,
        )
        self.retained_inputs.keep_result(reduced, payload)
        if (results := self._results.get(job.round)) is not None:
            results.frames.append((encode_message(reduced), OutgoingPart(payload, is_mean=True)))
            for data_stream in results.subscribers.values():
                data_stream.send(*results.frames[-1])
        self._on_reduced(self._me, reduced, payload)
