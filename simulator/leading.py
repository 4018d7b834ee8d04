"""The leader and its side of the control streams. Mirrors `swarm/leader`."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from hivetrain.protocol import messages
from hivetrain.protocol.commit import Commit, Entry, Head, PartRecord, Statement, Term
from hivetrain.protocol.leader.actions import Action, Decide, Expel, Tell
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.messages import Contact, Hello, Plan, Reduced, Refusal, Status, SteppedDown, Welcome
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Payload
from simulator.network import Stream
from simulator.scenario import FOUNDER

if TYPE_CHECKING:
    from simulator.peer import Peer

_MANIFEST = Signed(body=b"", signature=b"")
_HEARTBEAT = messages.Heartbeat()
_DONORS_OFFERED = 2
_FOUNDERS_LAG = 2


def evenly(parts: int, bandwidths: tuple[float | None, ...]) -> list[int]:
    able = [index for index, bandwidth in enumerate(bandwidths) if bandwidth != 0]
    counts = [0] * len(bandwidths)
    for part in range(parts):
        counts[able[part % len(able)]] += 1
    return counts


def make_entry(parent: Head, term: Term, decision: Decide, alive_peers: int) -> Entry:
    commit = Commit(
        parent=parent.hash,
        step=parent.step + 1,
        term=term,
        round=decision.round,
        contributors=decision.contributors,
        part_values=decision.part_values,
        parts=decision.parts,
        shares=tuple(statement.share for statement in decision.statements),
        statement_hashes=(bytes(32),) * len(decision.statements),
        touched=b"\1",
        alive_peers=alive_peers,
        groups=(),
        max_grad_norm=None,
    )
    return Entry(commit, Signed(body=commit.to_bytes(), signature=b""))


class Leading:
    def __init__(self, peer: "Peer", term: Term) -> None:
        scenario = peer.world.scenario
        self.leader = Leader(
            peer.name, scenario.settings, peer.log.head, term, scenario.partition, evenly, peer.log.ledger
        )
        self.streams: dict[str, Stream] = {}
        # When the open round was last planned or got a part.
        self.progress_at: float | None = None
        self._peer = peer
        self._term = term
        self._members = self.leader.member_table.members
        self._plan: Plan | None = None
        self._stopped = False

    def start(self) -> None:
        peer = self._peer
        own = peer.world.network.pair(peer, peer)
        peer.membership.attach(own)
        self._member(own.other, peer.membership.hello())
        peer.membership.report()

    @property
    def founder_is_back(self) -> bool:
        member = self._members.get(FOUNDER)
        if self._peer.name == FOUNDER or member is None or member.status is None or not member.can_lead:
            return False
        return member.status.applied_step >= self.leader.head.step - _FOUNDERS_LAG

    def accept(self, stream: Stream) -> bool:
        stream.on_message = partial(self._greeted, stream)
        return True

    def _greeted(self, stream: Stream, hello: Hello, _: None) -> None:
        name, member = stream.other.host.name, self._members.get(stream.other.host.name)
        if self._stopped or (member is not None and member.hello.instance != hello.instance):
            stream.send(Refusal(reason="not now"))
            return stream.close()
        if member is not None:
            self._remove(name)
        self._welcome(stream, name, hello)
        self._member(stream, hello)

    def _welcome(self, stream: Stream, name: str, hello: Hello) -> None:
        peer, log, replica = self._peer, self._peer.log, self._peer.replica
        head = hello.head
        donors: list[Contact] = []
        if head is None or head not in log or (head.step < replica.head.step and not replica.find(head.step + 1)):
            able = [s.contact for other, s in self._members.items() if other != peer.name and s.in_sync]
            able = [contact for contact in able if contact.addresses]
            head, donors = replica.head, peer.world.chance.sample(able, min(len(able), _DONORS_OFFERED))
            donors.append(peer.contact)
        accounts = log.accounts_at(head.step)
        own = accounts.get(name, Account())
        accounts[name] = own._replace(position=max(own.position, self.leader.member_table.position_of(name)))
        welcome = Welcome(
            manifest=_MANIFEST,
            term=self._term,
            head=head,
            donors=tuple(donors),
            run_step=log.head.step,
            accounts=accounts if peer.world.scenario.may_lead(name) else {name: accounts[name]},
            groups=(),
        )
        for message in (welcome, *log.entries_after(head.step)):
            stream.send(message)

    def _member(self, stream: Stream, hello: Hello) -> None:
        name = stream.other.host.name
        self.streams[name] = stream
        stream.on_message, stream.on_close = partial(self._receive, name), partial(self._left, name, stream)
        self.leader.joined(name, hello, self._peer.clock.now)
        self._update_standby_list(name)

    def _left(self, name: str, stream: Stream) -> None:
        if self.streams.get(name) is stream:
            self._remove(name)
            self._update_standby_list()

    def _remove(self, name: str) -> None:
        self.streams.pop(name).close()
        self._do(self.leader.left(name, self._peer.clock.now))

    def _update_standby_list(self, newcomer: str | None = None) -> None:
        if not self._stopped:
            self._do(self.leader.update_standby_list(self._peer.world.scenario.may_lead, newcomer))
            self._peer.election.set_standby_list(self.leader.standby_list)

    def _receive(self, name: str, message: Any, _: None) -> None:
        leader, now, kind = self.leader, self._peer.clock.now, type(message)
        if self._stopped:
            return
        if kind is Status:
            member = self._members[name]
            before = member.in_sync, member.can_lead
            self._do(leader.reported(name, message, now))
            if (member.in_sync, member.can_lead) != before:
                self._update_standby_list()
        elif kind is Statement:
            self._do(leader.statement_received(name, message, now))
        elif kind is messages.NoContribution:
            self._do(leader.had_nothing(name, message.round, now))
        elif kind is messages.UploadReceived:
            self._do(leader.upload_received(name, message.peer, message.round, now))
        elif kind is messages.Unreachable:
            self._do(leader.cannot_reach(name, message.reducer, message.round, now))

    def part_held(self, reducer: str, reduced: Reduced, part_hash: bytes, payload: Payload) -> None:
        now = self._peer.clock.now
        if self.progress_at is not None:
            self.progress_at = now
        if not payload.nbytes and reducer != self._peer.name:
            return self._do(self.leader.reducer_failed(reducer, reduced.round, "it got no parts", now))
        if reduced.timings:
            self.leader.timed(reducer, reduced.round, reduced.timings)
        record = PartRecord(hash=part_hash, absent=reduced.absent)
        self._do(self.leader.part_held(reducer, reduced.round, reduced.part, record, now))

    def tick(self, now: float, beats: bool) -> None:
        self._do(self.leader.tick(now))
        if beats:
            self._tell_others(_HEARTBEAT)

    def stop(self, goodbye: SteppedDown) -> None:
        self._stopped = True
        self.streams.pop(self._peer.name).close()
        for entry in self._peer.log.entries_after(self._peer.rounds.member.head.step):
            self._peer.rounds.committed(entry)
        self._tell_others(goodbye)

    def _tell_others(self, message: object) -> None:
        for name, stream in self.streams.items():
            if name != self._peer.name:
                stream.send(message)

    def _do(self, actions: Iterable[Action]) -> None:
        peer = self._peer
        for action in () if self._stopped else actions:
            if isinstance(action, Tell):
                if type(action.message) is Plan:
                    self._planned(action.message)
                elif type(action.message) is messages.Abandoned:
                    self.progress_at = None
                    peer.note("abandoned round")
                for stream in self.streams.values() if action.peer is None else [self.streams[action.peer]]:
                    stream.send(action.message)
            elif isinstance(action, Expel):
                peer.note("expulsion", action.peer)
                peer.clock.after(0.0, peer, self.streams[action.peer].fail)
            else:
                self._commit(action)

    def _planned(self, plan: Plan) -> None:
        peer = self._peer
        if not plan.revision:
            peer.note("plan")
            for depositor in plan.uploaded:
                peer.note("deposit", depositor)
        elif self._plan is not None and (plan.reducers, plan.deal) != (self._plan.reducers, self._plan.deal):
            peer.note("re-deal")
        self._plan, self.progress_at = plan, peer.clock.now

    def _commit(self, decision: Decide) -> None:
        peer, self.progress_at = self._peer, None
        entry = make_entry(peer.log.head, self._term, decision, len(self._members))
        peer.world.signed(peer, entry)
        peer.log.append(entry)
        for stream in self.streams.values():
            stream.send(entry)
        self._do(self.leader.committed(peer.log.head, peer.clock.now))
