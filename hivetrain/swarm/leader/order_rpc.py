"""The organiser's orders to change a run or to roll it back, which only the founder's key can sign."""

import asyncio
import functools
from collections.abc import Callable

from hivetrain.errors import ConfigError, HivetrainError, NetworkError, ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Term
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.messages import Contact, ElectionStatus, End, Heartbeat, Refusal, RollBack, RollbackOrder
from hivetrain.protocol.orders import Order, OrderAccepted, SubmitOrder
from hivetrain.protocol.signing import Identity
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.peer.peer import NOT_HERE, Peer
from hivetrain.swarm.requests import ask, send_heartbeats
from hivetrain.transport.stream import RefusedError, Stream


async def answer_order(context: RunContext, leader: Leader, stream: Stream, request: SubmitOrder) -> None:
    order, current = context.run.founder.open(Order, request.order), context.order
    first_step = leader.head.step + 1 + leader.has_open_round
    new_end = order.max_steps if "max_steps" in order.sets else None
    if order.genesis != context.manifest.genesis or (current is not None and order.serial <= current.serial):
        stream.send(Refusal(reason="another order has come first; try again"))
    elif leader.finished:
        stream.send(Refusal(reason=f"the run has ended at step {leader.head.step}; give the order once it has stopped"))
    elif new_end is not None and not context.replica.schedule.lasts_until(new_end):
        stream.send(Refusal(reason=f"the run's scheduler is spent before step {new_end}; give an earlier end"))
    elif new_end is not None and new_end < first_step:
        stream.send(Refusal(reason=f"the run is making step {first_step - 1} or the next; give a later --max_steps"))
    else:
        context.peer.access.update_access_list(AccessEntries(orders=(request.order,)))
        stream.send(OrderAccepted(first_step=first_step))


def take_orders(context: RunContext, roll_back: Callable[[int], None]) -> None:
    """`roll_back(step)` will be called in the caller's thread, between two steps."""

    def obey(order: RollbackOrder) -> None:
        if not context.leads or (order.genesis, order.term) != (context.manifest.genesis, context.election.term):
            raise ConfigError("the run's leader has just changed; try again")
        roll_back(order.step)

    async def answer(stream: Stream, request: RollBack) -> None:
        reassuring = context.tasks.spawn(send_heartbeats(stream))
        try:
            order = context.run.founder.open(RollbackOrder, request.order)
            await asyncio.wrap_future(context.inbox.ask_caller(functools.partial(obey, order)))
            stream.send(End())
        except HivetrainError as error:
            stream.send(Refusal(reason=str(error)[:2000]))
        finally:
            reassuring.cancel()

    context.peer.requests[RollBack] = answer


def order_rollback(peer: Peer, founder: Identity, step: int) -> None:
    """Return when the leader of `peer.run` has rolled it back."""
    assert peer.run is not None
    peer.runtime.run(_order_rollback(peer, peer.run.leaders[0], peer.run.manifest.genesis, founder, step))


async def _order_rollback(peer: Peer, leader: Contact, genesis: str, founder: Identity, step: int) -> None:
    # Of no run, so that the leader does not count this peer among its members.
    question = ElectionStatus(genesis="", role="following", turn=None, term=Term(), step=0, samples=0, addresses=())
    async with ask(peer.node, leader, question) as stream:
        status, _ = await stream.expect(ElectionStatus)
    if status.role != "leading":
        raise NetworkError("the run is between two leaders; try again")
    order = founder.sign(RollbackOrder(genesis=genesis, step=step, term=status.term))
    async with ask(peer.node, leader, RollBack(order=order)) as stream:
        try:
            while isinstance(answer := (await stream.answer())[0], Heartbeat):
                pass
        except RefusedError as error:
            if str(error) == NOT_HERE.reason:
                raise ConfigError("a trainer leads, and has no checkpoints; start the coordinator first") from None
            raise ConfigError(f"the leader will not roll back: {error}") from None
    if not isinstance(answer, End):
        raise ProtocolError(f"the leader answered with {type(answer).__name__}")
