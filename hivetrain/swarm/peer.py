"""A peer before, during and after its part in a run: the connection, and what it serves to anyone."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self

from blake3 import blake3

from hivetrain.config.peer import PeerSettings
from hivetrain.errors import ConfigError, NetworkError, ProtocolError
from hivetrain.network.dht import RunRecords
from hivetrain.network.node import Handler, Node, NotServedError, contacts_of
from hivetrain.network.stream import FRAME_SECONDS, Stream
from hivetrain.protocol.manifest import FileRef, Manifest
from hivetrain.protocol.messages import Contact, Describe, Description, GetFile, Refusal
from hivetrain.protocol.wire import PROTOCOL_VERSION, Message
from hivetrain.swarm import requests
from hivetrain.swarm.discovery import Run, describe, describe_through_dht, first_to_answer
from hivetrain.swarm.metrics import MetricsBoard
from hivetrain.swarm.runtime import Runtime, Tasks

logger = logging.getLogger(__name__)


class Peer:
    """Owns the daemon and the background thread. Its methods block, and an interrupt stops them."""

    def __init__(self, settings: PeerSettings) -> None:
        self.settings = settings
        self.run: Run | None = None
        # Set while this peer takes part in a run: handlers by protocol, and for the requests about the run's state.
        self.handlers: dict[str, Handler] = {}
        self.answer_request: Callable[[Stream, Message], Awaitable[None]] | None = None
        self.runtime = Runtime()
        self._initial = contacts_of(settings.initial_peers or [])
        self._files: dict[str, Path] = {}
        self._records: RunRecords | None = None
        self._board: MetricsBoard | None = None
        self._tasks = Tasks(lambda error: logger.error("Metrics are no longer published", exc_info=error))
        self.node = Node(settings, self.runtime.loop)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.runtime.run(self._start())
            on_failure.pop_all()

    async def _start(self) -> None:
        await self.node.start()
        await self.node.serve(requests.REQUEST_PROTOCOL, self._answer)
        for protocol in (requests.CONTROL_PROTOCOL, requests.DATA_PROTOCOL):
            await self.node.serve(protocol, functools.partial(self._dispatch, protocol))

    @property
    def peer_id(self) -> str:
        return self.node.peer_id

    @property
    def addresses(self) -> list[str]:
        """For other peers' `initial_peers`, the most widely reachable first."""
        return [f"{address}/p2p/{self.peer_id}" for address in self.node.contact.addresses]

    @property
    def listen_maddrs(self) -> list[str]:
        return self.node.listen_maddrs

    def find_run(self, run_id: str | None = None) -> Manifest:
        if not self._initial:
            raise ConfigError("there is no address to join through; give initial_peers")
        attempt = functools.partial(self._describe, run_id)
        self.run = self.runtime.run(first_to_answer(self._initial, attempt, self.settings.join_timeout))
        return self.run.manifest

    async def _describe(self, run_id: str | None, contact: Contact) -> Run:
        try:
            return await describe(self.node, contact, run_id)
        except NotServedError:
            if run_id is None:
                raise
            return await describe_through_dht(self.node, await self._open_records(run_id), contact, run_id)

    def share_file(self, path: Path) -> FileRef:
        ref = FileRef(hash=blake3().update_mmap(path).hexdigest(), size=path.stat().st_size)
        self._files[ref.hash] = path
        return ref

    def fetch_file(self, ref: FileRef, path: Path, on_progress: Callable[[int], None] | None = None) -> None:
        """Put the run's file at `path`, whole or not at all, and serve it from there."""
        if not (path.is_file() and blake3().update_mmap(path).hexdigest() == ref.hash):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self.runtime.run(self._fetch_file(ref, path, on_progress or (lambda done: None)))
            except OSError as error:
                raise ConfigError(f"cannot write {path} ({error.strerror}); free space or change the folder") from None
        self._files[ref.hash] = path

    async def _fetch_file(self, ref: FileRef, path: Path, progress: Callable[[int], None]) -> None:
        failure = None
        for source in self._known_peers():
            try:
                return await requests.download_file(self.node, source, ref, path, progress)
            except (NetworkError, ProtocolError) as error:
                failure = error
        raise NetworkError(f"no peer could send the run's file {path.name} ({failure}); try again")

    def _known_peers(self) -> list[Contact]:
        contacts = [*self._initial, *([self.run.leader] if self.run else [])]
        return [contact for peer, contact in {c.peer: c for c in contacts}.items() if peer != self.peer_id]

    def open_metrics(self, run_id: str) -> MetricsBoard:
        """Join the DHT, through the initial peers if there are any."""
        if self._board is None:
            self._board = self.runtime.run(self._open_metrics(run_id))
        return self._board

    async def _open_metrics(self, run_id: str) -> MetricsBoard:
        records = await self._open_records(run_id)
        if self._initial and (self.run is None or self._as_founder() is not None):
            await first_to_answer(self._initial, records.meet, self.settings.join_timeout)
        board = MetricsBoard(self.runtime, records)
        self._tasks.spawn(board.keep_fresh(self._known_peers, self._as_founder))
        return board

    def _as_founder(self) -> Contact | None:
        return self.node.contact if self.run is not None and self.run.leader.peer == self.peer_id else None

    async def _open_records(self, run_id: str) -> RunRecords:
        if self._records is None:
            self._records = RunRecords(self.node, run_id)
        await self._records.started()
        return self._records

    async def _dispatch(self, protocol: str, stream: Stream) -> None:
        if (handler := self.handlers.get(protocol)) is not None:
            await handler(stream)

    async def _answer(self, stream: Stream) -> None:
        request, _ = await asyncio.wait_for(stream.receive(), FRAME_SECONDS)
        if isinstance(request, Describe):
            stream.send(self.run.description() if self.run else Description(version=PROTOCOL_VERSION))
        elif isinstance(request, GetFile) and request.hash in self._files:
            with contextlib.suppress(OSError):
                await requests.send_file(stream, self._files[request.hash])
        elif self.answer_request is not None:
            await self.answer_request(stream, request)
        else:
            stream.send(Refusal(reason="that peer does not have it"))
        await stream.finish()

    def close(self) -> None:
        if not self.runtime.loop.is_closed():
            try:
                self.runtime.run(self.node.close())
            finally:
                self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
