"""Drives a `Member`, after `swarm/allreduce/allreduce.py` and `swarm/allreduce/reducer_streams.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Head, Statement, Update
from hivetrain.protocol.member import Action, Fetch, Member, Seal, ToReducer
from hivetrain.protocol.messages import Contribution, NoContribution, Plan, Reduced, Unreachable
from hivetrain.protocol.wire import Payload, digest
from simulator.network import Stream
from simulator.payloads import part_of
from simulator.procedures import Procedure, Request
from simulator.reducing import Reducing

if TYPE_CHECKING:
    from simulator.peer import Peer

_DIAL_SECONDS = timing.GRACE_SECONDS - 1


@dataclass
class _Link:
    round: int
    stream: Stream | None = None
    backlog: list[ToReducer] = field(default_factory=list)


class Rounds:
    def __init__(self, peer: "Peer") -> None:
        self._peer = peer
        self._partition = peer.world.scenario.partition
        self.member = Member(peer.name, peer.replica.head, self._partition)
        self.reducing = Reducing(peer, self._reduced)
        self._links: dict[str, _Link] = {}
        self._sending: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return self.member.plan is not None or self.member.held_step < self.member.head.step

    def restart(self, head: Head) -> None:
        self.member = Member(self._peer.name, head, self._partition)
        self.abandoned()

    def planned(self, plan: Plan) -> None:
        actions = self.member.planned(plan, self._peer.clock.now)
        self.reducing.planned(plan)
        self._do(actions)
        self._publish_awaited()
        self.upload_if_invited()
        self._peer.trainer.wake()

    def upload_if_invited(self) -> None:
        member = self.member
        if self._peer.trainer.waiting_samples:
            next_parent = member.head.step + (member.plan is not None) + member.has_uploaded
            if actions := member.has_work(next_parent):
                self._do(actions)
                self._publish_awaited()

    def committed(self, entry: Entry) -> None:
        actions = self.member.committed(entry, self._peer.clock.now)
        self.reducing.round_over()
        self._publish_awaited()
        self._do(actions)

    def abandoned(self) -> None:
        self.member.abandoned()
        self.reducing.round_over()
        self._publish_awaited()
        self._peer.trainer.wake()

    def lost_leader(self) -> None:
        self.member.lost_leader()
        self.reducing.lost_leader()
        links, self._links = self._links, {}
        for link in links.values():
            if link.stream is not None:
                link.stream.close()
        self.abandoned()

    def tick(self, now: float) -> None:
        self.reducing.tick(now)
        sending, self._sending = self._sending, set()
        self._do(self.member.tick(now, sending, {self._peer.name, *self._links}))

    def _publish_awaited(self) -> None:
        member = self.member
        self._peer.trainer.set_awaited(member.head.step + (member.plan is not None), member.has_uploaded)

    def _do(self, actions: Iterable[Action]) -> None:
        peer = self._peer
        for action in actions:
            if isinstance(action, ToReducer):
                if action.reducer.peer != peer.name:
                    self._send(action)
                elif action.payload is not None and type(action.message) is Contribution:
                    self.reducing.contribute(peer.name, action.message, action.payload)
            elif isinstance(action, Update):
                peer.membership.deliver(action)
            elif isinstance(action, Seal):
                self._seal(action)
            else:
                peer.procedures.start(self._fetch(action))

    def _seal(self, order: Seal) -> None:
        peer, plan = self._peer, order.plan
        if (sealed := peer.trainer.seal(order)) is None:
            peer.membership.tell_leader(NoContribution(round=plan.round))
            return
        share, computed_on = sealed
        work = peer.world.history.sealed(share, computed_on)
        for part in range(len(plan.deal)):
            self._do(self.member.encoded(order, part, part_of(work, plan.part_values, part), share.weight))
        statement = Statement(parent=plan.parent.hash, round=plan.round, share=share, touched=b"\1", part_hashes=())
        peer.membership.tell_leader(statement)

    def _reduced(self, sender: str, reduced: Reduced, payload: Payload) -> None:
        self._sending.add(sender)
        if self.member.expects(sender, reduced) is not None:
            part_hash = digest(payload)
            self._do(self.member.reduced(sender, reduced, part_hash, payload))
            if self._peer.leading is not None:
                self._peer.leading.part_held(sender, reduced, part_hash, payload)

    def _fetch(self, fetch: Fetch) -> Procedure:
        peer, commit = self._peer, fetch.entry.commit
        peer.note("fetch", commit.step)
        assert peer.election.leader is not None
        for source in (peer.election.leader, *fetch.others):
            (update,) = yield Request([source.peer], lambda other: other.replica.update_of(fetch.entry))
            if self.member.held_step >= commit.step:
                return
            if update is not None:
                for part in fetch.parts:
                    payload = update.payloads[part]
                    self._do(self.member.fetched(commit.step, part, digest(payload), payload))
                return
        peer.membership.fall_behind()

    def _send(self, action: ToReducer) -> None:
        peer, reducer = self._peer, action.reducer.peer
        if (link := self._links.get(reducer)) is None:
            link = self._links[reducer] = _Link(action.message.round)
            peer.world.network.open(peer, reducer, _accept, _DIAL_SECONDS, partial(self._opened, reducer, link))
        link.round = max(link.round, action.message.round)
        if link.stream is None:
            link.backlog.append(action)
        else:
            link.stream.send(action.message, action.payload)

    def _opened(self, reducer: str, link: _Link, stream: Stream | None) -> None:
        if stream is None:
            self._link_lost(reducer, link)
        elif self._links.get(reducer) is not link:
            stream.close()
        else:
            link.stream = stream
            stream.on_message = partial(self._reduced, reducer)
            stream.on_close = partial(self._link_lost, reducer, link)
            for action in link.backlog:
                stream.send(action.message, action.payload)
            if stream.closed:
                self._link_lost(reducer, link)

    def _link_lost(self, reducer: str, link: _Link) -> None:
        if self._links.get(reducer) is not link:
            return
        del self._links[reducer]
        tell_leader = self._peer.membership.tell_leader
        if link.stream is None or self._peer.leading is not None:
            tell_leader(Unreachable(round=link.round, reducer=reducer))
        if (uploaded_in := self.member.async_upload_with(reducer)) is not None:
            tell_leader(NoContribution(round=uploaded_in))


def _accept(reducer: "Peer", stream: Stream) -> bool:
    return reducer.rounds.reducing.accept(stream)
