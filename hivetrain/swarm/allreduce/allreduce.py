"""Carries out a member's decisions in each round: seal, upload, reduce, collect and fetch."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Head, Update
from hivetrain.protocol.member import Action, Fetch, Member, Seal, ToReducer
from hivetrain.protocol.messages import Contribution, NoContribution, Plan, Reduced, SignedStatement, Unreachable
from hivetrain.protocol.signing import Ed25519Key, Signed
from hivetrain.protocol.sync import Cause
from hivetrain.protocol.wire import Message, Payload, digest
from hivetrain.swarm.accumulator import Accumulator
from hivetrain.swarm.allreduce.mean_device import MeanDevice
from hivetrain.swarm.allreduce.reducer_service import ReducerService
from hivetrain.swarm.allreduce.reducer_streams import ReducerStreams
from hivetrain.swarm.buckets.bucket_io import BucketIO
from hivetrain.swarm.fetch_commits import download_parts
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.leader_link import LeaderLink
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.runtime import Tasks

logger = logging.getLogger(__name__)


class AllReduce:
    """Runs on the event loop."""

    def __init__(
        self,
        peer: Peer,
        run: RunState,
        history: History,
        inbox: Inbox,
        bucket_io: BucketIO,
        accumulator: Accumulator | None,
        link: LeaderLink,
    ) -> None:
        self._node, self._runtime, self._run = peer.node, peer.runtime, run
        self._history, self._replica, self._format = history, history.replica, history.format
        self._inbox, self._bucket_io, self._tasks = inbox, bucket_io, run.tasks
        self.member = Member(self._node.peer_id, self._replica.head, self._format.partition)
        mean_device = MeanDevice(self._replica.workings[0].device)
        self.reducer_service = ReducerService(
            peer, run, history.format, bucket_io, self._reduced, link.send, mean_device
        )
        # Callbacks that get every plan. A validator needs them.
        self.plan_listeners: list[Callable[[Plan], None]] = []
        self.part_key = Ed25519Key(peer.runtime.random.randbytes(32))
        # Whether this peer joined at the step of a leader that lags. It then needs room for that leader's backlog too.
        self.has_leaders_backlog = False
        self._accumulator = accumulator
        self._link = link
        self._me = self._node.peer_id
        self._reducer_streams = ReducerStreams(
            peer.node, run.tasks, bucket_io, history.format, self._expects, self._reduced, self._link_lost
        )
        self._fetching = asyncio.Lock()
        self._fetches = Tasks(self._inbox.fail)

    def restart(self, head: Head) -> None:
        self.member = Member(self._me, head, self._format.partition)
        self.abandoned()

    def planned(self, plan: Plan) -> None:
        actions = self.member.planned(plan, self._runtime.now())
        for listener in self.plan_listeners:
            listener(plan)
        # Hold the lock throughout, so that `step()` sees the new round and its seal together.
        with self._inbox.changed:
            self.reducer_service.planned(plan)
            self._do(actions)
            self._publish_awaited()
            self.upload_if_invited()
        self._reducer_streams.close_unused(plan.round)
        # Drop old updates beyond the history budget, to make room for this round's parts. A leader's budget fits some.
        self._inbox.updates.trim_history(keep=0)

    def upload_if_invited(self) -> None:
        with self._inbox.changed:
            waiting = self._accumulator and self._accumulator.waiting_samples(self._run.settings.staleness_limit)
            if waiting and (actions := self.member.has_work(self._inbox.next_parent)):
                self._do(actions)
                self._publish_awaited()

    def _publish_awaited(self) -> None:
        member = self.member
        self._inbox.set_awaited(member.head.step + (member.plan is not None), member.has_uploaded)

    def committed(self, entry: Entry) -> None:
        if self._inbox.sync.is_stale:
            # A stale replica fetches nothing, so the steps after an incomplete one would pile up.
            return self.restart(entry.head)
        actions = self.member.committed(entry, self._runtime.now())
        self.reducer_service.round_over()
        self._publish_awaited()
        self._do(actions)

    def abandoned(self) -> None:
        self.member.abandoned()
        self.reducer_service.round_over()
        self._publish_awaited()

    def lost_leader(self) -> None:
        self.member.lost_leader()
        self.reducer_service.lost_leader()
        self._reducer_streams.close_all()
        self._fetches.abandon()
        if self._accumulator is not None:
            self._accumulator.lost_leader()
        self._publish_awaited()

    def tick(self, now: float) -> None:
        self.reducer_service.tick(now)
        self._do(
            self.member.tick(now, self._reducer_streams.take_sending(), self._reducer_streams.connected | {self._me})
        )

    def _do(self, actions: Iterable[Action]) -> None:
        for action in actions:
            match action:
                case ToReducer(reducer, message, payload) if reducer.peer == self._me:
                    if isinstance(message, Contribution) and payload is not None:
                        self.reducer_service.contribute(self._me, message, payload)
                case ToReducer():
                    self._reducer_streams.send(action)
                case Seal():
                    self._start_sealing(action)
                case Fetch():
                    self._fetches.spawn(self._fetch(self.member, action))
                case Update():
                    self._deliver(action)

    def _start_sealing(self, order: Seal) -> None:
        accumulator, plan = self._accumulator, order.plan
        if accumulator is None:
            self._link.send(NoContribution(round=plan.round))
            return
        bytes_sent = self._node.traffic.take_sent()

        def emit(part: int, payload: Payload, weight: float) -> None:
            self._runtime.loop.call_soon_threadsafe(self._encoded, order, part, payload, weight)

        def seal() -> Message:
            parts = self._format.partition.parts_of(plan)
            statement = accumulator.seal(order, parts, self._run.settings, bytes_sent, emit)
            if statement is None:
                return NoContribution(round=plan.round)
            # The leader's signature on the commit will cover its own statement.
            unsigned = Signed(body=statement.to_bytes(), signature=b"") if self._run.leads else None
            return SignedStatement(statement=unsigned or self._node.identity.sign(statement))

        async def report(sealed: asyncio.Future[Message]) -> None:
            self._link.send(await asyncio.shield(sealed))
            accumulator.statement_sent()

        accumulator.expect_seal(plan.round)
        self._tasks.spawn(report(self._runtime.loop.run_in_executor(accumulator.encoder, seal)))

    def _encoded(self, order: Seal, part: int, payload: Payload, weight: float) -> None:
        signature = b""
        if order.plan.keys:
            text = Contribution(round=order.plan.round, part=part, weight=weight).signed_text(digest(payload))
            signature = self.part_key.sign(text)
        self._do(self.member.encoded(order, part, payload, weight, signature))

    def _expects(self, sender: str, reduced: Reduced) -> bool:
        return self.member.expects(sender, reduced) is not None

    def _reduced(self, sender: str, reduced: Reduced, payload: Payload) -> None:
        if (count := self.member.expects(sender, reduced)) is not None:
            part_hash = digest(payload)
            self._do(self.member.reduced(sender, reduced, part_hash, payload))
            if self._link.local is not None:
                self._link.local.part_held(sender, reduced, count, part_hash, payload)

    def _link_lost(self, reducer: str, round_number: int, was_open: bool) -> None:
        # If an open stream breaks, this member may be the slow end, so it does not complain unless it is the leader.
        if not was_open or self._run.leads:
            self._link.send(Unreachable(round=round_number, reducer=reducer))
        if (uploaded_in := self.member.async_upload_with(reducer)) is not None:
            self._link.send(NoContribution(round=uploaded_in))

    async def _fetch(self, member: Member, fetch: Fetch) -> None:
        commit = fetch.entry.commit
        async with self._fetching:
            for source in (self._run.leader, *fetch.others):
                if not self._lacks(member, fetch.entry) or self._inbox.sync.is_stale:
                    return
                try:
                    payloads = await download_parts(
                        self._node, source, fetch.entry, fetch.parts, self._bucket_io.read_all
                    )
                except (NetworkError, ProtocolError) as error:
                    logger.debug("Cannot fetch step %d from %s: %s", commit.step, source.peer, error)
                    continue
                if self._lacks(member, fetch.entry):
                    for part, payload in zip(fetch.parts, payloads, strict=True):
                        self._do(member.fetched(commit.step, part, commit.parts[part].hash, payload))
                return
            # The leader may have just died. Wait until that would show, since the step would then be dropped.
            await asyncio.sleep(timing.STALL_SECONDS)
            if self._lacks(member, fetch.entry):
                self._inbox.update_sync(Cause.TOO_FAR_BEHIND)

    def _lacks(self, member: Member, entry: Entry) -> bool:
        return member is self.member and member.held_step < entry.commit.step <= member.head.step

    def _deliver(self, update: Update) -> None:
        inbox = self._inbox
        self._history.deliver(update)
        if self._link.local is not None:
            self._link.local.pause_if_behind()
        if inbox.updates.exceeds(2 if self.has_leaders_backlog else 1) and not self._run.leads:
            inbox.update_sync(Cause.TOO_FAR_BEHIND)
