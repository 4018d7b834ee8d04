"""A peer with no model, which lends the run its bandwidth: it reduces, and relays for peers behind NAT."""

import asyncio

import torch

from hivetrain.compression import CPU
from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import messages, timing
from hivetrain.protocol.commit import Entry, Term
from hivetrain.protocol.messages import Hello, Status, Welcome
from hivetrain.protocol.wire import Message
from hivetrain.swarm.allreduce.mean_device import MeanDevice
from hivetrain.swarm.allreduce.reducer_service import ReducerService
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.swarm.election.poller import ElectionPoller
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.member.control_stream import ControlStream, RunClosedError
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.update_format import UpdateFormat
from hivetrain.transport.runtime import TICK_SECONDS


class Auxiliary:
    """Serves the run that `peer.find_run()` found, and takes its means on `device`."""

    def __init__(self, peer: Peer, device: torch.device = CPU) -> None:
        assert peer.run is not None
        self.step = 0
        self.parts_reduced = 0
        self._error: BaseException | None = None
        self._peer, self._link = peer, LeaderLink()
        run = self._run = RunState(peer, peer.run, Term(), self._fail)
        self._bucket_io = BucketIO(peer, run.manifest, run.tasks)
        self._election_poller = ElectionPoller(peer, run, self._link, lambda: (None, 0, 0))
        self._control_stream = ControlStream(peer, run, self._link, self._election_poller, self)
        self._reducer_service = ReducerService(
            peer,
            run,
            UpdateFormat(run.manifest),
            self._bucket_io,
            self._count_part,
            self._link.send,
            MeanDevice(device),
        )
        self._instance = peer.runtime.random.randbytes(32)

    def run(self, seconds: float | None = None) -> bool:
        """Serve the run for up to `seconds`, and return whether it reached its last step."""
        try:
            self._peer.runtime.run(asyncio.wait_for(self._serve(), seconds))
        except TimeoutError:
            return False
        except RunClosedError:
            if not self._run.is_last(self.step):
                raise
        return True

    async def _serve(self) -> None:
        last_report = 0.0
        self._reducer_service.start()
        self._election_poller.start()
        self._run.tasks.spawn(self._control_stream.follow_until_elected())
        try:
            while self._error is None:
                if self._peer.node.death.done():
                    raise NetworkError(self._peer.node.death.result())
                now = self._peer.runtime.now()
                self._reducer_service.tick(now)
                self._control_stream.tick(now)
                if now - last_report >= timing.HEARTBEAT_SECONDS or self._run.is_last(self.step):
                    last_report = now
                    self._report()
                await asyncio.sleep(TICK_SECONDS)
            raise self._error
        finally:
            self._peer.leave_run()
            await self._bucket_io.close()
            await self._run.tasks.cancel()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error

    def _count_part(self, *_: object) -> None:
        self.parts_reduced += 1

    def _report(self) -> None:
        step = self.step
        self._link.send(
            Status(in_sync=True, applied_step=step, held_step=step, samples=0, base_step=step, sealed_round=0)
        )

    def hello(self) -> Hello:
        node = self._peer.node
        return Hello(
            public_key=node.identity.public.der,
            instance=self._instance,
            head=None,
            trains=False,
            addresses=node.contact.addresses,
            bandwidth=node.settings.bandwidth,
            auxiliary=True,
            name=node.settings.name or "",
        )

    def catch_up(self, message: Message) -> None:
        raise ProtocolError(f"the leader sent {type(message).__name__} in place of a welcome")

    def note_fork(self) -> None:
        """Do nothing, since an auxiliary peer has no steps of its own."""

    def accept(self, welcome: Welcome) -> None:
        self.step = welcome.head.step
        self._report()

    def handle(self, message: Message) -> None:
        match message:
            case messages.Plan():
                self._reducer_service.planned(message)
            case messages.Committed(commit=signed):
                self._run.count_tokens(commit := Entry.open(signed).commit)
                self.step = commit.step
                self._reducer_service.round_over()
            case messages.Encoding():
                self._reducer_service.still_encoding(message)
            case messages.Abandoned():
                self._reducer_service.round_over()

    def lost_leader(self) -> None:
        self._reducer_service.lost_leader()

    def check_wait(self, waited: float) -> None:
        """Do nothing, since an auxiliary peer has no reason of its own to stop waiting."""
