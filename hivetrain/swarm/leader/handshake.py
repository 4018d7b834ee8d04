"""How the leader answers a hello: whether the peer may come in, and what it needs in order to follow."""

from hivetrain.protocol.commit import Head
from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.limits import MAX_MEMBERS, UNSTATED_BANDWIDTH
from hivetrain.protocol.messages import AccessListUpdate, Committed, Contact, Hello, Refusal, Rewind, Welcome
from hivetrain.swarm.history import History
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.stream import MAX_PAYLOAD, Stream

_DONORS_OFFERED = 4
# A member is not offered as a donor if its bandwidth is below this share of the leader's.
_SLOWEST_DONOR = 0.1


class Handshake:
    def __init__(self, peer: Peer, run: RunState, history: History, member_table: MemberTable) -> None:
        self._node, self._access, self._run = peer.node, peer.access, run
        self._history, self._log, self._replica = history, history.log, history.replica
        self._member_table, self._random = member_table, peer.runtime.random

    def objection(self, peer: str, hello: Hello) -> Refusal | None:
        member = self._member_table.members.get(peer)
        if member is not None and member.hello.instance != hello.instance:
            return Refusal(reason="another peer is in the run with a copy of its identity file; give each peer its own")
        if member is None and len(self._member_table.members) > MAX_MEMBERS:
            return Refusal(reason=f"the run is full, with {MAX_MEMBERS} members; try again later", final=True)
        return None

    async def send_history(self, stream: Stream, logged: tuple[Head, ...]) -> None:
        """Send the commits that the peer's log lacks. It is up to date only until the event loop's next turn."""
        log = self._log
        shared = next((head for head in logged if head in log), None)
        stream.send(Rewind(head=shared or log.base, accounts={} if shared else log.base_accounts))
        step = (shared or log.base).step
        while step < log.head.step:
            step += 1
            stream.send(Committed(commit=log.signed_at(step)))
            if stream.queued > MAX_PAYLOAD or step % 256 == 0:
                await stream.flush()

    def welcome(self, stream: Stream, hello: Hello) -> None:
        log, peer = self._log, stream.peer
        head = log.head if hello.auxiliary else hello.head
        forked = head is not None and head.step >= log.base.step and head not in log
        donors: tuple[Contact, ...] = ()
        if head is None or head not in log or not self._history.can_replay_from(head.step):
            head, donors = self._replica.head, self._donors(peer)
        accounts = log.accounts_at(head.step)
        own = accounts.get(peer, Account())
        if (signed_for := self._member_table.position_of(peer)) > own.position:
            own = accounts[peer] = own._replace(position=signed_for)
        needs_all = self._run.may_lead(peer) or self._run.manifest.may_validate(peer)
        stream.send(
            Welcome(
                manifest=self._run.description.signed,
                term=self._run.election.term,
                head=head,
                donors=donors,
                forked=forked,
                orders=tuple(self._access.access_list.orders.values()),
                earliest_end=self._run.earliest_end,
                token_end=self._run.token_end,
                run_step=log.head.step,
                accounts=accounts if needs_all else {peer: own},
                groups=self._replica.schedule.options_after(log.head.step, log.outcome_at),
                # A joiner under `slices` needs a member's current local weights, which a stored snapshot lacks.
                has_bucket_snapshot=self._history.bucket.max_history > 0
                and not self._run.settings.traits.has_stale_shared_weights,
            )
        )
        stream.send(AccessListUpdate(entries=self._access.access_list.whole(), is_whole=True))
        for step in range(head.step + 1, log.head.step + 1):
            stream.send(Committed(commit=log.signed_at(step)))

    def _donors(self, joiner: str) -> tuple[Contact, ...]:
        """Pick some members, then the leader. Members ahead of the leader's replica are left out, as uncheckable."""
        slowest = _SLOWEST_DONOR * (self._node.settings.usable_bandwidth or UNSTATED_BANDWIDTH)
        able = [
            member.contact
            for peer, member in self._member_table.members.items()
            if member.in_sync and member.contact.addresses and not member.hello.auxiliary
            if peer not in (joiner, self._node.peer_id) and (member.hello.bandwidth or UNSTATED_BANDWIDTH) >= slowest
        ]
        if self._log.head.step - self._replica.step > 1:
            able = []
        self._random.shuffle(able)
        able.sort(key=lambda contact: (self._lags(contact.peer), not contact.is_direct))
        return (*able[:_DONORS_OFFERED], self._node.contact)

    def _lags(self, peer: str) -> bool:
        """Whether the member has a backlog, as a slow standby does. A joiner would wait for it in vain."""
        status = self._member_table.members[peer].status
        return status is not None and status.held_step > status.applied_step + 1
