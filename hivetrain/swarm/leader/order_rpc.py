"""The organiser's orders to change a run or to roll it back, which only the founder's key can sign."""

import asyncio
import functools
from collections.abc import Callable

from hivetrain.errors import ConfigError, HivetrainError, NetworkError, ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Term
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.messages import (
    Contact,
    ElectionStatus,
    End,
    Heartbeat,
    Refusal,
    RollBack,
    RollbackOrder,
)
from hivetrain.protocol.orders import Order, OrderAccepted, SubmitOrder
from hivetrain.protocol.signing import Identity
from hivetrain.replica.lr_schedule import Schedule
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer.access_control import AccessControl
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.requests import ask, send_heartbeats
from hivetrain.transport.stream import NotHereError, RefusedError, Stream


class OrderService:
    """Takes orders that change the run's settings, for one term. Runs on the event loop."""

    def __init__(self, access: AccessControl, run: RunState, schedule: Schedule, leader: Leader) -> None:
        self._access, self._run, self._schedule, self._leader = access, run, schedule, leader

    async def answer(self, stream: Stream, request: SubmitOrder) -> None:
        first_step = self._leader.head.step + 1 + self._leader.has_open_round
        if why := self._why_refused(self._run.description.founder.open(Order, request.order), first_step):
            return stream.send(Refusal(reason=why))
        self._access.update_access_list(AccessEntries(orders=(request.order,)))
        stream.send(OrderAccepted(first_step=first_step))

    def _why_refused(self, order: Order, first_step: int) -> str | None:
        current, new_end = self._run.order, order.max_steps if "max_steps" in order.sets else None
        if order.genesis != self._run.manifest.genesis or (current is not None and order.serial <= current.serial):
            return "another order has come first; try again"
        if self._leader.finished:
            return f"the run has ended at step {self._leader.head.step}; give the order once it has stopped"
        if new_end is not None and not self._schedule.lasts_until(new_end):
            return f"the run's scheduler is spent before step {new_end}; give an earlier end"
        if new_end is not None and new_end < first_step:
            return f"the run is making step {first_step - 1} or the next; give a later --max_steps"
        return None


class RollbackService:
    """Hands an order to roll back to the caller's thread, and answers once `roll_back(step)` has returned there."""

    def __init__(self, run: RunState, inbox: Inbox, roll_back: Callable[[int], None]) -> None:
        self._run, self._inbox, self._roll_back = run, inbox, roll_back

    async def answer(self, stream: Stream, request: RollBack) -> None:
        heartbeats = asyncio.create_task(send_heartbeats(stream))
        try:
            order = self._run.description.founder.open(RollbackOrder, request.order)
            await asyncio.wrap_future(self._inbox.ask_caller(functools.partial(self._obey, order)))
            stream.send(End())
        except HivetrainError as error:
            stream.send(Refusal(reason=str(error)[:2000]))
        finally:
            heartbeats.cancel()

    def _obey(self, order: RollbackOrder) -> None:
        run = self._run
        if not run.leads or (order.genesis, order.term) != (run.manifest.genesis, run.election.term):
            raise ConfigError("the run's leader has just changed; try again")
        self._roll_back(order.step)


def order_rollback(peer: Peer, founder: Identity, step: int) -> None:
    """Order the leader of `peer.run` to roll back to `step`, and return when it has."""
    assert peer.run is not None
    peer.runtime.run(_order_rollback(peer, peer.run.leaders[0], peer.run.manifest.genesis, founder, step))


async def _order_rollback(peer: Peer, leader: Contact, genesis: str, founder: Identity, step: int) -> None:
    # The status names no run, so that the leader does not count this peer among its members.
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
        except NotHereError:
            raise ConfigError("a trainer leads, and has no checkpoints; start the coordinator first") from None
        except RefusedError as error:
            raise ConfigError(f"the leader will not roll back: {error}") from None
    if not isinstance(answer, End):
        raise ProtocolError(f"the leader answered with {type(answer).__name__}")
