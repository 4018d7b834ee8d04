"""How the leader answers a hello: whether the peer may come in, and what it needs in order to follow."""

import random

from hivetrain.network.balance import UNSTATED_BANDWIDTH
from hivetrain.network.stream import MAX_PAYLOAD, Stream
from hivetrain.protocol.commit import Head
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.limits import MAX_MEMBERS
from hivetrain.protocol.messages import Amendment, Committed, Contact, Hello, Refusal, Rewind, Welcome
from hivetrain.protocol.roster import Roster
from hivetrain.swarm.context import RunContext

_DONORS_OFFERED = 4
# As a share of the leader's bandwidth.
_SLOWEST_DONOR = 0.1


class Welcoming:
    def __init__(self, context: RunContext, roster: Roster) -> None:
        self._context = context
        self._roster = roster

    def objection(self, peer: str, hello: Hello) -> Refusal | None:
        seat = self._roster.seats.get(peer)
        if seat is not None and seat.hello.instance != hello.instance:
            return Refusal(reason="another peer is in the run with a copy of its identity file; give each peer its own")
        if seat is None and len(self._roster.seats) > MAX_MEMBERS:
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
        if (signed_for := self._roster.position_of(peer)) > own.position:
            own = accounts[peer] = own._replace(position=signed_for)
        needs_all = context.may_lead(peer) or context.manifest.may_validate(peer)
        stream.send(
            Welcome(
                manifest=context.run.signed,
                term=context.succession.term,
                head=head,
                donors=donors,
                forked=forked,
                orders=tuple(context.peer.gate.register.orders.values()),
                earliest_end=context.earliest_end,
                token_end=context.token_end,
                run_step=log.head.step,
                accounts=accounts if needs_all else {peer: own},
                groups=context.replica.schedule.options_after(log.head.step, log.outcome_at),
                # A joiner under `slices` needs a member's own weights, and as they are now.
                archives=context.archive.max_history > 0 and context.manifest.settings.strategy != "slices",
            )
        )
        stream.send(Amendment(entries=context.peer.gate.register.whole(), is_whole=True))
        for step in range(head.step + 1, log.head.step + 1):
            stream.send(Committed(commit=log.signed_at(step)))

    def _donors(self, joiner: str) -> tuple[Contact, ...]:
        """Some members, then the leader. A member that is ahead of the leader's replica could not be checked."""
        context = self._context
        slowest = _SLOWEST_DONOR * (context.peer.settings.usable_bandwidth or UNSTATED_BANDWIDTH)
        able = [
            seat.contact
            for peer, seat in self._roster.seats.items()
            if seat.in_sync and seat.contact.addresses and not seat.hello.auxiliary
            if peer not in (joiner, context.peer.peer_id) and (seat.hello.bandwidth or UNSTATED_BANDWIDTH) >= slowest
        ]
        if context.log.head.step - context.replica.step > 1:
            able = []
        random.SystemRandom().shuffle(able)
        able.sort(key=lambda contact: not contact.is_direct)
        return (*able[:_DONORS_OFFERED], context.node.contact)
