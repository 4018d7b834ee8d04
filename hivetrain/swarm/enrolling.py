"""Both ends of getting into a run: a guest's claim, and the organiser's changes to the register."""

import time
from typing import Any

from hivetrain.errors import AdmissionError
from hivetrain.network.node import Node
from hivetrain.network.stream import RefusedError, Stream
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.messages import Amendment, Contact, End, Enrol, GetRegister, Refusal
from hivetrain.protocol.register import Entries
from hivetrain.protocol.wire import Message
from hivetrain.swarm.gate import Gate
from hivetrain.swarm.requests import ask


async def enrol(node: Node, token: Token, leader: Contact) -> Entries:
    """Returns this peer's credentials."""
    try:
        async with ask(node, leader, Enrol(claim=token.claim(node.peer_id))) as stream:
            return (await stream.expect(Amendment))[0].entries
    except RefusedError as error:
        if error.refusal.final:
            raise AdmissionError(str(error)) from None
        raise


class Registrar:
    """The leader's end. Runs on the event loop."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.requests: dict[type[Message], Any] = {Enrol: self._enrol, Amendment: self._amend, GetRegister: self._show}

    def end_expired_stays(self) -> None:
        self._gate.amend(self._gate.register.expiries(time.time()))

    async def _enrol(self, stream: Stream, request: Enrol) -> None:
        gate, claim = self._gate, request.claim
        self.end_expired_stays()
        objection = gate.objection(stream.peer)
        if claim.peer != stream.peer:
            why: str | None = "that claim is another peer's"
        elif objection is not None and gate.register.why_barred(stream.peer) is not None:
            why = objection.reason
        else:
            why = gate.register.why_unusable(claim)
        if why is not None:
            return stream.send(Refusal(reason=why[:2000], final=True))
        gate.amend(Entries(claims=(claim,)))
        stream.send(Amendment(entries=gate.register.credentials([stream.peer])))

    async def _amend(self, stream: Stream, request: Amendment) -> None:
        if stream.peer not in self._gate.deputies:
            return stream.send(Refusal(reason="only the founder's key may change who is in the run", final=True))
        self._gate.amend(request.entries)
        stream.send(End())

    async def _show(self, stream: Stream, request: GetRegister) -> None:
        stream.send(Amendment(entries=self._gate.register.whole(), is_whole=True))
