"""How the leader answers a hello: whether the peer may come in, and what it needs in order to follow."""

import random

from hivetrain.protocol.commit import Head
from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.messages import AccessListUpdate, Committed, Contact, Hello, Refusal, Rewind, Welcome
from hivetrain.swarm.context import RunContext
from hivetrain.transport.libp2p.load_balancing import UNSTATED_BANDWIDTH
from hivetrain.transport.stream import MAX_PAYLOAD, Stream

_DONORS_OFFERED = 4
# As a share of the leader's bandwidth.
_SLOWEST_DONOR = 0.1


class Handshake:
    def __init__(self, context: RunContext, member_table: MemberTable) -> None:
        self._context = context
        self._member_table = member_table

    def objection(self, peer: str, hello: Hello) -> Refusal | None:
        member = self._member_table.members.get(peer)
        if member is not None and member.hello.instance != hello.instance:
            return Refusal(reason="another peer is in the run with a copy of its identity file; give each peer its own")
        if member is None and len(self._member_table.members) > MAX_MEMBERS:
            return Refusal(reason=f"the run is full, with {MAX_MEMBERS} members; try again later", final=True)
        return None

    async def send_history(self, stream: Stream, logged: tuple[Head, ...]) -> None:
        """Bring the peer's log level with this one. It is level only until the loop's next turn."""
        log = self._context.log
        shared = next((head for head in logged if head in log), None)
        stream.send(Rewind(head=shared or log.base, accounts={} if shared else log.base_accounts))
        step = (shared or log.base).step
        while step < log.head.step:
            step += 1
            stream.send(Committed(commit=log.signed_at(step)))
            if stream.queued > MAX_PAYLOAD or step % 256 == 0:
                await stream.flush()

    def welcome(self, stream: Stream, hello: Hello) -> None:
        context, log, peer = self._context, self._context.log, stream.peer
        head = log.head if hello.auxiliary else hello.head
        forked = head is not None and head.step >= log.base.step and head not in log
        donors: tuple[Contact, ...] = ()
        if head is None or head not in log or not context.can_replay_from(head.step):
            head, donors = context.replica.head, self._donors(peer)
        accounts = log.accounts_at(head.step)
        own = accounts.get(peer, Account())
        if (signed_for := self._member_table.position_of(peer)) > own.position:
            own = accounts[peer] = own._replace(position=signed_for)
        needs_all = context.may_lead(peer) or context.manifest.may_validate(peer)
        stream.send(
            Welcome(
                manifest=context.run.signed,
                term=context.election.term,
                head=head,
                donors=donors,
                forked=forked,
                orders=tuple(context.peer.access.access_list.orders.values()),
                earliest_end=context.earliest_end,
                token_end=context.token_end,
                run_step=log.head.step,
                accounts=accounts if needs_all else {peer: own},
                groups=context.replica.schedule.options_after(log.head.step, log.outcome_at),
                # A joiner under `slices` needs a member's own weights, and as they are now.
                has_bucket_snapshot=context.bucket_history.max_history > 0
                and not context.manifest.settings.traits.has_stale_shared_weights,
            )
        )
        stream.send(AccessListUpdate(entries=context.peer.access.access_list.whole(), is_whole=True))
        for step in range(head.step + 1, log.head.step + 1):
            stream.send(Committed(commit=log.signed_at(step)))

    def _donors(self, joiner: str) -> tuple[Contact, ...]:
        """Some members, then the leader. A member that is ahead of the leader's replica could not be checked."""
        context = self._context
        slowest = _SLOWEST_DONOR * (context.peer.settings.usable_bandwidth or UNSTATED_BANDWIDTH)
        able = [
            member.contact
            for peer, member in self._member_table.members.items()
            if member.in_sync and member.contact.addresses and not member.hello.auxiliary
            if peer not in (joiner, context.peer.peer_id) and (member.hello.bandwidth or UNSTATED_BANDWIDTH) >= slowest
        ]
        if context.log.head.step - context.replica.step > 1:
            able = []
        random.SystemRandom().shuffle(able)
        able.sort(key=lambda contact: not contact.is_direct)
        return (*able[:_DONORS_OFFERED], context.node.contact)
